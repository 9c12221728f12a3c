"""A portable program, compiled for a mesh of real devices."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from meshrun.cluster import hosts
from meshrun.errors import summarize
from meshrun.io import console
from meshrun.job.spec import Blob, Program
from meshrun.layout import TensorSpec, gpu_options
from meshrun.libraries import jax_support
from meshrun.runtime.xla.device_mesh import DeviceMesh

Tensors = dict[str, Any]
# The step and the seed. Inference counts calls in place of steps, and adds a microbatch of 0.
STEP_COUNTERS = TensorSpec((("counter", 2),), "int32")
INFERENCE_COUNTERS = TensorSpec((("counter", 3),), "int32")
# The learning rate, the run's last step and the weight decay. A negative rate asks for gin's.
HYPERPARAMETERS = TensorSpec((("hyperparameter", 3),), "float32")
ENCODED = ("token", "heads", "d_kv")


def deserialized(module: Blob) -> "jax.export.Exported":
    """Reads an exported program, or refuses with the jax to install."""
    try:
        return jax.export.deserialize(bytearray(module.content))
    except Exception as error:  # An expired one is a ValueError, and an unknown format any error.
        raise jax_support.unreadable_program(error) from error


class PlacedProgram:
    """Each stage is made when it is first needed, so a plan can stop at any of them."""

    counters: TensorSpec

    def __init__(
        self, portable: Program, mesh: DeviceMesh, options: Mapping[str, Any] | None = None
    ) -> None:
        """`options` are for the compiler."""
        self.portable = portable
        self.mesh = mesh
        self._options = dict(options or {})

    @functools.cached_property
    def lowered(self) -> "jax.stages.Lowered":
        exported = deserialized(self.portable.module)
        try:
            return self._lowering(exported.call)
        except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
            raise jax_support.unreadable_program(error) from error

    @functools.cached_property
    def compiled(self) -> "jax.stages.Compiled":
        wanted = gpu_options.compiler_options(self.mesh.layout.size)
        try:
            return self.lowered.compile(
                self._options | (wanted if self.mesh.platform == "gpu" else {})
            )
        except jax.errors.JaxRuntimeError as error:
            if "No such compile option" not in str(error):
                raise
            console.notice(f"Compiling with XLA's defaults, since jax says: {summarize(error)}")
            return self.lowered.compile(self._options)

    def _lowering(self, function: Any) -> "jax.stages.Lowered":
        specs = [self.portable.held_variables, self.portable.inputs, self.counters]
        specs += [HYPERPARAMETERS] if self.portable.takes_hyperparameters else []
        lowered: jax.stages.Lowered = self._jit(function).lower(
            *jax.tree.map(self.mesh.abstract, specs)
        )
        return lowered

    def _jit(self, function: Any) -> Any:
        return jax.jit(function, out_shardings=self.mesh.sharding())


class TrainStep(PlacedProgram):
    """(state, batch, counters, hyperparameters) -> (state, metrics), in the old state's memory."""

    counters = STEP_COUNTERS
    hyperparameters: Callable[[int], Sequence[float]]  # By step. A plan leaves it unset.

    def _jit(self, function: Any) -> Any:
        layouts = {name: self.mesh.sharding(v.names) for name, v in self.portable.variables.items()}
        return jax.jit(function, out_shardings=(layouts, self.mesh.sharding()), donate_argnums=0)

    def put_batch(self, features: Mapping[str, np.ndarray]) -> Tensors:
        """Deals this host's rows out to the microbatches in turn, as the original does."""
        placed = {}
        for name, spec in self.portable.inputs.items():
            count, *outer, _, length = spec.shape
            rows = np.moveaxis(features[name].reshape(*outer, -1, count, length), -2, 0)
            put = self.mesh.put_share if hosts.share().count > 1 else self.mesh.put
            placed[name] = put(rows, spec)
        return placed

    def __call__(
        self, state: Tensors, batch: Tensors, step: int, seed: int
    ) -> tuple[Tensors, Tensors]:
        numbers = [self.mesh.put(np.array([step, seed]), self.counters)]
        if self.portable.takes_hyperparameters:
            numbers.append(self.mesh.put(np.array(self.hyperparameters(step)), HYPERPARAMETERS))
        # XProf finds a profile's steps by this mark.
        with jax.profiler.StepTraceAnnotation("train", step_num=step + 1):
            state, metrics = self.compiled(state, batch, *numbers)
        return state, metrics


class InferenceProgram(PlacedProgram):
    """A program that only reads the weights."""

    counters = INFERENCE_COUNTERS

    def __call__(
        self, weights: Tensors, features: Mapping[str, np.ndarray], number: int = 0, seed: int = 0
    ) -> Tensors:
        """Runs one batch. `number` counts calls, so that each batch draws other samples."""
        placed = {
            name: self.mesh.put(features[name].reshape(spec.shape), spec)
            for name, spec in self.portable.inputs.items()
        }
        used = {name: weights[name] for name in self.portable.held_variables}
        counters = self.mesh.put(np.array([number, seed, 0]), self.counters)
        return dict(self.compiled(used, placed, counters))


class Encoder(InferenceProgram):
    """Its keys and values stay on the devices, split by head."""

    def _jit(self, function: Any) -> Any:
        return jax.jit(function, out_shardings=self.mesh.sharding(ENCODED))
