"""Session hooks that read placement, metrics and the variables' values out of Estimator."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from meshrun.checkpoints import STEP
from meshrun.checkpoints.saver import diverged_error
from meshrun.libraries.compat import tf1
from meshrun.telemetry.metrics import MetricsFile
from meshrun.telemetry.progress import Progress
from meshrun.training import interrupts

Arrays = dict[str, np.ndarray]
Read = Callable[[], Arrays]  # Reads the variables' values.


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
        self.progress = Progress(start, last, "padded loss")  # Its graph counts no tokens.
        self.file = MetricsFile(model_dir, start)
        self.step = start
        self._ends = (start + 1, last)
        self._log_every = log_every
        self._stride = stride

    def before_run(self, run_context: Any) -> Any:
        return tf1.train.SessionRunArgs(run_context.session.graph.get_collection("losses")[-1])

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.step, loss = min(self.step + self._stride, self._ends[1]), float(run_values.results)
        if not math.isfinite(loss):  # Estimator's own check comes after the step is saved.
            raise diverged_error("the loss", self.step)
        if self.step % self._log_every < self._stride or self.step in self._ends:
            self.file.append({"step": self.step, "loss": loss, "time": time.time()})
        self.progress.update(self.step, loss)

    def end(self, session: Any) -> None:
        self.progress.close()


class SignalHook(tf1.train.SessionRunHook):
    """Ends Estimator's loop after the step during which a signal came.

    It listens from the session's start until `scope` closes. Earlier there is nothing to save, so
    a signal need not wait for the graph to be built.
    """

    def __init__(self, scope: contextlib.ExitStack) -> None:
        self.received: int | None = None
        self._scope = scope
        self._stop_signal: Callable[[int], int | None] | None = None

    def after_create_session(self, session: Any, coord: Any) -> None:
        if not self._stop_signal:  # Estimator makes a new session when it loses a TPU's worker.
            self._stop_signal = self._scope.enter_context(interrupts.defer_signals())

    def after_run(self, run_context: Any, run_values: Any) -> None:
        assert self._stop_signal is not None
        self.received = self._stop_signal(0)  # Only several hosts need the step, to agree on one.
        if self.received:
            run_context.request_stop()


class StateHook(tf1.train.SessionRunHook):
    """Calls `after_step` with each step and a way to read the variables. True stops the run."""

    def __init__(
        self, start: int, after_step: Callable[[int, Read], bool], progress: Progress
    ) -> None:
        self.step = start
        self.has_stopped = False
        self._progress = progress
        self.listeners: list[Any] = []  # Mesh-TF's, once it has built the graph.
        self._after_step = after_step

    def begin(self) -> None:
        self._variables = {v.op.name: v for v in tf1.global_variables() if v.op.name != STEP}

    def after_run(self, run_context: Any, run_values: Any) -> None:
        @functools.cache
        def read() -> Arrays:
            for listener in self.listeners:
                listener.before_save(run_context.session, self.step)
            return dict(run_context.session.run(self._variables))

        self.step += 1
        began = time.monotonic()
        self.has_stopped = self._after_step(self.step, read)
        self._progress.pause(time.monotonic() - began)
        if self.has_stopped:
            run_context.request_stop()
