"""A computation that only reads the weights, compiled for a mesh."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from meshrun.errors import UsageError
from meshrun.layout.plan import refusal
from meshrun.layout.tensors import TensorSpec
from meshrun.program import module
from meshrun.program.compiled_program import Program
from meshrun.program.device_mesh import DeviceMesh
from meshrun.program.graph import Computation, Tensors
from meshrun.program.survey import survey

_COUNTERS = TensorSpec((("counter", 3),), "int32")


class InferenceProgram(Program):
    def __init__(self, computation: Computation, mesh: DeviceMesh) -> None:
        self.survey, self.mesh = survey(computation), mesh
        if mesh.layout.obstacle(self.survey.shapes):
            raise UsageError(refusal(mesh.layout, self.survey.shapes))

    def _jit(self) -> Any:
        lowered = module.lower(self.survey, self.mesh)

        def infer(weights: Tensors, features: Tensors, counters: Any) -> Tensors:
            return lowered(self.mesh, weights, features, counters)[0]

        return jax.jit(infer, out_shardings=self.mesh.sharding())

    @property
    def arguments(self) -> tuple[Tensors, Tensors, Any]:
        specs = (self.survey.variables, dict(self.survey.computation.inputs), _COUNTERS)
        weights, features, counters = jax.tree.map(self.mesh.abstract, specs)
        return weights, features, counters

    def __call__(
        self, weights: Tensors, features: Mapping[str, np.ndarray], number: int, seed: int
    ) -> Tensors:
        """`number` counts calls, so that each batch draws other samples."""
        placed = {
            name: self.mesh.put(features[name].reshape(spec.shape), spec)
            for name, spec in self.survey.computation.inputs.items()
        }
        used = {name: weights[name] for name in self.survey.variables}
        return dict(
            self.compiled(used, placed, self.mesh.put(np.array([number, seed, 0]), _COUNTERS))
        )
