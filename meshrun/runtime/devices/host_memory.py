"""The host's memory: how much this process may have, and handing back what it has freed."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}


def total_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or less where a container or a Slurm job sets a cgroup's limit."""
    limits = [int(text) for path in _limit_files(root) if (text := _read(path)).isdecimal()]
    return min([int(psutil.virtual_memory().total), *limits])


def release_freed() -> None:
    """Tracing and compiling leave hundreds of MiB that glibc would keep through the whole run."""
    gc.collect()
    with contextlib.suppress(AttributeError, OSError):  # Other C libraries have no such call.
        ctypes.CDLL(None).malloc_trim(0)


def _limit_files(root: Path) -> Iterator[Path]:
    """Of this process's cgroup and those above it, any of which may set the lowest limit."""
    groups = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(name)
    for line in _read(root / "proc/self/mountinfo").splitlines():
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


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
