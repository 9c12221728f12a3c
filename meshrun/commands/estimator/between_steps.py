"""Saving and validating between Estimator's steps, by the default engine's rules."""

import collections
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from meshrun.checkpoints.directory import ONLY_AS_BEST, ONLY_AS_NEWEST
from meshrun.checkpoints.retention import Retention
from meshrun.checkpoints.saver import require_finite
from meshrun.commands.estimator.hooks import Arrays, Read
from meshrun.data.batches import Batch
from meshrun.libraries import compat
from meshrun.telemetry import metrics
from meshrun.training.resume import spared_steps
from meshrun.training.save_clock import SaveClock
from meshrun.training.train_run import TrainRun
from meshrun.training.validation import Validation


class BetweenSteps:
    def __init__(self, run: TrainRun, validation: Validation | None) -> None:
        self._run = run
        self._training = run.training
        self._directory = run.directory
        self._validation = validation
        self._results = metrics.MetricsFile(run.directory.path, run.start, metrics.VALIDATION)
        # Estimator takes this same writer. Left to make it, it would write the whole graph to it,
        # which takes longer than building the graph.
        with compat.tf1.Graph().as_default():
            self._events = compat.tf1.summary.FileWriterCache.get(run.directory.path)
        self._best_step = run.directory.best_step()
        self._saved_step = run.start
        self._retention = Retention(run.directory, run.training.keep_checkpoints)
        self._clock = SaveClock(run.job.settings.run.save_every_minutes, run.start)
        self.logs = [self._results]  # They are uploaded before each checkpoint.
        self._positions_ahead: collections.deque[dict[str, Any]] = collections.deque()
        self._position: dict[str, Any] | None = None

    def batches(self) -> Iterator[Batch]:
        """Returns the batches, and queues each one's position, since tf.data reads ahead."""

        def note_position(batch: Batch) -> Batch:
            self._positions_ahead.append(batch.position)
            return batch

        return map(note_position, self._run.batches())

    def before_first_step(self) -> bool:
        """Runs any validation that the last launch left undone. Returns whether to stop."""
        start = self._run.start
        # This writes the `checkpoint` file, by which alone Estimator picks what it resumes.
        self._retention.prune(start, spare=frozenset(self._directory.steps()))

        def read() -> Arrays:
            checkpoint = self._directory.checkpoint(start)
            return {name: checkpoint.read(name) for name in self._training.weight_names}

        with compat.eagerly():
            return self._validate(start, read)

    def after_step(self, step: int, read: Read, is_interrupted: bool = False) -> bool:
        """Saves and validates where that is due. Returns whether to stop early."""
        training = self._training
        self._run.lock.check(refresh=False)
        if self._positions_ahead:
            self._position = self._positions_ahead.popleft()
        is_due = (step - training.first_step) % training.save_every == 0
        with compat.eagerly():
            if is_interrupted and step < training.last_step:
                self._save(step, read)  # The next launch validates it, if that is due.
                return True
            if is_due or step == training.last_step:
                self._save(step, read)
            elif self._clock.is_due(step, lambda: None):
                self._save(step, read, ONLY_AS_NEWEST)
            try:
                return self._validate(step, read)
            except Exception:  # A failing metric is no reason to lose the steps before it.
                if self._saved_step != step:
                    self._save(step, read, ONLY_AS_NEWEST)
                raise

    def _validate(self, step: int, read: Read) -> bool:
        validation = self._validation
        if not (validation and validation.is_due(step)):
            return False
        record = validation.measure(step, read())
        # Before its checkpoint, so that a kill cannot leave a best one that nothing names.
        self._results.append({**record, "time": time.time()})
        tags = [{"tag": f"validation/{n}", "simple_value": v} for n, v in record["metrics"].items()]
        self._events.add_summary(compat.tf1.Summary(value=tags), step)
        self._events.flush()
        stops = bool(validation.reason_to_stop) and step < self._training.last_step
        if record["kept"]:
            self._best_step = step
        if (record["kept"] or stops) and self._saved_step != step:
            self._save(step, read, None if stops else ONLY_AS_BEST)
        elif record["kept"]:
            self._results.log.flush()
            self._prune(step)
        if stops:
            self._directory.end_run_at(step)
        return stops

    def _save(self, step: int, read: Read, only_as: str | None = None) -> None:
        arrays = read()
        require_finite({name: np.isfinite(value).all() for name, value in arrays.items()}, step)
        record = dict(self._run.checkpoint_record)
        if self._position:
            record["data"] = [self._position]
        if only_as:
            record[only_as] = True
        self._run.lock.check()
        for file in self.logs:
            file.log.flush()
        self._directory.write_bundle(step, arrays, record, self._run.lock.check)
        self._saved_step = step
        self._clock.restart()
        self._retention.add(step, record, is_bundle=True)
        self._prune(step)

    def _prune(self, newest: int) -> None:
        self._run.lock.check()
        self._retention.prune(newest, spared_steps(self._run.resumed, self._best_step))

    def close(self) -> None:
        self._run.lock.check()
        for file in self.logs:
            file.close()
