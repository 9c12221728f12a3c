"""The host's memory: how much this process may have, and handing back what it has freed."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from meshrun.runtime.devices.hardware import read_or_empty

_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}


def total_bytes(root: Path = Path("/")) -> int:
    """Returns the machine's memory, or the lower cgroup limit of a container or a Slurm job."""
    limits = [int(text) for text in map(read_or_empty, _limit_files(root)) if text.isdecimal()]
    return min([int(psutil.virtual_memory().total), *limits])


def release_freed() -> None:
    """Hands back the hundreds of MiB that glibc would keep after tracing and compiling."""
    gc.collect()
    trim()


def trim() -> None:
    with contextlib.suppress(AttributeError, OSError):  # Other C libraries have no such call.
        ctypes.CDLL(None).malloc_trim(0)


def _limit_files(root: Path) -> Iterator[Path]:
    """Yields the limit files of this process's cgroup and of those above it."""
    groups = {}
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(name)
    for line in read_or_empty(root / "proc/self/mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind = file_system.partition(" ")[0]
        if kind not in groups:
            continue
        # A container's mount starts at its own group, and not at the top.
        top, folder = mount.split()[3:5]
        group = groups[kind]
        below = group.relative_to(top) if group.is_relative_to(top) else PurePosixPath()
        for level in (below, *below.parents):
            yield root / folder.lstrip("/") / level / _LIMIT_FILES[kind]
