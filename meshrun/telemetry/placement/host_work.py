"""Finds the work of a step that its devices hand back to the host."""

import re
from collections.abc import Sequence

from meshrun.runtime.xla import hlo
from meshrun.telemetry.placement.trace import Trace

CALLBACK, OFFLOADED = "a host callback", "compute offloaded to the host"
_MODULE = re.compile(r"HloModule ([\w.-]+)")
_NAME = re.compile(r"\s*(?:ROOT )?%?([\w.-]+) = ")
_MARKS = {
    # A TPU calls back by sending to the host, and the others by a custom call.
    CALLBACK: r'custom_call_target="xla_\w*python_\w+_callback"|is_host_transfer=true',
    OFFLOADED: (
        r'_xla_compute_type="host"|async_execution_thread="host"|custom_call_target="HostExecute"'
    ),
}
_CALLBACK_OPS = ("pure_callback", "io_callback", "debug_callback", "debug_print")


def modules(executables: Sequence[str]) -> set[str]:
    return {match[1] for match in map(_MODULE.match, executables) if match}


def find(trace: Trace, executables: Sequence[str]) -> list[str]:
    """Describes each kind of host work in a trace of the compiled programs `executables`.

    A trace gives an op's name alone, and only the executable says what kind of op that is.
    """
    found: dict[str, dict[str, None]] = {CALLBACK: {}, OFFLOADED: {}}
    for text in executables:
        for kind, mark in _MARKS.items():
            for match in re.finditer(mark, text):
                if line := _NAME.match(text, text.rfind("\n", 0, match.start()) + 1):
                    found[kind][line[1]] = None
    for name in sorted({op[0] for device in trace.activity.values() for op in device.ops}):
        if hlo.kind_of(name) in _CALLBACK_OPS:
            found[CALLBACK][name] = None
    found[OFFLOADED].update(dict.fromkeys(sorted(trace.offloaded)))
    found["ops on the CPU"] = dict.fromkeys(sorted(trace.cpu_programs & modules(executables)))
    return [f"{kind} ({next(iter(names))})" for kind, names in found.items() if names]
