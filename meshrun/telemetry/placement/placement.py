"""Judges from the trace of an executed step whether the mesh's devices did the work."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

import jax

from meshrun.io import console
from meshrun.runtime.devices.runtime import name_of
from meshrun.telemetry.placement import host_work
from meshrun.telemetry.placement.trace import Trace

FILE = "placement.json"
HEADERS = ("device", "kind", "mesh", "weights", "ops", "busy")
# Updating replicated weights is repeated work too, but far less than this.
_REPETITION_LIMIT = 1.6
_COLOURS = {"OK": "green", "NOT PROVEN": "yellow", "FAILED": "red"}


class Sighting(TypedDict):
    """What one host's trace says. It reaches the other hosts as JSON."""

    devices: list[tuple[int, int, float]]  # Id, ops and busy seconds, of those that it watched.
    host_work: list[str]
    other_cpu_programs: list[str]
    problem: str


@dataclasses.dataclass(frozen=True)
class Evidence:
    coordinates: Mapping[Any, Mapping[str, int]]  # Of each device that the plan put in the mesh.
    found: Sequence[Any]
    weights: Mapping[str, jax.Array]
    sightings: Sequence[Sighting]  # One for each host.
    flops_per_device: float | None = None
    total_flops: float | None = None


def judge(evidence: Evidence) -> dict[str, Any]:
    """Returns the content of placement.json."""
    devices = list(evidence.coordinates)
    held = _bytes_held(evidence.weights)
    watched = {row[0]: row[1:] for host in evidence.sightings for row in host["devices"]}
    rows = []
    for device in devices:
        ops, busy = watched.get(device.id, (None, None))
        row = {
            "id": device.id,
            "kind": device.device_kind,
            "coordinates": dict(evidence.coordinates[device]),
            "parameter_bytes": held[device],
        }
        rows.append(row | {"ops_executed": ops, "busy_seconds": busy})
    left_out = [name_of(device) for device in evidence.found if device not in devices]
    warnings = _repetition(evidence)
    if left_out:
        warnings.append(
            f"The mesh leaves out {console.listed(left_out, 16)}. "
            "Unbind mesh_shape and mesh_devices to use every device."
        )
    if others := _unique(host["other_cpu_programs"] for host in evidence.sightings):
        warnings.append(f"Other programs ran on the CPU during the step: {console.listed(others)}.")
    idle = [d for d, row in zip(devices, rows, strict=True) if row["ops_executed"] == 0]
    faults = _faults(devices, idle, _unique(host["host_work"] for host in evidence.sightings))
    doubts = _doubts(evidence, [device for device in devices if device.id not in watched])
    if faults:
        verdict = f"{faults} To go on regardless, use --placement=warn."
    elif doubts:
        verdict = f"{doubts} The run goes on. `meshrun doctor` checks the devices."
    else:
        kind = f"{devices[0].platform.upper()} device"
        clean = "" if devices[0].platform == "cpu" or others else ", with nothing on the CPU"
        verdict = f"the step ran on {console.counted(len(devices), kind)}{clean}."
    return {
        "platform": devices[0].platform,
        "ok": not faults,
        "traced": not doubts,
        "verdict": " ".join([verdict, *(f"Warning: {warning}" for warning in warnings)]),
        "warnings": warnings,
        "left_out": left_out,
        "flops_per_device": evidence.flops_per_device,
        "total_flops": evidence.total_flops,
        "devices": rows,
    }


def status(report: Mapping[str, Any]) -> str:
    if not report["ok"]:
        return "FAILED"
    return "OK" if report["traced"] else "NOT PROVEN"


def table(report: Mapping[str, Any]) -> list[list[str]]:
    def cells(row: Mapping[str, Any]) -> list[str]:
        ops, busy = row["ops_executed"], row["busy_seconds"]
        return [
            f"{report['platform']}:{row['id']}",
            row["kind"],
            " ".join(f"{axis}={index}" for axis, index in row["coordinates"].items()),
            console.size(row["parameter_bytes"]),
            "not traced" if ops is None else f"{ops:,}",
            "" if ops is None else f"{busy * 1000:,.1f} ms",
        ]

    return list(map(cells, report["devices"]))


def show(report: Mapping[str, Any], limit: int = 16) -> None:
    rows = table(report)
    tell = console.detail if len(rows) == 1 and report["ok"] else console.say
    console.table(rows[:limit], HEADERS, tell)
    if len(rows) > limit:
        console.say(f"  and {len(rows) - limit} more in {FILE}")
    label = console.coloured(f"Placement {status(report)}:", _COLOURS[status(report)])
    console.say(f"{label} {report['verdict']}")


def shards(weights: Mapping[str, jax.Array]) -> dict[str, dict[str, str]]:
    """Returns, for each variable, the slice of it that each device holds."""

    def slice_text(index: tuple[slice, ...]) -> str:
        parts = (":" if part.start is None else f"{part.start}:{part.stop}" for part in index)
        return f"[{', '.join(parts)}]"

    return {
        name: {
            name_of(device): slice_text(index or ())
            for device, index in value.sharding.devices_indices_map(value.shape).items()
        }
        for name, value in weights.items()
    }


def sighting(trace: Trace, own_devices: Sequence[Any], executables: Sequence[str]) -> Sighting:
    """Summarizes this host's trace of `executables`, which were to run on `own_devices`."""
    rows = []
    ordinals = {_ordinal(device): device for device in own_devices}
    for ordinal, device in ordinals.items():
        if seen := trace.activity.get(ordinal):
            rows.append((device.id, len(seen.ops), seen.busy_seconds))
        elif _shows_idle(trace, ordinal, device.platform, len(ordinals)):
            rows.append((device.id, 0, 0.0))
    return {
        "devices": rows,
        "host_work": host_work.find(trace, executables),
        "other_cpu_programs": sorted(trace.cpu_programs - host_work.modules(executables)),
        "problem": trace.problem if own_devices else "",
    }


def _ordinal(device: Any) -> int:
    """Returns a device's number in a trace: a CPU's id, or an accelerator's index on its host."""
    ordinal = None if device.platform == "cpu" else device.local_hardware_id
    return int(device.id if ordinal is None else ordinal)


def _shows_idle(trace: Trace, ordinal: int, platform: str, expected: int) -> bool:
    """Returns whether a device with no traced op was really idle, and not just untraced."""
    if trace.problem:
        return False
    if platform != "tpu":  # One tracer watches all of a process's CPU devices, or its GPUs.
        return True
    # libtpu may trace only some chips, and nothing promises that it numbers them as jax does.
    return ordinal in trace.planes and len(trace.activity) < expected


def _unique(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(item for items in lists for item in items))


def _bytes_held(weights: Mapping[str, jax.Array]) -> collections.Counter[Any]:
    held: collections.Counter[Any] = collections.Counter()
    for value in weights.values():
        shard = jax.ShapeDtypeStruct(value.sharding.shard_shape(value.shape), value.dtype)
        held.update(dict.fromkeys(value.sharding.device_set, shard.size * value.dtype.itemsize))
    return held


def _faults(devices: list[Any], idle: list[Any], on_host: list[str]) -> str:
    sentences = []
    if idle:
        sentences.append(
            f"{console.listed(map(name_of, idle))} did no work: the step ran without "
            f"{len(idle)} of the mesh's {len(devices)} devices. Check mesh_shape and mesh_devices."
        )
    if on_host:
        sentences.append(
            f"{'The' if idle else 'the'} step leaves its devices for {' and '.join(on_host)}. "
            "Take that out of the model."
        )
    return " ".join(sentences)


def _doubts(evidence: Evidence, untraced: list[Any]) -> str:
    problems = dict.fromkeys(host["problem"] for host in evidence.sightings if host["problem"])
    reason = " and ".join(problems)
    if untraced:
        names = console.listed(map(name_of, untraced))
        return f"{names} not traced, since {reason or 'the profiler watched only other devices'}."
    return reason and f"every device worked, but {reason}, so work on the CPU may have gone unseen."


def _repetition(evidence: Evidence) -> list[str]:
    if not (evidence.flops_per_device and evidence.total_flops):
        return []
    count = len(evidence.coordinates)
    share = evidence.flops_per_device / evidence.total_flops
    if share * count < _REPETITION_LIMIT:
        return []
    return [
        f"Devices repeat each other's work: each of {count} does {min(share, 1):.0%} of the "
        f"step's FLOPs, not {1 / count:.0%}. Check that layout_rules split something over "
        "every mesh axis."
    ]
