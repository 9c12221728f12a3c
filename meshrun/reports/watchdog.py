"""Says what a stalled run is waiting for."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_HINTS = {
    "input": "Check the data's files, its filters and its network.",
    "compile": "Large models take minutes; the result is cached.",
    "device": "The step may be that slow, or a device or another host may be stuck.",
    "save": "Check the disk or the bucket.",
}


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._wait: tuple[str, float] | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="meshrun-watchdog", daemon=True).start()

    @contextlib.contextmanager
    def waiting_for(self, stage: str) -> Iterator[None]:
        outer, self._wait = self._wait, (stage, time.monotonic())
        try:
            yield
        finally:
            self._wait = outer and (outer[0], time.monotonic())

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        watched, due = None, 0.0
        while not self._closed.wait(min(1.0, self._seconds / 4)):
            if (wait := self._wait) is None:
                continue
            if wait != watched:
                watched, due = wait, self._seconds
            stage, waited = wait[0], time.monotonic() - wait[1]
            if waited >= due:  # On every host, since any one may be the cause.
                due = 2 * waited
                message = f"warning: waiting {waited:.0f} s so far for: {stage}. {_HINTS[stage]}"
                print(message, file=sys.stderr, flush=True)
