"""The folder for what can always be made again: tokens, jobs and compiled programs."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from meshrun import console

MAX_BYTES = {
    "tokens": 50 * 2**30,
    "jobs": 2**30,
    "programs": 2**30,
    "modules": 2**30,
    "compiled": 4 * 2**30,
}


def folder(kind: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(os.environ.get("MESHRUN_CACHE_DIR") or Path(home, "meshrun"), kind)
    with contextlib.suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    return path if path.is_dir() and os.access(path, os.W_OK) else _temporary(path)


def remembered(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returned for this key before, or else now."""
    content = read(kind, key)
    if content is None:
        content = make()
        write(kind, key, content)
    return content


def read(kind: str, key: str) -> bytes | None:
    """None for an entry that is absent or damaged."""
    path = _path(kind, key)
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == _checksum(key, entry[32:]):
            path.touch()
            return entry[32:]
    return None


def write(kind: str, key: str, content: bytes) -> None:
    path = _path(kind, key)
    with contextlib.suppress(OSError):  # A full disk costs only time.
        path.write_bytes(_checksum(key, content) + content)
    trim(kind, keep=path)


def _path(kind: str, key: str) -> Path:
    return folder(kind) / _checksum(key, b"").hex()


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(key) + content).digest()


def trim(kind: str, keep: Path | None = None) -> None:
    """Removes the entries used longest ago, until the rest are within the limit."""
    with contextlib.suppress(OSError):  # Another run may be trimming too.
        entries = sorted(folder(kind).iterdir(), key=lambda path: -path.stat().st_mtime)
        total = 0
        for entry in entries:
            total += entry.stat().st_size
            if total > MAX_BYTES[kind] and entry != keep:
                entry.unlink()


@functools.cache
def _temporary(unwritable: Path) -> Path:
    console.notice(f"Cannot write to {unwritable}, so nothing is kept. Set MESHRUN_CACHE_DIR.")
    path = tempfile.mkdtemp(prefix="meshrun-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)
