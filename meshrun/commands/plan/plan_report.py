"""Prints the facts of `meshrun plan` as tables."""

import collections
from typing import Any

from meshrun.io import console
from meshrun.job import Job
from meshrun.layout import gpu_options
from meshrun.layout.memory import HEADROOM
from meshrun.telemetry import plan_table

_LARGE_VARIABLES = 8
_NOMINAL_STEPS = 1000  # For a command that gives no number.


def show(job: Job, facts: dict[str, Any]) -> None:
    plan_table.show(job, plan_table.training_rows(job) | _cost_rows(job, facts))
    _show_variables(job, facts)
    if facts["kernels"]:
        console.say("Costliest kernels:")
        headers = ("estimate", "traffic", "calls", "kernel", "result")
        console.table(map(_kernel_cells, facts["kernels"]), headers)
    if facts["fits"]:
        console.say(f"Verdict: it fits on {job.target}.")


def _kernel_cells(kernel: dict[str, Any]) -> list[str]:
    time, traffic = kernel["estimated_seconds"] * 1000, _decimal_size(kernel["traffic_bytes"])
    return [f"{time:,.2f} ms", traffic, f"{kernel['calls']:,}", kernel["name"], kernel["result"]]


def _cost_rows(job: Job, facts: dict[str, Any]) -> dict[str, str]:
    flops, is_compiled = facts["flops_per_step"], facts["compiled"]
    source = f"from the {job.target.platform.upper()} compiler" if is_compiled else "an estimate"
    capacity = f" of {console.size(job.memory)}" if job.memory else ""
    parts = ", ".join(f"{name} {console.size(n)}" for name, n in facts["memory_parts"].items())
    exchanged = ", ".join(
        f"{entry['count']:,} {kind} ({console.size(entry['bytes'])})"
        for kind, entry in facts["collectives"].items()
    )
    rows = {
        "memory": f"{console.size(facts['bytes_per_device'])}{capacity} on each device ({source})",
        "estimate": f"{console.size(facts['estimated_bytes_per_device'])}: {parts}",
        "capacity": _capacity(job),
        "FLOPs": f"{flops:.3g} a step, {flops / job.plan.mesh.size:.3g} on each device",
        "collectives": f"{exchanged} a step ({source})" if exchanged else "none",
    }
    if traffic := facts["traffic_bytes"]:
        rows["traffic"] = f"{_decimal_size(traffic)} a step on each device ({source})"
    return {name: text for name, text in (rows | _time_rows(facts)).items() if text}


def _time_rows(facts: dict[str, Any]) -> dict[str, str]:
    seconds, utilization = facts["estimated_step_seconds"], facts["estimated_utilization"]
    if not seconds:
        unknown = "unknown; without --target, a plan times this machine's CPU"
        return {"step time": unknown} if facts["fits"] else {}
    share = f", {utilization:.0%} of peak" if utilization else ""
    without = ", without the collectives" if facts["collectives"] else ""
    basis = f"an estimate from {facts['time_estimated_from']}{without}; no step was run"
    steps = facts["steps"] or _NOMINAL_STEPS
    minutes = seconds * steps / 60
    duration = f"{minutes / 60:,.1f} hours" if minutes >= 60 else f"{minutes:.2g} minutes"
    hint = "" if facts["steps"] else "; --steps or --epochs says how many"
    return {
        "step time": f"{seconds:.3g} s{share} ({basis})",
        "run time": f"{duration} for {console.counted(steps, 'step')}, without compiling, "
        f"validation and saving{hint}",
    }


def _capacity(job: Job) -> str:
    if not job.memory:
        return ""
    origin, card = "", job.target.card_memory
    if job.settings.launch.memory_bytes:
        origin = ", from --memory_limit"
    elif card:
        share = f"{job.memory / card:.0%} of the card's {console.size(card)}"
        origin = f", which is {share} ({gpu_options.SHARE_VARIABLE})"
    return (
        f"{console.size(job.memory)}{origin}. An estimate may be wrong, so it must be within "
        f"{HEADROOM:.0%} of that: {console.size(job.memory * HEADROOM)}"
    )


def _show_variables(job: Job, facts: dict[str, Any]) -> None:
    """Prints the largest variables, with one row for each shape, since layers repeat."""
    weights, alike = job.training_spec.weights, collections.defaultdict(list)
    for name in facts["variables"]:
        alike[weights[name].dims].append(name)
    console.say("Largest variables:")
    console.table(
        [
            console.listed(names, 1),
            " x ".join(f"{dim} {size}" for dim, size in dims),
            facts["variables"][names[0]]["split"],
            f"{console.size(job.plan.mesh.shard_bytes(weights[names[0]]))} a device",
        ]
        for dims, names in list(alike.items())[:_LARGE_VARIABLES]
    )


def _decimal_size(count: int) -> str:
    """Formats bytes in decimal units, as bandwidths are given."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
