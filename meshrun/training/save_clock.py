"""--save_every_minutes: says when the last save is too long ago, on all hosts at the same step."""

import time
from collections.abc import Callable

from meshrun.cluster import hosts

_CHECKS_IN_A_PERIOD = 20


class SaveClock:
    def __init__(self, minutes: float, first_step: int) -> None:
        self._period = 60 * minutes
        self._saved_at = self._checked_at = time.monotonic()
        self._checked_at_step = first_step
        self._next_check = first_step + 1

    def restart(self) -> None:
        self._saved_at = time.monotonic()

    def is_due(self, step: int, wait_for_devices: Callable[[], None]) -> bool:
        """Returns whether to save. The first host decides, and is asked rarely, as that blocks."""
        if not self._period:
            return False
        if hosts.share().count == 1:
            return time.monotonic() - self._saved_at >= self._period
        if step < self._next_check:
            return False
        wait_for_devices()
        now, steps = time.monotonic(), step - self._checked_at_step
        rate = steps / max(now - self._checked_at, 1e-9)
        gap = max(1, min(2 * steps, int(rate * self._period / _CHECKS_IN_A_PERIOD)))
        is_due, gap = hosts.from_first((now - self._saved_at >= self._period, gap))
        self._checked_at, self._checked_at_step, self._next_check = now, step, step + gap
        return is_due
