"""`meshrun plan`: what a training command would do on some devices, without running it."""

import collections
import dataclasses
import math
from typing import Any

import jax

from meshrun import console
from meshrun.devices import runtime, specs, tpu_compiler
from meshrun.layout import memory
from meshrun.layout.plan import Plan, advice
from meshrun.modes import assumptions, train_setup
from meshrun.modes.job import Job
from meshrun.modes.session import Session
from meshrun.modes.train_setup import Setup
from meshrun.program import costs, portable
from meshrun.program.device_mesh import DeviceMesh
from meshrun.program.train_step import TrainStep

_LARGE_VARIABLES = 8


@dataclasses.dataclass(frozen=True)
class Planned:
    job: Job
    setup: Setup
    step: TrainStep
    compiled_bytes: int | None


def plan(session: Session, target_name: str | None, estimate_only: bool) -> Planned:
    session.config.use_options("training", "validation", "profiling", "files")
    target = specs.parse_target(target_name) if target_name else None
    if target:
        runtime.select("cpu", None, None, strict=False)  # Any accelerator here stays free.
    job = Job(session, "train", target)
    vocabularies, data = assumptions.vocabularies_and_data(session)
    setup = train_setup.set_up(job, vocabularies, data, assumptions.resumed(session))
    compiles = job.target.platform == "tpu" and not estimate_only
    if compiles and not tpu_compiler.is_installed():
        console.notice("This is an estimate. For the TPU compiler's figures: pip install '.[tpu]'.")
        compiles = False
    while True:
        is_compiled = compiles and setup.plan.fits
        step = TrainStep(setup.training, setup.plan, _mesh(job, setup.plan, target, is_compiled))
        if not is_compiled:
            return Planned(job, setup, step, None)
        console.say(f"Compiling for {job.target}...")
        try:
            return Planned(job, setup, step, train_setup.compile_within_limit(job, step))
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            setup = train_setup.after_running_out(setup, error)


def facts(planned: Planned) -> dict[str, Any]:
    """The content of --json."""
    job, setup, step = planned.job, planned.setup, planned.step
    plan = setup.plan
    rows = plan.microbatch_size // plan.mesh.replicas
    largest = sorted(step.weights.items(), key=lambda item: -item[1].size)
    return {
        "target": str(job.target),
        "devices": plan.mesh.size,
        "mesh_shape": str(plan.mesh),
        "batch_size": plan.batch_size,
        "num_microbatches": plan.microbatches,
        "recompute": plan.recompute,
        "shard_state": plan.mesh.shard_state,
        "reason": plan.reason,
        "parameters": sum(variable.size for variable in step.weights.values()),
        "bytes_per_device": planned.compiled_bytes or plan.estimated_bytes,
        "estimated_bytes_per_device": plan.estimated_bytes,
        "estimate": memory.parts(
            setup.footprint, plan.mesh, rows, plan.microbatches, plan.recompute, job.target.platform
        ),
        "capacity_bytes": job.memory,
        "fits": plan.fits,
        "compiled": planned.compiled_bytes is not None,
        "flops_per_step": step.flops,
        "collectives": _compiled_traffic(step)
        if planned.compiled_bytes
        else _estimated_traffic(setup),
        "variables": {
            name: {"shape": variable.shape, "split": plan.mesh.describe_split(variable.names)}
            for name, variable in largest
        },
        "advice": None if plan.fits else advice(setup.demand, setup.footprint, plan),
    }


def show(planned: Planned, found: dict[str, Any]) -> None:
    plan, step = planned.setup.plan, planned.step
    source = "from the TPU compiler" if found["compiled"] else "an estimate"
    capacity = f" of {console.size(found['capacity_bytes'])}" if found["capacity_bytes"] else ""
    traffic = ", ".join(
        f"{entry['count']:,} {kind} ({console.size(entry['bytes'])})"
        for kind, entry in found["collectives"].items()
    )
    planned.job.show_plan(
        plan,
        train_setup.describe(planned.setup, step.weights, step.trained_count)
        | {
            "memory": (
                f"{console.size(found['bytes_per_device'])}{capacity} on each device ({source})"
            ),
            "FLOPs": f"{step.flops:.3g} a step, {step.flops / plan.mesh.size:.3g} on each device",
            "collectives": f"{traffic} a step ({source})" if traffic else "none",
        },
    )
    # Layers repeat, so one row stands for all the variables of a shape.
    alike = collections.defaultdict(list)
    for name in found["variables"]:
        alike[step.weights[name].dims].append(name)
    console.say("Largest variables:")
    console.table(
        [
            console.listed(names, 1),
            " x ".join(f"{dim} {size}" for dim, size in dims),
            found["variables"][names[0]]["split"],
            f"{console.size(plan.mesh.shard_bytes(step.weights[names[0]]))} a device",
        ]
        for dims, names in list(alike.items())[:_LARGE_VARIABLES]
    )
    if found["fits"]:
        console.say(f"Verdict: it fits on {planned.job.target}.")


def save_program(planned: Planned, path: str) -> None:
    portable.save(planned.step, path)
    console.say(f"Saved the step to {path}. tools/replay.py runs it.")


def _mesh(job: Job, plan: Plan, target: specs.Target | None, for_compiler: bool) -> DeviceMesh:
    if target is None:
        return job.device_mesh(plan)
    if for_compiler:
        devices = tpu_compiler.devices_of(target)
        return DeviceMesh(plan.mesh, devices[: plan.mesh.size], len(devices) == plan.mesh.size)
    return DeviceMesh.without_devices(plan.mesh, target.platform)


def _compiled_traffic(step: TrainStep) -> dict[str, dict[str, int]]:
    totals: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for collective in costs.collectives(step.compiled):
        times = step.plan.microbatches if collective.in_loop else 1
        totals[collective.kind].update(count=times, bytes=times * collective.size)
    return {kind: dict(total) for kind, total in sorted(totals.items())}


def _estimated_traffic(setup: Setup) -> dict[str, dict[str, int]]:
    """Gradients over the batch axis, and each layer's result over the model axis, both ways."""
    plan, footprint = setup.plan, setup.footprint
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
