"""Runs a program once under the profiler, and stops the run if it ran in the wrong place."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

from meshrun import console, hosts
from meshrun.layout.plan import Plan
from meshrun.modes.job import Job
from meshrun.program.compiled_program import Program
from meshrun.reports import costly_ops, placement, trace

Result = TypeVar("Result")


def prove(
    job: Job,
    plan: Plan,
    program: Program,
    work: Callable[[], Result],
    weights_of: Callable[[Result], Mapping[str, jax.Array]],
) -> tuple[Result, dict[str, Any]]:
    """Returns what `work`, one run of `program`, returned, and the report."""
    is_split = plan.mesh.size > 1
    costs = (program.compiled.cost_analysis() or {}) if is_split else {}
    result, activity = trace.traced(work, job.target.platform)
    weights = weights_of(result)
    by_host = hosts.gather(placement.by_device_id(activity, job.devices.usable))
    report = placement.judge(
        placement.Evidence(
            # From the plan, not from the program, which is the thing being checked.
            coordinates=job.planned_mesh(plan).coordinates(),
            found=job.devices.found,
            weights=weights,
            outputs=result,
            activity={device: (ops, busy) for rows in by_host for device, ops, busy in rows},
            flops_per_device=costs.get("flops"),
            total_flops=program.total_flops() if is_split else None,
        )
    )
    if job.session.options.log_device_placement:
        report |= _details(program, weights, plan)
    return result, job.conclude(plan, report)


def _details(program: Program, weights: Mapping[str, jax.Array], plan: Plan) -> dict[str, Any]:
    shards = placement.shards(weights)
    instructions = costly_ops.instructions(program.compiled.as_text() or "")
    ops = [(name, opcode) for name, (opcode, _) in instructions.items()]
    console.say("Variables:")
    console.table((name, "  ".join(map("".join, held.items()))) for name, held in shards.items())
    console.say(f"Compiled ops, each run by all of the mesh {plan.mesh}:")
    console.table(ops)
    return {"variables": shards, "ops": [{"name": name, "op": op} for name, op in ops]}
