"""Judges from an executed step whether the mesh's devices did the work. Needs no TensorFlow."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from meshrun import console
from meshrun.devices.runtime import name_of
from meshrun.telemetry.trace import Activity

FILE = "placement.json"
HEADERS = ("device", "kind", "mesh", "weights", "ops", "busy")
# Updating replicated weights is repeated work too, but far less than this.
_REPETITION_LIMIT = 1.6


@dataclasses.dataclass(frozen=True)
class Evidence:
    coordinates: Mapping[Any, Mapping[str, int]]  # Of each device that the plan put in the mesh.
    found: Sequence[Any]
    weights: Mapping[str, jax.Array]
    outputs: Any
    activity: Mapping[int, tuple[int, float]]  # Ops and busy seconds, by device id.
    flops_per_device: float | None = None
    total_flops: float | None = None


def judge(evidence: Evidence) -> dict[str, Any]:
    """The content of placement.json."""
    devices = list(evidence.coordinates)
    ran_on = {d for leaf in jax.tree.leaves(evidence.outputs) for d in leaf.sharding.device_set}
    held = _bytes_held(evidence.weights)
    # A trace can miss a device that worked, so only missing results prove idleness.
    idle = [device for device in devices if device not in ran_on]
    rows = []
    for device in devices:
        ops, busy = evidence.activity.get(device.id, (0, 0.0) if device in idle else (None, None))
        rows.append(
            {
                "id": device.id,
                "kind": device.device_kind,
                "coordinates": dict(evidence.coordinates[device]),
                "parameter_bytes": held[device],
                "ops_executed": ops,
                "busy_seconds": busy,
            }
        )
    left_out = [name_of(device) for device in evidence.found if device not in devices]
    warnings = _repetition(evidence)
    if left_out:
        warnings.append(
            f"The mesh leaves out {console.listed(left_out, 16)}. "
            "Unbind mesh_shape and mesh_devices to use every device."
        )
    untraced = [d for d, row in zip(devices, rows, strict=True) if row["ops_executed"] is None]
    return {
        "platform": devices[0].platform,
        "ok": not idle,
        "traced": not untraced,
        "verdict": " ".join(
            [_verdict(devices, idle, untraced), *(f"Warning: {w}" for w in warnings)]
        ),
        "warnings": warnings,
        "left_out": left_out,
        "flops_per_device": evidence.flops_per_device,
        "total_flops": evidence.total_flops,
        "devices": rows,
    }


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
    console.table(rows[:limit], HEADERS)
    if len(rows) > limit:
        console.say(f"  and {len(rows) - limit} more in {FILE}")
    label = ("Placement OK:", "green") if report["ok"] else ("Placement FAILED:", "red")
    console.say(f"{console.coloured(*label)} {report['verdict']}")


def shards(weights: Mapping[str, jax.Array]) -> dict[str, dict[str, str]]:
    """For each variable, the slice of it that each device holds."""

    def written(index: tuple[slice, ...]) -> str:
        parts = (":" if part.start is None else f"{part.start}:{part.stop}" for part in index)
        return f"[{', '.join(parts)}]"

    return {
        name: {
            name_of(device): written(index or ())
            for device, index in value.sharding.devices_indices_map(value.shape).items()
        }
        for name, value in weights.items()
    }


def by_device_id(
    activity: Mapping[int, Activity], devices: Sequence[Any]
) -> list[tuple[int, int, float]]:
    """The id, ops and busy seconds of each of this host's devices that the trace saw."""
    rows = []
    for device in devices:
        # A CPU's ops carry its id, and an accelerator's plane has its number on the host.
        ordinal = None if device.platform == "cpu" else device.local_hardware_id
        seen = activity.get(device.id if ordinal is None else ordinal)
        if seen and device.process_index == jax.process_index():
            rows.append((device.id, len(seen.ops), seen.busy_seconds))
    return rows


def _bytes_held(weights: Mapping[str, jax.Array]) -> collections.Counter[Any]:
    held: collections.Counter[Any] = collections.Counter()
    for value in weights.values():
        shard = jax.ShapeDtypeStruct(value.sharding.shard_shape(value.shape), value.dtype)
        held.update(dict.fromkeys(value.sharding.device_set, shard.size * value.dtype.itemsize))
    return held


def _verdict(devices: list[Any], idle: list[Any], untraced: list[Any]) -> str:
    if idle:
        return (
            f"{console.listed(map(name_of, idle))} did no work: the step ran without "
            f"{len(idle)} of the mesh's {len(devices)} devices. Check mesh_shape and mesh_devices, "
            "or go on regardless with --placement=warn."
        )
    verdict = (
        f"the step ran on {console.counted(len(devices), f'{devices[0].platform.upper()} device')}"
    )
    if devices[0].platform != "cpu":
        verdict += ", with nothing on the CPU"
    if untraced:
        names = console.listed(map(name_of, untraced))
        verdict += f" ({names} not traced; judged by the executable's devices and output shards)"
    return f"{verdict}."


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
