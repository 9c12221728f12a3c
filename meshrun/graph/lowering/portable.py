"""Exports graphs as programs that jax alone can run, on devices that need not be here."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from meshrun.errors import UsageError
from meshrun.graph.computation import Computation, Tensors
from meshrun.graph.lowering import module, stablehlo
from meshrun.graph.summary import summarize_graph
from meshrun.graph.training.graphs import TrainingGraphs
from meshrun.graph.training.train_step import StepFunction
from meshrun.job.spec import HIDDEN, Blob, Program, ProgramRequest
from meshrun.layout.forms import AttentionShape
from meshrun.layout.plan import mesh_error_message
from meshrun.layout.precision import output_axis
from meshrun.runtime.xla.device_mesh import DeviceMesh
from meshrun.runtime.xla.programs import HYPERPARAMETERS, INFERENCE_COUNTERS, STEP_COUNTERS

# Without kernels for a GPU, a module holds only ops that every backend has.
_ANYWHERE = {"platforms": ("cpu", "cuda", "tpu")}
# jax does not promise that a later version compiles these. The check before training finds out.
_WITH_TRITON = {
    "platforms": ("cuda",),
    "disabled_checks": [jax.export.DisabledSafetyCheck.custom_call("__gpu$xla.gpu.triton")],
}


def train_program(training: TrainingGraphs, request: ProgramRequest, platform: str) -> Program:
    mesh = DeviceMesh.without_devices(request.mesh, platform)
    step = StepFunction(training, request, mesh)
    options, check = _for_kernels(step.fused_layers, platform)
    specs = (step.variables, step.batch, STEP_COUNTERS, HYPERPARAMETERS)
    content, count = _export(step.jit(), options, mesh, *specs)
    total_flops = count and count * step.copies
    return Program(
        request, content, step.variables, step.batch, step.flops, total_flops, check, True
    )


def _for_kernels(
    layers: Sequence[AttentionShape], platform: str
) -> tuple[Mapping[str, Any], Blob | None]:
    """Returns the options for exporting a program with these fused layers, and their check."""
    options = _WITH_TRITON if layers and platform == "gpu" else _ANYWHERE
    return options, _kernel_check(layers, options, interpret=platform == "cpu") if layers else None


def _kernel_check(
    layers: Sequence[AttentionShape], options: Mapping[str, Any], interpret: bool
) -> Blob:
    from meshrun.kernels import attention_check  # Importing Pallas takes half a second.

    def largest_error() -> Any:
        errors = [attention_check.largest_error(layer, interpret) for layer in layers]
        return jax.numpy.stack(errors).max()

    return Blob(bytes(jax.export.export(jax.jit(largest_error), **options)().serialize()))


def inference_program(computation: Computation, request: ProgramRequest, platform: str) -> Program:
    mesh = DeviceMesh.without_devices(request.mesh, platform)
    summary = summarize_graph(computation)
    if request.mesh.unsupported_reason(summary.shapes):
        raise UsageError(mesh_error_message(request.mesh, summary.shapes))
    lowered = module.lower(summary, mesh)

    # A CPU multiplies a few rows fastest by a matrix that has a row for each output, as does a GPU
    # in int8. In floats its rounding depends on the count of rows, which int8 would magnify.
    matrices = summary.in_int8 or (summary.variables if platform == "cpu" else ())
    transposed = tuple(
        name
        for name in matrices
        if len(names := summary.variables[name].names) == 2 and output_axis(names)
    )

    def infer(weights: Tensors, features: Tensors, counters: Any) -> Tensors:
        stored = weights | {name: weights[name].T for name in transposed}
        return lowered(mesh, stored, features, counters)[0]

    # The host reads the results of other programs, so each host must have all of them.
    layouts = {
        name: mesh.sharding(spec.names if request.kind.name in ("encode", "step") else ())
        for name, spec in summary.outputs.items()
    }
    inputs = dict(computation.inputs)
    options, check = _for_kernels(summary.fused_layers, platform)
    program = Program(
        *(request, Blob(b""), summary.variables, inputs, summary.flops, None, check),
        transposed=transposed,
        in_int8=summary.in_int8,
        output_table=next((n.removeprefix(HIDDEN) for n in layouts if n.startswith(HIDDEN)), None),
    )
    specs = program.held_variables, inputs, INFERENCE_COUNTERS
    content, count = _export(jax.jit(infer, out_shardings=layouts), options, mesh, *specs)
    return dataclasses.replace(program, module=content, total_flops=count)


def _export(
    function: Any, options: Mapping[str, Any], mesh: DeviceMesh, *specs: Any
) -> tuple[Blob, float | None]:
    """Returns the module, and for several devices its FLOPs before partitioning."""
    exported = jax.export.export(function, **options)(*jax.tree.map(mesh.abstract, specs))
    flops = stablehlo.flops_before_partitioning(exported) if mesh.layout.size > 1 else None
    return Blob(bytes(exported.serialize())), flops
