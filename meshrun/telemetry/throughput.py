"""Computes rates of work from the moments at which steps were seen to finish."""

import collections
import dataclasses
import operator

# The host can see several quick steps finish at once, so a rate needs this long to mean much.
_RECENT_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class Tally:
    steps: int = 0
    examples: int = 0
    tokens: int = 0  # Of inputs and targets, without padding.
    seconds: float = 0.0  # Without the pauses.
    input_seconds: float = 0.0
    paused_seconds: float = 0.0  # For validation and saving.

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*map(operator.add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: "Tally") -> "Tally":
        return Tally(*map(operator.sub, vars(self).values(), vars(other).values()))

    @property
    def input_wait_share(self) -> float:
        return min(1.0, self.input_seconds / self.seconds)

    def utilization(self, seconds_at_peak: float) -> float:
        return self.steps * seconds_at_peak / self.seconds


class Throughput:
    def __init__(self, seconds_at_peak: float | None) -> None:
        """Takes a step's time at the devices' peak speed, or None if that speed is unknown."""
        self._seconds_at_peak = seconds_at_peak
        self._first: Tally | None = None
        self._total = Tally()
        self._readings = collections.deque([self._total])

    def add(self, step: Tally) -> None:
        if self._first is None:  # It is traced, and warms the devices up, so it stands alone.
            self._first = step
        else:
            self._total += step

    def read(self) -> dict[str, float]:
        """Returns the rates. Recent ones go back to a reading at least a second old, if any is."""
        assert self._first is not None
        readings, total = self._readings, self._total
        while len(readings) > 1 and total.seconds - readings[1].seconds >= _RECENT_SECONDS:
            readings.popleft()
        recent, overall = (total - readings[0], total) if total.steps else [self._first] * 2
        readings.append(total)
        elapsed = overall.seconds + overall.paused_seconds
        rates = {
            "step_seconds": recent.seconds / recent.steps,
            "examples_per_second": recent.examples / recent.seconds,
            "tokens_per_second": recent.tokens / recent.seconds,
            "examples_per_second_overall": overall.examples / elapsed,
            "tokens_per_second_overall": overall.tokens / elapsed,
            "input_wait_share": recent.input_wait_share,
        }
        if self._seconds_at_peak:
            rates["utilization"] = recent.utilization(self._seconds_at_peak)
        return rates
