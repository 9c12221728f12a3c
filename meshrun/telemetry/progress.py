"""A progress bar on a terminal, and ordinary log lines anywhere else."""

import math
import time

from tqdm import tqdm

from meshrun.cluster import hosts
from meshrun.io import console

_LINE_SECONDS = 30
_LINES_PER_RUN, _SHORT_RUN = 4, 10  # A short run shows every step.


class Progress:
    def __init__(self, first_step: int, last_step: int, measure: str = "loss") -> None:
        self._measure = measure
        self._first, self._last = first_step, last_step
        self._bar: tqdm | None = None
        self._start = self._said = 0.0

    def update(self, step: int, loss: float) -> None:
        now, done = time.monotonic(), step - self._first
        if done == 1:  # The clock starts here, so that compiling is not taken for training.
            self._start = now
            if console.stream().isatty() and hosts.is_first():
                self._bar = tqdm(total=self._last, initial=step, unit="step", file=console.stream())
        if self._bar is not None:
            self._bar.set_postfix_str(f"{self._measure} {loss:.4g}", refresh=False)
            self._bar.update(step - self._bar.n)
            return
        steps = self._last - self._first
        stride = 1 if steps <= _SHORT_RUN else math.ceil(steps / _LINES_PER_RUN)
        is_scheduled = done == 1 or done % stride == 0 or step == self._last
        if is_scheduled or now - self._said > _LINE_SECONDS:
            self._said = now
            line = f"step {step}/{self._last}  {self._measure} {loss:.4g}"
            if done > 1:
                pace = (now - self._start) / (done - 1)
                left = tqdm.format_interval(pace * (self._last - step))
                line += f"  {pace:.3g} s/step  {left} left"
            console.status(line)

    def pause(self, seconds: float) -> None:
        """Leaves time that went to something else out of the pace."""
        self._start += seconds

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
