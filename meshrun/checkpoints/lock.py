"""Keeps a second trainer out of a model directory, and lets a dead one's lock go."""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from meshrun import console, hosts, storage
from meshrun.checkpoints.directory import ModelDirectory
from meshrun.errors import MeshrunError, UsageError

LOCK_FILE = ".lock"
BEAT_SECONDS = 10.0
_MISSED_BEATS = 3


class DirectoryLock:
    """Held until `cleanup` unwinds. A new folder is locked only by `take`, so that a run which
    is refused creates none."""

    def __init__(self, directory: ModelDirectory, cleanup: contextlib.ExitStack) -> None:
        self._directory = directory
        self._cleanup = cleanup
        self._is_held = not hosts.is_first()
        path = directory.path
        if storage.exists(path) and (not storage.is_local(path) or os.access(path, os.W_OK)):
            self._acquire()
        self._steps = directory.steps()

    def take(self) -> None:
        if not self._is_held:
            self._acquire()
            if self._directory.steps() != self._steps:
                raise UsageError("Another run wrote to the model directory just now. Run again.")

    def _acquire(self) -> None:
        if not self._is_held:
            self._cleanup.enter_context(exclusive(self._directory.path))
        self._is_held = True


@contextlib.contextmanager
def exclusive(folder: str) -> Iterator[None]:
    path = os.path.join(storage.absolute(folder), LOCK_FILE)
    with contextlib.ExitStack() as stack:
        if not (storage.is_local(folder) and _take_file_lock(path, stack)):
            stack.enter_context(_lease(path))
        yield


def _owner() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _refusal(path: str, owner: str) -> UsageError:
    return UsageError(
        f"Another run ({owner or 'just starting'}) is training in {os.path.dirname(path)}. "
        "Stop it, or use another --model_dir."
    )


def _take_file_lock(path: str, stack: contextlib.ExitStack) -> bool:
    """The system drops this lock with its process. False if the file system has no locks."""
    with storage.writing(os.path.dirname(path)):
        storage.make_folder(os.path.dirname(path))
        Path(path).touch()  # From here on, an error means that there are no locks.
    # filelock's fallback would outlive a killed owner, which a lease does not.
    lock = filelock.FileLock(path, blocking=False, fallback_to_soft=False, preserve_lock_file=True)
    try:
        stack.enter_context(lock)
    except filelock.Timeout:
        raise _refusal(path, Path(path).read_text()[:200]) from None
    except (OSError, NotImplementedError):
        return False
    with contextlib.suppress(OSError):  # Only a courtesy to whoever is refused.
        Path(path).write_text(_owner())
    return True


@contextlib.contextmanager
def _lease(path: str) -> Iterator[None]:
    """A file that its owner keeps rewriting. No clocks are compared, since hosts' may differ."""

    def read() -> bytes:
        return storage.read_bytes(path) if storage.is_file(path) else b""

    def beat() -> None:
        storage.write(path, json.dumps([_owner(), uuid.uuid4().hex]))

    if seen := read():
        console.say(f"Checking whether the last run in {os.path.dirname(path)} is still alive...")
        for _ in range(10 * _MISSED_BEATS):
            time.sleep(BEAT_SECONDS / 10)
            if (now := read()) and now != seen:
                raise _refusal(path, json.loads(now)[0])
    beat()
    released = threading.Event()

    def keep_beating() -> None:
        while not released.wait(BEAT_SECONDS):
            with contextlib.suppress(MeshrunError):  # The next save will say what is wrong.
                beat()

    thread = threading.Thread(target=keep_beating, name="meshrun-lock", daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        with contextlib.suppress(MeshrunError), storage.writing(path):
            storage.remove(path)
