"""`meshrun plan`: what a training command would do on some devices, without running it."""

import collections
import dataclasses
import io
import json
import math
import zipfile
from typing import Any

import jax

from meshrun.errors import MeshrunError, summarize
from meshrun.io import console, storage
from meshrun.job import Job, Program
from meshrun.launch.site import Site
from meshrun.layout import Footprint, Plan, memory, specs
from meshrun.runtime.devices import gpu_compiler, product_speed, tpu_compiler
from meshrun.runtime.xla import costs, kernel_check, out_of_memory, roofline, step_time
from meshrun.runtime.xla.device_mesh import DeviceMesh
from meshrun.runtime.xla.placed_job import find_program
from meshrun.runtime.xla.programs import TrainStep
from meshrun.runtime.xla.step_time import StepTime
from meshrun.training import plain_fallback
from meshrun.training.memory import compile_within, shrink_plan, what_would_fit

_COMPILERS: dict[str, tuple[Any, str]] = {
    "tpu": (tpu_compiler, "tpu"),
    "gpu": (gpu_compiler, "gpu-compiler"),
}
_COSTLY_KERNELS = 12


@dataclasses.dataclass(frozen=True)
class Planned:
    job: Job
    flops: int
    step: TrainStep | None = None  # Only if it was compiled, or is to be saved.
    compiled_bytes: int | None = None
    product_speed: float | None = None  # Timed FLOP/s, of a device here that has no data sheet.


def plan(site: Site, job: Job, estimate_only: bool, wants_program: bool) -> Planned:
    """Compiles the step if it can, with smaller layouts until one fits. Otherwise estimates."""
    builder, target = site.builder, job.target if site.request.target else None
    compiles = not estimate_only and _can_compile(job.target, is_here=target is None)
    speed = None if target else _timed_speed(site, job)
    while compiles and job.plan.fits:
        portable = find_program(job, job.train_request(), builder)
        if target:
            step = _step_on_stand_ins(portable, target)
        else:
            step = TrainStep(portable, site.place(job).mesh(job.plan.mesh))
        console.say(f"Compiling for {job.target}...")
        try:
            with kernel_check.blame_kernels(step):
                needed = compile_within(job.memory, step)
            return Planned(job, portable.flops, step, needed, speed)
        except kernel_check.KernelError as error:
            job = plain_fallback.after_failure(job, error)
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            if not out_of_memory.is_anywhere(error):
                reason = summarize(error).rstrip(".")
                raise MeshrunError(f"Compiling failed: {reason}. --estimate skips it.") from error
            job = shrink_plan(job, error)
    if not wants_program:
        return Planned(job, builder.preparer.step_flops(job), product_speed=speed)
    portable = find_program(job, job.train_request(), builder)
    mesh = DeviceMesh.without_devices(job.plan.mesh, job.target.platform)
    return Planned(job, portable.flops, TrainStep(portable, mesh), product_speed=speed)


def facts(planned: Planned) -> dict[str, Any]:
    """Returns the content of --json."""
    job, step = planned.job, planned.step
    plan, training, footprint = job.plan, job.training_spec, job.training_spec.footprint
    rows = plan.microbatch_size // plan.mesh.replicas
    largest = sorted(training.weights.items(), key=lambda item: -item[1].size)
    platform = job.target.platform
    parts = memory.parts(
        footprint, plan.mesh, rows, plan.microbatches, plan.recompute, platform, plan.forms
    )
    weights = sum(map(plan.mesh.shard_bytes, training.weights.values()))
    teacher = sum(map(plan.mesh.shard_bytes, training.teacher_variables.values()))
    return {
        "target": str(job.target),
        "devices": plan.mesh.size,
        "mesh_shape": str(plan.mesh),
        "batch_size": plan.batch_size,
        "num_microbatches": plan.microbatches,
        "lengths": training.lengths,
        "examples_per_step": job.examples_per_step,
        "useful_share": training.row_use and training.row_use.useful_share,
        "recompute": plan.recompute,
        "shard_state": plan.mesh.shard_state,
        "attention": "fused" if plan.forms.fused_attention else "plain",
        "reason": plan.reason,
        "parameters": sum(variable.size for variable in training.weights.values()),
        "bytes_per_device": planned.compiled_bytes or plan.estimated_bytes,
        "estimated_bytes_per_device": plan.estimated_bytes,
        "estimate": parts,
        "memory_parts": {
            "weights": weights,
            **({"teacher": teacher} if teacher else {}),
            "optimizer": parts["state"] - weights - teacher,
            "gradients": parts["gradients"],
            "activations": parts["activations"],
        },
        "capacity_bytes": job.memory,
        "fits": plan.fits,
        "compiled": planned.compiled_bytes is not None,
        "flops_per_step": planned.flops,
        "collectives": _compiled_traffic(step)
        if step and planned.compiled_bytes
        else _estimated_traffic(plan, footprint),
        **_speed_facts(planned),
        "variables": {
            name: {"shape": variable.shape, "split": plan.mesh.describe_split(variable.names)}
            for name, variable in largest
        },
        "advice": None if plan.fits else what_would_fit(job),
    }


def save_program(planned: Planned, path: str) -> None:
    """Saves a zip of the step's module and a description, which tools/replay.py runs."""
    assert planned.step is not None
    weights = planned.job.training_spec.weights
    description = {
        "mesh": planned.job.plan.mesh.axes,
        "flops": planned.flops,
        "weights": list(weights),
        "vocabulary_size": min(n for v in weights.values() for dim, n in v.dims if dim == "vocab"),
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("step.json", json.dumps(description))
        archive.writestr("step.jax_export", planned.step.portable.module.content)
    storage.write(path, content.getvalue())
    console.say(f"Saved the step to {path}. tools/replay.py runs it.")


def _timed_speed(site: Site, job: Job) -> float | None:
    if specs.chip_of(job.target.kind):
        return None
    return product_speed.flops_per_second(jax.local_devices(backend=site.devices.platform)[0])


def _can_compile(target: specs.Target, is_here: bool) -> bool:
    if target.platform == "cpu":
        return False
    compiler, extra = _COMPILERS[target.platform]
    if is_here or compiler.is_installed():
        return True
    console.notice(
        f"This is an estimate. For the {target.platform.upper()} compiler's figures: "
        f"pip install '.[{extra}]'."
    )
    return False


def _step_on_stand_ins(portable: Program, target: specs.Target) -> TrainStep:
    layout, devices = portable.request.mesh, _COMPILERS[target.platform][0].devices_of(target)
    mesh = DeviceMesh(layout, devices[: layout.size], len(devices) == layout.size)
    return TrainStep(portable, mesh, gpu_compiler.OPTIONS if target.platform == "gpu" else {})


def _speed_facts(planned: Planned) -> dict[str, Any]:
    """Returns the step's time, the run's hours and, where they are known, the kernels."""
    job, chip = planned.job, specs.chip_of(planned.job.target.kind)
    kernels = []
    # Only a GPU's program is a list of kernels whose traffic can be read off.
    if planned.step and planned.compiled_bytes and chip and chip.gpu:
        kernels = roofline.kernels(planned.step.compiled.as_text() or "", chip)
    time = step_time.estimate(job, planned.flops, planned.product_speed) if job.plan.fits else None
    if kernels:
        time = StepTime(sum(kernel.estimated_seconds for kernel in kernels), "the compiled kernels")
    steps = _chosen_steps(planned)
    at_peak = chip and planned.flops / job.plan.mesh.size / chip.peak_flops
    return {
        "traffic_bytes": sum(kernel.traffic_bytes for kernel in kernels) or None,
        "estimated_step_seconds": time and time.seconds,
        "estimated_utilization": at_peak / time.seconds if time and at_peak else None,
        "time_estimated_from": time and time.basis,
        "steps": steps,
        "estimated_hours": time.seconds * steps / 3600 if time and steps else None,
        "kernels": [dataclasses.asdict(kernel) for kernel in kernels[:_COSTLY_KERNELS]] or None,
    }


def _chosen_steps(planned: Planned) -> int | None:
    """Returns the run's steps, or None if they are only Mesh-TF's default or another run's."""
    training = planned.job.training_spec
    is_bound = training.origin_of("run.train_steps")["source"] not in ("default", "saved")
    is_chosen = is_bound or planned.job.settings.run.steps or planned.job.settings.run.epochs
    return max(0, training.last_step - training.first_step) if is_chosen else None


def _compiled_traffic(step: TrainStep) -> dict[str, dict[str, int]]:
    totals: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for each in costs.collectives(step.compiled, step.portable.request.microbatches):
        totals[each.kind].update(count=each.times, bytes=each.times * each.size)
    return {kind: dict(total) for kind, total in sorted(totals.items())}


def _estimated_traffic(plan: Plan, footprint: Footprint) -> dict[str, dict[str, int]]:
    """Estimates collectives: gradients over the batch axis, layers' results over the model's."""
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
