"""Placement and metrics from TensorFlow sessions."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from meshrun.compat import tf1
from meshrun.telemetry.metrics import MetricsFile
from meshrun.telemetry.progress import Progress


class TraceHook(tf1.train.SessionRunHook):
    """Hands the step statistics of the first run, and each node's op, to `judge`."""

    def __init__(self, judge: Callable[[Sequence[Any], dict[str, str]], None]) -> None:
        self._judge, self._is_done = judge, False

    def before_run(self, run_context: Any) -> Any:
        options = tf1.RunOptions(trace_level=tf1.RunOptions.SOFTWARE_TRACE)
        return None if self._is_done else tf1.train.SessionRunArgs([], options=options)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if not self._is_done:
            self._is_done = True
            ops = {op.name: op.type for op in run_context.session.graph.get_operations()}
            self._judge(run_values.run_metadata.step_stats.dev_stats, ops)


class MetricsHook(tf1.train.SessionRunHook):
    def __init__(self, model_dir: str, start: int, last: int, log_every: int, stride: int) -> None:
        """`stride` is the steps in one session run: `iterations_per_loop` on a TPU, else 1."""
        self._file, self._progress = MetricsFile(model_dir, start), Progress(start, last)
        self._step, self._ends, self._log_every, self._stride = (
            start,
            (start + 1, last),
            log_every,
            stride,
        )

    def before_run(self, run_context: Any) -> Any:
        return tf1.train.SessionRunArgs(run_context.session.graph.get_collection("losses")[-1])

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._step, loss = min(self._step + self._stride, self._ends[1]), float(run_values.results)
        if self._step % self._log_every < self._stride or self._step in self._ends:
            self._file.append({"step": self._step, "loss": loss, "time": time.time()})
        self._progress.update(self._step, loss)

    def end(self, session: Any) -> None:
        self._progress.close()
