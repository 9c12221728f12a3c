"""The folder for what can always be made again: tokens, jobs and compiled programs.

A cache in a bucket stands behind the usual local folder: a miss there looks in the bucket, and a
new entry goes to both.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from meshrun.errors import MeshrunError
from meshrun.io import console, observations, storage

MAX_BYTES = {
    "tokens": 50 * 2**30,
    "jobs": 2**30,
    "programs": 2**30,
    "modules": 2**30,
    "compiled": 4 * 2**30,
    "kernel_checks": 2**20,
    "int8_checks": 2**20,
    "gaps": 2**20,
}
_has_warned: list[bool] = []


def folder(kind: str) -> Path:
    """Returns the local folder for one kind of entry, or a temporary one if it is not writable."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    named = os.environ.get("MESHRUN_CACHE_DIR", "")
    path = Path(named if named and storage.is_local(named) else Path(home, "meshrun"), kind)
    with contextlib.suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    return path if path.is_dir() and os.access(path, os.W_OK) else _temporary_folder(path)


def shared_folder(kind: str) -> str | None:
    """Returns the cache's folder in a bucket, if it has one that can be reached."""
    named = os.environ.get("MESHRUN_CACHE_DIR", "")
    if storage.is_local(named) or not _is_reachable(named):
        return None
    return os.path.join(named, kind)


def fetch(entry: Path) -> bool:
    """Copies an entry from the bucket to its local folder. Returns False if the bucket has none."""
    shared = shared_folder(entry.parent.name)
    with _ignore_bucket_errors():
        if shared and storage.is_file(source := os.path.join(shared, entry.name)):
            with storage.writing(str(entry)), tempfile.TemporaryDirectory(dir=entry.parent) as new:
                storage.download(source, os.path.join(new, entry.name))
                os.replace(os.path.join(new, entry.name), entry)
            return True
    return False


def publish(entry: Path) -> None:
    """Copies a local entry to the bucket, if the cache has one."""
    if shared := shared_folder(entry.parent.name):
        with _ignore_bucket_errors(), storage.writing(shared):
            storage.upload(str(entry), os.path.join(shared, entry.name))


@functools.cache
def _is_reachable(bucket_folder: str) -> bool:
    with _ignore_bucket_errors():
        return not storage.is_file(bucket_folder)
    return False


@contextlib.contextmanager
def _ignore_bucket_errors() -> Iterator[None]:
    """Warns once of a failure, which costs only time. Reads here are not a job's inputs."""
    try:
        with observations.recording(None):
            yield
    except MeshrunError as error:
        if not _has_warned:
            _has_warned.append(True)
            with console.diverted(None):  # A job would repeat it at each launch.
                console.warn(f"MESHRUN_CACHE_DIR fails, so the cache stays on this host. {error}")


def get_or_make(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    """Returns the cached content for this key. On a miss, it calls `make` and stores the result."""
    if (content := read(kind, key)) is None:
        content = make()
        write(kind, key, content)
    return content


def read(kind: str, key: str) -> bytes | None:
    """Returns an entry's content, or None if it is absent or damaged."""
    path = _path(kind, key)
    if not path.exists():
        fetch(path)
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
        publish(path)
    trim(kind, keep=path)


def _path(kind: str, key: str) -> Path:
    return folder(kind) / _checksum(key, b"").hex()


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(key) + content).digest()


def trim(kind: str, keep: Path | None = None) -> None:
    """Removes the entries used longest ago, until the rest are within the limit."""
    with contextlib.suppress(OSError):  # Another run may be trimming too.
        # XLA keeps its autotuning in a folder among the compiled programs.
        files = filter(Path.is_file, folder(kind).rglob("*"))
        entries = sorted(files, key=lambda path: -path.stat().st_mtime)
        total = 0
        for entry in entries:
            total += entry.stat().st_size
            if total > MAX_BYTES[kind] and entry != keep:
                entry.unlink()


@functools.cache
def _temporary_folder(unwritable: Path) -> Path:
    console.notice(f"Cannot write to {unwritable}, so nothing is kept. Set MESHRUN_CACHE_DIR.")
    path = tempfile.mkdtemp(prefix="meshrun-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)
