"""Lowers a computation to a portable StableHLO module that jax programs can call."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from meshrun import cache
from meshrun.compat import tf
from meshrun.errors import blame_input
from meshrun.program import stablehlo
from meshrun.program.device_mesh import DeviceMesh
from meshrun.program.functional_mesh import LAYOUT_MARKER, run_computation
from meshrun.program.graph import Tensors
from meshrun.program.survey import Survey


@dataclasses.dataclass(frozen=True)
class Module:
    survey: Survey
    code: bytes

    def __call__(
        self,
        mesh: DeviceMesh,
        variables: Mapping[str, Any],
        inputs: Mapping[str, Any],
        counters: Any,
    ) -> tuple[Tensors, Tensors]:
        """The outputs and the newly assigned variables. For use inside `jax.jit`."""
        survey = self.survey
        specs = [*survey.outputs.values(), *(survey.variables[name] for name in survey.assigned)]
        avals = tuple(
            jax.core.ShapedArray(spec.shape, jax.numpy.dtype(spec.dtype)) for spec in specs
        )
        name = survey.computation.name
        results = stablehlo.call(
            stablehlo.Callee(name, self.code, avals, LAYOUT_MARKER, mesh.sharding),
            [
                *(variables[name] for name in survey.variables),
                *(inputs[name] for name in survey.computation.inputs),
                counters,
            ],
        )
        count = len(survey.outputs)
        return (
            dict(zip(survey.outputs, results[:count], strict=True)),
            dict(zip(survey.assigned, results[count:], strict=True)),
        )


def lower(survey: Survey, mesh: DeviceMesh) -> Module:
    """From the cache if the same graph was lowered before."""
    style = {
        # A TPU multiplies by a one-hot matrix faster than it scatters.
        "gather_embeddings": mesh.platform != "tpu",
        "mark_layouts": mesh.layout.size > 1,
        "for_cpu": mesh.platform == "cpu",
    }
    fingerprint = survey.fingerprint()
    if fingerprint is None:
        return Module(survey, _trace(survey, style))
    key = repr([fingerprint, style])
    return Module(survey, cache.remembered("modules", key, lambda: _trace(survey, style)))


def _trace(survey: Survey, style: dict[str, bool]) -> bytes:
    computation = survey.computation
    count = len(survey.variables)

    def flat_function(*arguments: Any) -> list[Any]:
        outputs, assigned = run_computation(
            computation,
            dict(zip(survey.variables, arguments[:count], strict=True)),
            dict(zip(computation.inputs, arguments[count:-1], strict=True)),
            arguments[-1],
            **style,
        )
        return [*(outputs[n] for n in survey.outputs), *(assigned[n] for n in survey.assigned)]

    specs = [*survey.variables.values(), *computation.inputs.values()]
    signature = [*(tf.TensorSpec(s.shape, s.dtype) for s in specs), tf.TensorSpec([3], tf.int32)]
    function = tf.function(flat_function, jit_compile=True, autograph=False)
    with blame_input("The model cannot be lowered to XLA", "Layers may use only ops that XLA has."):
        # The result is the same for every device, and TensorFlow has only a CPU here.
        hlo = function.experimental_get_compiler_ir(*signature)(stage="hlo_serialized")
    return stablehlo.from_hlo(hlo)
