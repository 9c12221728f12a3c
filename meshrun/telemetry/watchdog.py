"""Tracks what a run is waiting for: warns when it stalls, and adds up each stage's time."""

import collections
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
    "validation": "A lower --eval_examples makes it shorter.",
    "profile": "Fewer --profile_steps make a smaller trace.",
    "callback": "Training waits for each of your callbacks to return.",
}


class Watchdog:
    def __init__(self, seconds: float, began: float) -> None:
        # `began` is the `time.perf_counter` of the launch.
        self._seconds = seconds
        self._wait: tuple[str, float] | None = None
        self._spent: dict[str, float] = collections.defaultdict(float)
        self._counted_to = began
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="meshrun-watchdog", daemon=True).start()

    @property
    def stage(self) -> str:
        wait = self._wait
        return wait[0] if wait else ""

    @contextlib.contextmanager
    def waiting_for(self, stage: str) -> Iterator[None]:
        self._count()
        outer, self._wait = self._wait, (stage, time.monotonic())
        try:
            yield
        finally:
            self._count()
            self._wait = outer and (outer[0], time.monotonic())

    def lap(self) -> dict[str, float]:
        """Returns each stage's seconds since the last lap. Time in no stage has an empty name."""
        self._count()
        spent, self._spent = self._spent, collections.defaultdict(float)
        return dict(spent)

    def close(self) -> None:
        self._closed.set()

    def _count(self) -> None:
        now = time.perf_counter()
        self._spent[self.stage] += now - self._counted_to
        self._counted_to = now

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
