"""One owner for a folder that has no file locks, such as a bucket's.

Each owner has a numbered file in .leases, and the highest number owns the folder. Only one run can
create a number, and an owner only ever rewrites its own file, so it cannot undo a takeover. No
clocks are compared, since hosts' may differ.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

from meshrun.errors import MeshrunError, UsageError
from meshrun.io import console, storage

FOLDER = ".leases"
BEAT_SECONDS = 10.0
_MISSED_BEATS = 3
_RELEASED = b"released"


class TakenOverError(MeshrunError):
    @classmethod
    def by(cls, folder: str, owner: str) -> "TakenOverError":
        return cls(
            f"Another run ({owner or 'just starting'}) has taken over {folder}, so this one "
            "stops without saving. Let that one go on."
        )


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def refusal(folder: str, owner: str) -> UsageError:
    return UsageError(
        f"Another run ({owner or 'just starting'}) is training in {folder}. "
        "Stop it, or use another --model_dir."
    )


class Lease:
    def __init__(self, folder: str) -> None:
        """Takes the folder. Waits if its last owner has died, and raises if that one is alive."""
        self._folder = folder
        self._token = uuid.uuid4().hex
        self._loss: TakenOverError | None = None
        newest = self._newest()
        if newest[0] and newest[1] != _RELEASED:
            self._wait_for_silence(newest)
        self._number = newest[0] + 1
        if not storage.create(self._path(self._number), self._content()) or not self._is_newest():
            raise refusal(folder, _owner_in(self._newest()[1]))
        with storage.writing(folder):
            for number in self._numbers():
                if number < self._number:
                    storage.remove(self._path(number))

    def check(self, refresh: bool) -> None:
        if refresh and not self._loss and not self._is_newest():
            self._loss = TakenOverError.by(self._folder, _owner_in(self._newest()[1]))
        if self._loss:
            raise self._loss

    def renew(self) -> None:
        self.check(True)
        storage.write(self._path(self._number), self._content())

    def release(self) -> None:
        """Marks the lease as released. Its file stays, so that no number is used twice."""
        self.check(True)
        storage.write(self._path(self._number), _RELEASED)

    def _wait_for_silence(self, seen: tuple[int, bytes]) -> None:
        console.say(f"Checking whether the last run in {self._folder} is still alive...")
        for _ in range(5 * _MISSED_BEATS):
            time.sleep(BEAT_SECONDS / 5)
            number, content = self._newest()
            if (number, content) == (seen[0], _RELEASED):
                return
            if (number, content) != seen:
                raise refusal(self._folder, _owner_in(content))

    def _is_newest(self) -> bool:
        """Whether this run is the owner. The token decides if a server let two create a file."""
        number, content = self._newest()
        return number == self._number and self._token.encode() in content

    def _newest(self) -> tuple[int, bytes]:
        number = max(self._numbers(), default=0)
        with contextlib.suppress(storage.MissingFileError):  # A takeover may just have removed it.
            return number, storage.read_bytes(self._path(number)) if number else b""
        return number, b""

    def _numbers(self) -> list[int]:
        names = storage.names_starting(os.path.join(self._folder, FOLDER), "")
        return [int(name) for name in names if name.isdecimal()]

    def _path(self, number: int) -> str:
        return os.path.join(self._folder, FOLDER, str(number))

    def _content(self) -> bytes:
        """Returns the file's content, which changes at each heartbeat."""
        return json.dumps([this_process(), self._token, uuid.uuid4().hex]).encode()


def _owner_in(content: bytes) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return str(json.loads(content)[0])
    return "which has ended" if content == _RELEASED else ""


@contextlib.contextmanager
def held(folder: str) -> Iterator[Lease]:
    lease = Lease(folder)
    released = threading.Event()

    def keep_beating() -> None:
        while not released.wait(BEAT_SECONDS):
            with contextlib.suppress(MeshrunError):  # The next step or save will say what is wrong.
                lease.renew()

    thread = threading.Thread(target=keep_beating, name="meshrun-lease", daemon=True)
    thread.start()
    try:
        yield lease
    finally:
        released.set()
        thread.join()
        with contextlib.suppress(MeshrunError):
            lease.release()
