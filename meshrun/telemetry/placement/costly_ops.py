"""Sums a trace's time by kind of op."""

import collections
import re
from collections.abc import Iterable
from typing import Any

from meshrun.runtime.xla import hlo
from meshrun.telemetry.placement.trace import Activity

HEADERS = ("share", "time", "calls", "op", "result")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([\w-]+)\(", re.MULTILINE)
_ARRAY = re.compile(r"\w+\[[\d,]*\]")
_ENCLOSING = ("while", "call", "conditional")  # Their time is that of the ops inside them.


def instructions(program_text: str) -> dict[str, tuple[str, str]]:
    """Returns the opcode and the first result's shape for each op of a compiled program."""
    return {
        name: (opcode, array[0] if (array := _ARRAY.search(shape)) else "")
        for name, shape, opcode in _INSTRUCTION.findall(program_text)
    }


def costliest(
    devices: Iterable[Activity], program_text: str, steps: int, limit: int = 15
) -> list[dict[str, Any]]:
    """Returns the costliest ops of a step on one device. Ops of one name and shape are summed."""
    devices, known = list(devices), instructions(program_text)
    nanoseconds: collections.Counter[tuple[str, str]] = collections.Counter()
    calls: collections.Counter[tuple[str, str]] = collections.Counter()
    for name, _, duration in (op for device in devices for op in device.ops):
        opcode, shape = known.get(name, ("", ""))
        if opcode not in _ENCLOSING:
            kind = (hlo.kind_of(name)[:60], shape)
            nanoseconds[kind] += round(duration)
            calls[kind] += 1
    return [
        {
            "op": kind[0],
            "result": kind[1],
            "calls": calls[kind] / steps / len(devices),
            "seconds": spent / 1e9 / steps / len(devices),
            "share": spent / max(1, nanoseconds.total()),
        }
        for kind, spent in nanoseconds.most_common(limit)
    ]


def cells(op: dict[str, Any]) -> list[str]:
    time = f"{op['seconds'] * 1000:,.2f} ms"
    return [f"{op['share']:.1%}", time, f"{op['calls']:,.0f}", op["op"], op["result"]]
