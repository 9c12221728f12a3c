"""Lowers a computation to a portable StableHLO module that jax programs can call."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import jax

from meshrun.errors import blame_input
from meshrun.graph.computation import Tensors
from meshrun.graph.lowering import stablehlo
from meshrun.graph.lowering.functional_mesh import run_computation
from meshrun.graph.summary import GraphSummary
from meshrun.io import cache
from meshrun.kernels import calls
from meshrun.libraries.compat import tf
from meshrun.runtime.xla.device_mesh import DeviceMesh


@dataclasses.dataclass(frozen=True)
class Module:
    summary: GraphSummary
    code: bytes

    def __call__(
        self, mesh: DeviceMesh, variables: Mapping[str, Any], inputs: Tensors, counters: Any
    ) -> tuple[Tensors, Tensors]:
        """Returns the outputs and the newly assigned variables. Call it inside `jax.jit`."""
        summary = self.summary
        specs = [*summary.outputs.values(), *(summary.variables[name] for name in summary.assigned)]
        avals = tuple(jax.core.ShapedArray(s.shape, jax.numpy.dtype(s.dtype)) for s in specs)
        name = summary.computation.name
        platform = "cuda" if mesh.platform == "gpu" else mesh.platform
        callee = stablehlo.Callee(name, self.code, avals, mesh.sharding, _kernels(mesh), platform)
        arguments = [variables[name] for name in summary.arguments]
        arguments += [inputs[name] for name in summary.computation.inputs]
        results = stablehlo.call(callee, [*arguments, counters])
        count = len(summary.outputs)
        return (
            dict(zip(summary.outputs, results[:count], strict=True)),
            dict(zip(summary.assigned, results[count:], strict=True)),
        )


def _kernels(mesh: DeviceMesh) -> stablehlo.Kernels:
    @functools.cache  # So that jax traces and lowers a kernel once for all layers.
    def from_description(description: str) -> Callable[..., Any]:
        name, operands, results, options = json.loads(description)

        def kernel(*arrays: Any) -> list[Any]:
            found = calls.BY_NAME[name](mesh, dict(zip(operands, arrays, strict=True)), **options)
            return [found[result] for result in results]

        kernel.__name__ = name
        return jax.jit(kernel)

    return from_description


def lower(summary: GraphSummary, mesh: DeviceMesh) -> Module:
    """Lowers a graph, or reads its module from the cache if it was lowered before."""
    style = {
        # A TPU multiplies by a one-hot matrix faster than it scatters.
        "gather_embeddings": mesh.platform != "tpu",
        "mark_layouts": mesh.layout.size > 1,
        "for_cpu": mesh.platform == "cpu",
    }
    fingerprint = summary.fingerprint()
    if fingerprint is None:
        return Module(summary, _trace(summary, style))
    key = repr([fingerprint, style, summary.computation.inference_dtype])
    return Module(summary, cache.get_or_make("modules", key, lambda: _trace(summary, style)))


def _trace(summary: GraphSummary, style: dict[str, bool]) -> bytes:
    computation = summary.computation
    count = len(summary.arguments)

    def flat_function(*arguments: Any) -> list[Any]:
        outputs, assigned = run_computation(
            computation,
            dict(zip(summary.arguments, arguments[:count], strict=True)),
            dict(zip(computation.inputs, arguments[count:-1], strict=True)),
            arguments[-1],
            **style,
        )
        return [*(outputs[n] for n in summary.outputs), *(assigned[n] for n in summary.assigned)]

    specs = [*summary.arguments.values(), *computation.inputs.values()]
    signature = [*(tf.TensorSpec(s.shape, s.dtype) for s in specs), tf.TensorSpec([3], tf.int32)]
    function = tf.function(flat_function, jit_compile=True, autograph=False)
    with blame_input("The model cannot be lowered to XLA", "Layers may use only ops that XLA has."):
        # The result is the same for every device, and TensorFlow has only a CPU here.
        hlo = function.experimental_get_compiler_ir(*signature)(stage="hlo_serialized")
    return stablehlo.from_hlo(hlo)
