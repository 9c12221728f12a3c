"""--save_every_minutes: says when the last save is too long ago, on all hosts at the same step."""

import time
from collections.abc import Callable

from meshrun.cluster import hosts

_LOOKS_IN_A_PERIOD = 20


class SaveClock:
    def __init__(self, minutes: float, first_step: int) -> None:
        self._period = 60 * minutes
        self._saved_at = self._looked_at = time.monotonic()
        self._looked_at_step = first_step
        self._next_look = first_step + 1

    def restart(self) -> None:
        self._saved_at = time.monotonic()

    def is_due(self, step: int, wait_for_devices: Callable[[], None]) -> bool:
        """Hosts' clocks differ, so the first decides. It is asked rarely, since asking waits."""
        if not self._period:
            return False
        if hosts.share().count == 1:
            return time.monotonic() - self._saved_at >= self._period
        if step < self._next_look:
            return False
        wait_for_devices()
        now, steps = time.monotonic(), step - self._looked_at_step
        rate = steps / max(now - self._looked_at, 1e-9)
        gap = max(1, min(2 * steps, int(rate * self._period / _LOOKS_IN_A_PERIOD)))
        is_due, gap = hosts.from_first((now - self._saved_at >= self._period, gap))
        self._looked_at, self._looked_at_step, self._next_look = now, step, step + gap
        return is_due
