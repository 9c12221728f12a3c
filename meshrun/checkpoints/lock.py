"""Keeps a second trainer out of a model directory, and lets a dead one's lock go."""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

from meshrun import console, storage
from meshrun.errors import MeshrunError, UsageError

LOCK_FILE = ".lock"
BEAT_SECONDS = 10.0
_MISSED_BEATS = 3


@contextlib.contextmanager
def exclusive(folder: str) -> Iterator[None]:
    path = os.path.join(folder, LOCK_FILE)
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
    import fcntl

    with storage.writing(os.path.dirname(path)):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        file = stack.enter_context(open(path, "a+"))  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.seek(0)
        raise _refusal(path, file.read(200)) from None
    except OSError:
        return False
    with contextlib.suppress(OSError):  # Only a courtesy to whoever is refused.
        os.ftruncate(file.fileno(), 0)
        os.write(file.fileno(), _owner().encode())
    return True


@contextlib.contextmanager
def _lease(path: str) -> Iterator[None]:
    """A file that its owner keeps rewriting. No clocks are compared, since hosts' may differ."""

    def read() -> bytes:
        return storage.read_bytes(path) if storage.gfile.exists(path) else b""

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
            storage.gfile.remove(path)
