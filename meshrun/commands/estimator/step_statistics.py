"""A placement report from TensorFlow's step statistics."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshrun.io import console
from meshrun.layout import MeshLayout
from meshrun.telemetry.placement.trace import Activity

_PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "Einsum")
_DEVICE = re.compile(r"device:(CPU|GPU|TPU):(\d+)$")


def judge(
    statistics: Sequence[Any],
    ops: Mapping[str, str],
    mesh: MeshLayout,
    devices: Sequence[str],
    parameter_bytes: int | None,
) -> dict[str, Any]:
    """Returns the placement report. Only matrix products count, as every device runs some op."""
    activity: dict[str, Activity] = {}
    products: dict[str, int] = {}
    for entry in statistics:
        if match := _DEVICE.search(entry.device):
            name = f"{match[1].lower()}:{match[2]}"
            nodes = entry.node_stats
            activity[name] = Activity(
                [(n.node_name, n.all_start_micros * 1e3, n.all_end_rel_micros * 1e3) for n in nodes]
            )
            products[name] = sum(ops.get(node.node_name) in _PRODUCTS for node in nodes)
    platform = devices[0].partition(":")[0]
    # A TPU's whole step is one op, and an empty trace is no sign of idleness.
    is_traced = platform != "tpu" and any(products.values())
    idle = [name for name in devices if is_traced and not products.get(name)]
    astray = [name for name in products if is_traced and products[name] and name not in devices]
    verdict = f"the step ran on {console.counted(len(devices), f'{platform.upper()} device')}"
    if not is_traced:
        verdict = (
            "TensorFlow's trace shows no matrix product on any device, so nothing proves where "
            "the step ran"
        )
    elif idle:
        ran = f", and {console.listed(astray)} did" if astray else ""
        verdict = (
            f"{console.listed(idle)} did no matrix products{ran}. "
            "Check mesh_devices and the drivers"
        )
    warnings = [f"{console.listed(astray)} did matrix products too."] if astray and not idle else []
    positions = np.ndindex(*(size for _, size in mesh.axes))
    return {
        "platform": platform,
        "ok": not idle,
        "traced": is_traced,
        "verdict": " ".join([f"{verdict}.", *warnings]),
        "warnings": warnings,
        "devices": [
            {
                "id": int(name.partition(":")[2]),
                "kind": platform,
                "coordinates": dict(zip(dict(mesh.axes), position, strict=True)),
                "parameter_bytes": parameter_bytes or 0,
                "ops_executed": len(activity.get(name, Activity()).ops) if is_traced else None,
                "busy_seconds": activity.get(name, Activity()).busy_seconds if is_traced else None,
            }
            for name, position in zip(devices, positions, strict=False)
        ],
    }
