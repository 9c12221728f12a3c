"""Traces one execution and counts the ops that each device ran. Needs only jax."""

import dataclasses
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax

from meshrun.errors import summarize

Result = TypeVar("Result")
_ACCELERATOR_PLANE = re.compile(r"/device:(GPU|TPU):(\d+)( \(.*\))?")
# What the GPU's and the TPU's tracer leave in a trace once their buffers are full.
_OVERFLOW_MARKS = (b"GPU events dropped", b"Trace Buffers Dropped")
_OFFLOADED_FROM_GPU = "HostExecuteStartThunk"


@dataclasses.dataclass
class Activity:
    """One device's ops, as (name, start, duration) with times in nanoseconds."""

    ops: list[tuple[str, float, float]] = dataclasses.field(default_factory=list)

    @property
    def busy_seconds(self) -> float:
        """Returns the time in which any op ran. Ops overlap, in loops and across streams."""
        busy = end = 0.0
        for _, start, duration in sorted(self.ops, key=lambda op: op[1]):
            busy += max(0.0, start + duration - max(start, end))
            end = max(end, start + duration)
        return busy / 1e9


@dataclasses.dataclass(frozen=True)
class Trace:
    """What one host's profiler saw. Devices go by their number on that host."""

    activity: dict[int, Activity] = dataclasses.field(default_factory=dict)
    planes: frozenset[int] = frozenset()  # The accelerators that it lists, even with no op.
    cpu_programs: frozenset[str] = frozenset()  # Those that ran on the CPU beside accelerators.
    offloaded: frozenset[str] = frozenset()  # Events of the host's computing for a GPU.
    problem: str = ""  # Why the trace may be incomplete.


def profile_options(with_program: bool = False) -> Any:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = with_program
    return options


def run_traced(work: Callable[[], Result], platform: str) -> tuple[Result, Trace]:
    """Runs `work` once, even if the profiler fails, and returns its result and the trace.

    `work` must return arrays that are still on the devices. The trace ends when they are ready,
    and would miss any device that had not begun by then.
    """
    with tempfile.TemporaryDirectory() as folder:
        try:
            jax.profiler.start_trace(folder, profiler_options=profile_options())
        except Exception as error:  # Another profiler may be running.
            seen = Trace(problem=f"the profiler did not start ({summarize(error).rstrip('.')})")
            return jax.block_until_ready(work()), seen
        try:
            result = jax.block_until_ready(work())
        finally:
            seen = stop_and_read(Path(folder), platform)
    return result, seen


def stop_and_read(folder: Path, platform: str) -> Trace:
    """Stops the profiler, which was started with `folder`, and reads what it wrote."""
    try:
        jax.profiler.stop_trace()
        return read(max(folder.rglob("*.xplane.pb")).read_bytes(), platform)
    except Exception as error:
        return Trace(problem=f"the trace cannot be read ({summarize(error).rstrip('.')})")


def read(xspace: bytes, platform: str) -> Trace:
    """Parses `xspace`, the content of an .xplane.pb file."""
    activity: dict[int, Activity] = {}
    planes, cpu_programs, offloaded = set(), set(), set()

    def add(ordinal: int, name: str, event: Any) -> None:
        ops = activity.setdefault(ordinal, Activity()).ops
        ops.append((name, event.start_ns, event.duration_ns))

    for plane in jax.profiler.ProfileData.from_serialized_xspace(xspace).planes:
        if match := _ACCELERATOR_PLANE.fullmatch(plane.name):
            if match[1].lower() == platform:
                planes.add(int(match[2]))
                for name, event in _accelerator_ops(plane):
                    add(int(match[2]), name, event)
        elif plane.name.startswith("/host:"):
            for event in (event for line in plane.lines for event in line.events):
                stats = dict(event.stats)
                # CPU devices share the host's threads, and each op names its device.
                is_cpu_op = "hlo_op" in stats and "device_ordinal" in stats
                if is_cpu_op and platform == "cpu":
                    add(int(stats["device_ordinal"]), stats["hlo_op"], event)
                elif is_cpu_op and event.name == stats["hlo_op"] and "run_id" in stats:
                    cpu_programs.add(str(stats.get("hlo_module", "")))
                elif event.name.startswith(_OFFLOADED_FROM_GPU):
                    offloaded.add(_OFFLOADED_FROM_GPU)
    problem = ""
    if not activity:
        problem = f"the trace has no op on any {platform.upper()} device"
    elif any(mark in xspace for mark in _OVERFLOW_MARKS):
        problem = "the profiler dropped events"
    return Trace(
        activity, frozenset(planes), frozenset(cpu_programs), frozenset(offloaded), problem
    )


def _accelerator_ops(plane: Any) -> Iterator[tuple[str, Any]]:
    lines = list(plane.lines)
    # Other lines repeat the same time as steps, modules and name scopes.
    streams = [line for line in lines if line.name.startswith("Stream")]
    for line in streams or [line for line in lines if line.name == "XLA Ops"]:
        for event in line.events:
            name, hlo_op = event.name.lower(), str(dict(event.stats).get("hlo_op", ""))
            # A device that is only handed arrays has done no work.
            is_transfer = name.startswith(("memcpy", "memset")) and not hlo_op
            if not (is_transfer or name.startswith(("memcpyh2d", "memcpyd2h"))):
                yield _op_name(event.name, hlo_op), event


def _op_name(event_name: str, hlo_op: str) -> str:
    """Returns an event's HLO op. A GPU's kernel may name it, and a TPU's event may quote it."""
    if hlo_op and not hlo_op.startswith("command_buffer"):  # That stands for a run of many ops.
        return hlo_op
    return event_name.split(" = ")[0].lstrip("%")
