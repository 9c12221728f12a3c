"""Traces one execution and counts the ops that each device ran. Needs only jax."""

import contextlib
import dataclasses
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax

Result = TypeVar("Result")
_ACCELERATOR_PLANE = re.compile(r"/device:(GPU|TPU):(\d+)( \(.*\))?")


@dataclasses.dataclass
class Activity:
    """One device's ops, as (name, start, duration) with times in nanoseconds."""

    ops: list[tuple[str, float, float]] = dataclasses.field(default_factory=list)

    @property
    def busy_seconds(self) -> float:
        """Time in which any op ran. Loops enclose their bodies, and streams overlap."""
        busy = end = 0.0
        for _, start, duration in sorted(self.ops, key=lambda op: op[1]):
            busy += max(0.0, start + duration - max(start, end))
            end = max(end, start + duration)
        return busy / 1e9


def profile_options(with_program: bool = False) -> Any:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = with_program
    return options


def traced(work: Callable[[], Result], platform: str) -> tuple[Result, dict[int, Activity]]:
    """Runs `work` once. If the profiler fails in any way, the activity is empty."""
    activity: dict[int, Activity] = {}
    with tempfile.TemporaryDirectory() as folder:
        started = False
        with contextlib.suppress(Exception):  # Another profiler may be running.
            jax.profiler.start_trace(folder, profiler_options=profile_options())
            started = True
        try:
            result = jax.block_until_ready(work())
        finally:
            if started:
                with contextlib.suppress(Exception):
                    jax.profiler.stop_trace()
                    activity = read_activity(load(Path(folder)), platform)
    return result, activity


def load(folder: Path) -> Any:
    return jax.profiler.ProfileData.from_file(str(max(folder.rglob("*.xplane.pb"))))


def read_activity(profile: Any, platform: str) -> dict[int, Activity]:
    """By the device's number on its host."""
    activity: dict[int, Activity] = {}
    for ordinal, name, event in _op_events(profile, platform):
        activity.setdefault(ordinal, Activity()).ops.append(
            (name, event.start_ns, event.duration_ns)
        )
    return activity


def _op_events(profile: Any, platform: str) -> Iterator[tuple[int, str, Any]]:
    for plane in profile.planes:
        match = _ACCELERATOR_PLANE.fullmatch(plane.name)
        if (match[1].lower() if match else "cpu") != platform:
            continue
        lines = list(plane.lines)
        if match:
            # Other lines repeat the same time as steps, modules and name scopes.
            streams = [line for line in lines if line.name.startswith("Stream")]
            lines = streams or [line for line in lines if line.name == "XLA Ops"]
        for event in (event for line in lines for event in line.events):
            stats = dict(event.stats)
            if not match:  # CPU devices share the host's threads, and each op names its device.
                if "hlo_op" in stats and "device_ordinal" in stats:
                    yield int(stats["device_ordinal"]), stats["hlo_op"], event
            elif not event.name.lower().startswith(("memcpyh2d", "memcpyd2h")):
                yield int(match[2]), _op_name(event.name, str(stats.get("hlo_op", ""))), event


def _op_name(event_name: str, hlo_op: str) -> str:
    """A GPU's events are kernels, which may name their op. A TPU's may have the op's whole text."""
    if hlo_op and not hlo_op.startswith("command_buffer"):  # That stands for a run of many ops.
        return hlo_op
    return event_name.split(" = ")[0].lstrip("%")
