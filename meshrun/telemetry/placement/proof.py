"""Runs a program once under the profiler, and stops the run if it ran in the wrong place."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax

from meshrun.cluster import hosts
from meshrun.errors import MeshrunError, PlacementError
from meshrun.io import console, storage
from meshrun.job import Job
from meshrun.layout import Plan
from meshrun.runtime.xla.placed_job import PlacedJob
from meshrun.runtime.xla.programs import PlacedProgram
from meshrun.telemetry.placement import costly_ops, placement, trace

Result = TypeVar("Result")


def prove(
    placed: PlacedJob,
    program: PlacedProgram,
    work: Callable[[], Result],
    weights_of: Callable[[Result], Mapping[str, jax.Array]],
    others: Sequence[PlacedProgram] = (),
) -> tuple[Result, dict[str, Any]]:
    """Traces `work`, one run of `program` and any `others`. Returns its result and the report."""
    job = placed.job
    costs = (program.compiled.cost_analysis() or {}) if job.plan.mesh.size > 1 else {}
    result, seen = trace.run_traced(work, placed.devices.platform)
    weights = weights_of(result)
    # From the plan, not from the program, which is the thing being checked.
    coordinates = placed.mesh(job.plan.mesh).coordinates()
    own = [device for device in coordinates if device.process_index == jax.process_index()]
    executables = [one.compiled.as_text() or "" for one in (program, *others)]
    sightings = hosts.gather(placement.sighting(seen, own, executables))
    flops = (costs.get("flops"), program.portable.total_flops)
    evidence = placement.Evidence(coordinates, placed.devices.found, weights, sightings, *flops)
    report = placement.judge(evidence)
    if job.settings.launch.log_device_placement:
        report |= _details(executables[0], weights, job.plan)
    return result, conclude(job, placed.model_dir, report)


def conclude(job: Job, model_dir: str | None, report: dict[str, Any]) -> dict[str, Any]:
    """Shows and saves a placement report, and stops the run if it says so."""
    report = {"mode": job.mode, "mesh_shape": str(job.plan.mesh)} | report
    placement.show(report)
    if model_dir:
        try:
            storage.write_json(os.path.join(model_dir, placement.FILE), report)
        except MeshrunError:  # People predict from other people's directories.
            console.notice(f"The model directory is read-only, so {placement.FILE} is not saved.")
    if not report["ok"] and job.settings.launch.placement == "strict":
        raise PlacementError(report["verdict"])
    return report


def _details(executable: str, weights: Mapping[str, jax.Array], plan: Plan) -> dict[str, Any]:
    shards = placement.shards(weights)
    instructions = costly_ops.instructions(executable)
    ops = [(name, opcode) for name, (opcode, _) in instructions.items()]
    console.say("Variables:")
    console.table((name, "  ".join(map("".join, held.items()))) for name, held in shards.items())
    console.say(f"Compiled ops, each run by all of the mesh {plan.mesh}:")
    console.table(ops)
    return {"variables": shards, "ops": [{"name": name, "op": op} for name, op in ops]}
