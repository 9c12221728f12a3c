"""Exports graphs as programs that jax alone can run, on devices that need not be here."""

from collections.abc import Mapping
from typing import Any

import jax

from meshrun.errors import UsageError
from meshrun.graph import module, stablehlo
from meshrun.graph.graph import Computation, Tensors
from meshrun.graph.summary import summarize_graph
from meshrun.graph.train_step import StepFunction
from meshrun.graph.training import TrainingGraphs
from meshrun.job import Blob, Program, ProgramRequest
from meshrun.layout.plan import refusal
from meshrun.layout.tensors import TensorSpec
from meshrun.xla.device_mesh import DeviceMesh
from meshrun.xla.programs import INFERENCE_COUNTERS, STEP_COUNTERS

# A module holds only ops that every backend has, so its forms decide speed and not where it runs.
_PLATFORMS = ("cpu", "cuda", "tpu")


def train_program(training: TrainingGraphs, request: ProgramRequest, platform: str) -> Program:
    mesh = DeviceMesh.without_devices(request.mesh, platform)
    step = StepFunction(training, request, mesh)
    content, count = _export(step.jit(), mesh, step.variables, step.batch, STEP_COUNTERS)
    return Program(
        request, content, step.variables, step.batch, step.flops, count and count * step.copies
    )


def inference_program(computation: Computation, request: ProgramRequest, platform: str) -> Program:
    mesh = DeviceMesh.without_devices(request.mesh, platform)
    summary = summarize_graph(computation)
    if request.mesh.obstacle(summary.shapes):
        raise UsageError(refusal(request.mesh, summary.shapes))
    lowered = module.lower(summary, mesh)

    def infer(weights: Tensors, features: Tensors, counters: Any) -> Tensors:
        return lowered(mesh, weights, features, counters)[0]

    function, inputs = jax.jit(infer, out_shardings=mesh.sharding()), dict(computation.inputs)
    content, count = _export(function, mesh, summary.variables, inputs, INFERENCE_COUNTERS)
    return Program(request, content, summary.variables, inputs, summary.flops, count)


def _export(
    function: Any, mesh: DeviceMesh, *specs: Mapping[str, TensorSpec] | TensorSpec
) -> tuple[Blob, float | None]:
    """The module, and for a mesh of several devices its FLOPs before partitioning."""
    exported = jax.export.export(function, platforms=_PLATFORMS)(
        *jax.tree.map(mesh.abstract, specs)
    )
    flops = stablehlo.flops_before_partitioning(exported) if mesh.layout.size > 1 else None
    return Blob(bytes(exported.serialize())), flops
