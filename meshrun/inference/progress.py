"""Shows how far long work is: as a bar on a terminal, and as ordinary lines anywhere else."""

import time
from typing import Self

from tqdm import tqdm

from meshrun.cluster import hosts
from meshrun.io import console

QUIET_SECONDS, _LINE_SECONDS = 5, 30  # Short work shows nothing.


class Progress:
    def __init__(self, noun: str, total: int | None = None, is_shown: bool = True) -> None:
        self._noun, self._total = noun, total
        self._is_shown = is_shown and hosts.is_first()
        self._bar: tqdm | None = None
        self._done = self._at_start = 0
        self._start = self._due = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def add(self, count: int = 1) -> None:
        now = time.monotonic()
        if not self._done:  # The clock starts here, so that compiling does not count.
            self._start, self._due, self._at_start = now, now + QUIET_SECONDS, count
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif self._is_shown and self._start < now >= self._due and self._done != self._total:
            self._show(now)

    def _show(self, now: float) -> None:
        if console.stream().isatty():
            unit, file = f" {self._noun}s", console.stream()
            self._bar = tqdm(total=self._total, initial=self._done, unit=unit, file=file)
            return
        self._due, rate = now + _LINE_SECONDS, (self._done - self._at_start) / (now - self._start)
        of_all = f" of {self._total:,}" if self._total else ""
        console.status(f"{self._done:,}{of_all} {self._noun}s, {rate:.3g} a second")
