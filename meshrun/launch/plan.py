"""`meshrun plan`: what a training command would do on some devices, without running it."""

import collections
import dataclasses
import io
import json
import math
import zipfile
from typing import Any

import jax

from meshrun import console, storage
from meshrun.config.request import Request
from meshrun.devices import specs, tpu_compiler
from meshrun.job import Job, TrainingSpec
from meshrun.launch.builder import LazyBuilder
from meshrun.launch.prepare_command import look_ahead
from meshrun.launch.site import Site
from meshrun.layout import memory
from meshrun.layout.plan import Plan
from meshrun.layout.tensors import Footprint
from meshrun.telemetry import plan_table
from meshrun.train.memory import after_running_out, compile_within_limit, what_would_fit
from meshrun.xla import costs
from meshrun.xla.device_mesh import DeviceMesh
from meshrun.xla.placed_job import find_program
from meshrun.xla.programs import TrainStep

_LARGE_VARIABLES = 8


@dataclasses.dataclass(frozen=True)
class Planned:
    job: Job
    flops: int
    step: TrainStep | None = None  # Only if it was compiled, or is to be saved.
    compiled_bytes: int | None = None

    @property
    def training(self) -> TrainingSpec:
        assert self.job.training is not None
        return self.job.training


def plan(
    request: Request, target: specs.Target | None, estimate_only: bool, wants_program: bool
) -> Planned:
    with Site(request.model_dir, request.command) as site:
        builder = LazyBuilder(site)
        job = builder.preparer.prepare(request, look_ahead(site, target, only_local=True))
        compiles = job.target.platform == "tpu" and not estimate_only
        if compiles and not tpu_compiler.is_installed():
            console.notice(
                "This is an estimate. For the TPU compiler's figures: pip install '.[tpu]'."
            )
            compiles = False
        while compiles and job.plan.fits:
            mesh = (
                _tpu_mesh(job.plan, target)
                if target
                else site.place(job, builder).mesh(job.plan.mesh)
            )
            step = TrainStep(find_program(job, job.train_request(), builder), mesh)
            console.say(f"Compiling for {job.target}...")
            try:
                return Planned(job, step.portable.flops, step, compile_within_limit(job, step))
            except (jax.errors.JaxRuntimeError, MemoryError) as error:
                job = after_running_out(job, error)
        if not wants_program:
            return Planned(job, builder.preparer.step_flops(job))
        portable = find_program(job, job.train_request(), builder)
        mesh = DeviceMesh.without_devices(job.plan.mesh, job.target.platform)
        return Planned(job, portable.flops, TrainStep(portable, mesh))


def facts(planned: Planned) -> dict[str, Any]:
    """The content of --json."""
    job, training, step = planned.job, planned.training, planned.step
    plan = job.plan
    rows = plan.microbatch_size // plan.mesh.replicas
    largest = sorted(training.weights.items(), key=lambda item: -item[1].size)
    return {
        "target": str(job.target),
        "devices": plan.mesh.size,
        "mesh_shape": str(plan.mesh),
        "batch_size": plan.batch_size,
        "num_microbatches": plan.microbatches,
        "recompute": plan.recompute,
        "shard_state": plan.mesh.shard_state,
        "reason": plan.reason,
        "parameters": sum(variable.size for variable in training.weights.values()),
        "bytes_per_device": planned.compiled_bytes or plan.estimated_bytes,
        "estimated_bytes_per_device": plan.estimated_bytes,
        "estimate": memory.parts(
            training.footprint,
            plan.mesh,
            rows,
            plan.microbatches,
            plan.recompute,
            job.target.platform,
        ),
        "capacity_bytes": job.memory,
        "fits": plan.fits,
        "compiled": planned.compiled_bytes is not None,
        "flops_per_step": planned.flops,
        "collectives": _compiled_traffic(step)
        if step and planned.compiled_bytes
        else _estimated_traffic(plan, training.footprint),
        "variables": {
            name: {"shape": variable.shape, "split": plan.mesh.describe_split(variable.names)}
            for name, variable in largest
        },
        "advice": None if plan.fits else what_would_fit(job),
    }


def show(planned: Planned, found: dict[str, Any]) -> None:
    plan, training, flops = planned.job.plan, planned.training, planned.flops
    source = "from the TPU compiler" if found["compiled"] else "an estimate"
    capacity = f" of {console.size(found['capacity_bytes'])}" if found["capacity_bytes"] else ""
    traffic = ", ".join(
        f"{entry['count']:,} {kind} ({console.size(entry['bytes'])})"
        for kind, entry in found["collectives"].items()
    )
    plan_table.show(
        planned.job,
        plan_table.training_rows(planned.job)
        | {
            "memory": (
                f"{console.size(found['bytes_per_device'])}{capacity} on each device ({source})"
            ),
            "FLOPs": f"{flops:.3g} a step, {flops / plan.mesh.size:.3g} on each device",
            "collectives": f"{traffic} a step ({source})" if traffic else "none",
        },
    )
    # Layers repeat, so one row stands for all the variables of a shape.
    alike = collections.defaultdict(list)
    for name in found["variables"]:
        alike[training.weights[name].dims].append(name)
    console.say("Largest variables:")
    console.table(
        [
            console.listed(names, 1),
            " x ".join(f"{dim} {size}" for dim, size in dims),
            found["variables"][names[0]]["split"],
            f"{console.size(plan.mesh.shard_bytes(training.weights[names[0]]))} a device",
        ]
        for dims, names in list(alike.items())[:_LARGE_VARIABLES]
    )
    if found["fits"]:
        console.say(f"Verdict: it fits on {planned.job.target}.")


def save_program(planned: Planned, path: str) -> None:
    """A zip of the step's module and a description, which tools/replay.py runs on jax alone."""
    assert planned.step is not None
    weights = planned.training.weights
    description = {
        "mesh": planned.job.plan.mesh.axes,
        "flops": planned.flops,
        "weights": list(weights),
        "vocabulary_size": min(
            size for v in weights.values() for n, size in v.dims if n == "vocab"
        ),
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("step.json", json.dumps(description))
        archive.writestr("step.jax_export", planned.step.portable.module.content)
    storage.write(path, content.getvalue())
    console.say(f"Saved the step to {path}. tools/replay.py runs it.")


def _tpu_mesh(plan: Plan, target: specs.Target) -> DeviceMesh:
    devices = tpu_compiler.devices_of(target)
    return DeviceMesh(plan.mesh, devices[: plan.mesh.size], len(devices) == plan.mesh.size)


def _compiled_traffic(step: TrainStep) -> dict[str, dict[str, int]]:
    totals: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for collective in costs.collectives(step.compiled):
        times = step.portable.request.microbatches if collective.in_loop else 1
        totals[collective.kind].update(count=times, bytes=times * collective.size)
    return {kind: dict(total) for kind, total in sorted(totals.items())}


def _estimated_traffic(plan: Plan, footprint: Footprint) -> dict[str, dict[str, int]]:
    """Gradients over the batch axis, and each layer's result over the model axis, both ways."""
    mesh, whole = plan.mesh, dataclasses.replace(plan.mesh, shard_state=False)
    sizes: dict[str, list[int]] = collections.defaultdict(list)
    gradients = list(map(whole.shard_bytes, footprint.gradients))
    if mesh.shard_state:
        sizes["all-gather"] += gradients * 2 * plan.microbatches
        sizes["reduce-scatter"] += gradients * plan.microbatches
    elif mesh.replicas > 1:
        sizes["all-reduce"] += gradients
    if math.prod(map(mesh.parts, ("d_ff", "heads"))) > 1:
        results = {layer: tensor for layer, tensor in footprint.activations if layer}
        rows = plan.microbatch_size // mesh.replicas
        each = [rows * mesh.shard_bytes(tensor, is_state=False) for tensor in results.values()]
        sizes["all-reduce"] += each * 2 * plan.microbatches
    return {kind: {"count": len(values), "bytes": sum(values)} for kind, values in sizes.items()}
