"""The training loop: step, log, save, validate."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import jax

from meshrun.checkpoints import adapters
from meshrun.checkpoints.directory import ONLY_AS_BEST, ONLY_AS_NEWEST
from meshrun.checkpoints.lease import TakenOverError
from meshrun.checkpoints.saver import DivergedError, Saver, diverged_error
from meshrun.cluster import hosts
from meshrun.data.batches.source import Batch, prefetch
from meshrun.errors import MeshrunError, OwnCodeError, StoppedError, summarize
from meshrun.io import console
from meshrun.runtime.xla.placed_job import PlacedJob
from meshrun.runtime.xla.programs import Tensors, TrainStep
from meshrun.telemetry.events import Event
from meshrun.telemetry.placement import proof
from meshrun.telemetry.watchdog import Watchdog
from meshrun.training import interrupts
from meshrun.training.monitor import Listener, Monitor
from meshrun.training.own_code import Callbacks
from meshrun.training.profiling import Profiler
from meshrun.training.resume import spared_steps
from meshrun.training.save_clock import SaveClock
from meshrun.training.train_run import TrainRun
from meshrun.training.validation import Validation

_ENOUGH_AHEAD = 4  # To keep devices busy. More would delay the save after a SIGTERM.


class _Sent(NamedTuple):
    """A step that the devices may still be working on."""

    number: int
    metrics: Tensors
    batch: Batch
    input_seconds: float


class TrainLoop:
    def __init__(
        self,
        run: TrainRun,
        placed: PlacedJob,
        step: TrainStep,
        watchdog: Watchdog,
        validation: Validation | None,
        profiled: range,
        track: Listener,
    ) -> None:
        self._run = run
        self._placed_job = placed
        self._step = step
        self._waiting_for = watchdog.waiting_for
        self._validation = validation
        self._profiled = profiled
        self._training = run.training
        self._last = run.training.last_step
        run.lock.check()  # The monitor is about to rewrite the metrics.
        keep = run.training.keep_checkpoints
        self._saver = Saver(
            run.directory, run.saved_variables, keep, run.uses_orbax, run.lock.check
        )
        self._steps_ahead = _steps_ahead(run)
        self._sent: collections.deque[_Sent] = collections.deque()
        self._callbacks = Callbacks(run.own_code.callbacks)
        self._monitor = Monitor(run, step, watchdog, [track, self._callbacks.note])
        self._profiler = Profiler(run.directory.path, step)
        self._state: Tensors = {}
        self._position: dict[str, Any] = {}
        self._state_step = self._saved_step = run.start
        self._has_validated = False
        self._best_step = run.directory.best_step()

    def train(self, state: Tensors, data: Iterator[Batch], program_bytes: int) -> int:
        """Trains, and returns the last step. The first step reuses the memory of `state`."""
        self._state = state
        self._monitor.start(program_bytes)
        self._clock = SaveClock(self._run.job.settings.run.save_every_minutes, self._run.start)
        with (
            contextlib.closing(self._device_batches(data)) as batches,
            self._closing_files(),
            contextlib.closing(self._saver),
            interrupts.defer_signals() as stop_signal,
            self._saving_on_failure(),
        ):
            number = self._run.start
            # A signal saves without validating, so the last launch may have left one undone.
            while not (self._validate(number) | self._call_back(number)) and number < self._last:
                number += 1
                if self._profiled and number == self._profiled[0]:
                    self._profile(self._profiler.start)
                self._send(number, batches)
                stop = stop_signal(number)
                is_due = (number - self._training.first_step) % self._training.save_every == 0
                must_save = bool(stop) or is_due or number == self._last
                self._collect(leave=self._steps_ahead)
                self._saver.check()
                self._run.lock.check(refresh=False)
                if must_save:
                    self._save(number)
                elif self._clock.is_due(number, lambda: self._collect(leave=0)):
                    self._save(number, ONLY_AS_NEWEST)
                if stop and number < self._last:
                    self._finish_saving()
                    self._callbacks.deliver()
                    raise StoppedError(stop, number)
                if self._profiled and number == self._profiled[-1]:
                    self._profile(lambda: self._profiler.finish(self._profiled))
            self._finish_saving()
        self._monitor.finish(number)
        return number

    def close(self) -> None:
        self._profiler.close()
        self._monitor.close()

    @contextlib.contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Saves after an error, unless it is one of several hosts': saving needs them all."""
        try:
            yield
        except (StoppedError, DivergedError, TakenOverError):
            raise
        except Exception as error:
            if hosts.share().count == 1 or isinstance(error, OwnCodeError):
                self._save_last_good_step()
            raise

    def _save_last_good_step(self) -> None:
        with contextlib.suppress(MeshrunError):  # A save under way may fail where this one works.
            self._saver.finish()
        step = self._state_step
        if step in (self._run.start, self._saver.whole_step):
            return
        try:
            self._save(step, None if step == self._last else ONLY_AS_NEWEST)
            self._saver.finish()
        except Exception as error:  # A step that fails takes the state with it.
            if self._saver.whole_step != step:
                console.notice(f"Step {step:,} could not be saved: {summarize(error)[:200]}")
                return
        console.say(f"Saved step {step:,} before stopping.")

    @contextlib.contextmanager
    def _closing_files(self) -> Iterator[None]:
        """Closes the logs on leaving, without hiding the error that ended the run."""
        try:
            yield
        except Exception:
            with contextlib.suppress(MeshrunError):
                self._close_files()
            raise
        self._close_files()

    def _close_files(self) -> None:
        self._run.lock.check()
        self._monitor.close_files()

    def _device_batches(
        self, data: Iterator[Batch]
    ) -> Generator[tuple[Batch, Tensors], None, None]:
        """Yields each batch with its features, which are sent to the devices ahead of time."""
        if hosts.share().count == 1:
            yield from prefetch((batch, self._step.put_batch(batch.features)) for batch in data)
            return
        # Placing may talk to other hosts, and only the main thread keeps such talk in order.
        with contextlib.closing(prefetch(data)) as ready:
            yield from ((batch, self._step.put_batch(batch.features)) for batch in ready)

    def _send(self, number: int, batches: Iterator[tuple[Batch, Tensors]]) -> None:
        began = time.perf_counter()
        with self._waiting_for("input"):
            batch, features = next(batches)
        waited = time.perf_counter() - began

        def work() -> tuple[Tensors, Tensors]:
            return self._step(self._state, features, number - 1, self._run.job.settings.run.seed)

        def weights(result: tuple[Tensors, Tensors]) -> Tensors:
            return {name: result[0][name] for name in self._training.weight_names}

        with self._waiting_for("device"):
            if number == self._run.start + 1:
                result, report = proof.prove(self._placed_job, self._step, work, weights)
                self._monitor.record_placement(report)
            else:
                result = work()
        self._state, self._position, self._state_step = result[0], batch.position, number
        self._sent.append(_Sent(number, result[1], batch, waited))
        if number == self._run.start + 1:  # It has finished, and its time must stand alone.
            self._collect(leave=0)

    def _collect(self, leave: int) -> None:
        """Logs the steps that have finished. Waits only while more than `leave` are running."""
        while self._sent and (len(self._sent) > leave or self._sent[0].metrics["loss"].is_ready()):
            sent = self._sent.popleft()
            with self._waiting_for("device"):
                values = {name: float(x) for name, x in jax.device_get(sent.metrics).items()}
            for name, value in values.items():
                if not math.isfinite(value):
                    raise diverged_error(f"the {name.replace('_', ' ')}", sent.number)
            self._monitor.log_step(sent.number, values, sent.batch, sent.input_seconds)

    def _profile(self, switch: Callable[[], None]) -> None:
        self._collect(leave=0)
        with self._waiting_for("profile"):
            switch()

    def _validate(self, number: int) -> bool:
        """Validates if that is due. Returns whether the run is to stop early."""
        validation = self._validation
        if not (validation and validation.is_due(number)):
            return False
        self._collect(leave=0)
        is_first, self._has_validated = not self._has_validated, True
        if is_first and hosts.share().count > 1 and self._saved_step != number:
            # Several hosts cannot save after a failure, and the first validation is the likeliest.
            self._save(number, ONLY_AS_NEWEST)
            self._finish_saving()
        with self._waiting_for("validation"):
            record = validation.measure(number, self._inference_weights())
        # Before its checkpoint, so that a kill cannot leave a best one that nothing names.
        self._monitor.log_validation(record)
        stops = bool(validation.reason_to_stop) and number < self._last
        if record["kept"]:
            self._best_step = number
        if (record["kept"] or stops) and self._saved_step != number:
            self._save(number, None if stops else ONLY_AS_BEST)
        elif record["kept"] and hosts.is_first():
            with self._waiting_for("save"):
                self._monitor.upload()
                self._saver.prune(number, spared_steps(self._run.resumed, self._best_step))
        if stops:
            self._finish_saving()
            self._run.directory.end_run_at(number)
        return stops

    def _call_back(self, number: int) -> bool:
        """Tells the callbacks what has happened. Returns whether one has stopped the run."""
        if not self._callbacks:
            return False
        if self._monitor.logs(number):  # So that a stop is at the step that the callback saw.
            self._collect(leave=0)
        with self._waiting_for("callback"):
            self._callbacks.deliver()
        if self._callbacks.has_stopped and self._saved_step != number:
            self._save(number)
            self._callbacks.deliver()
        return self._callbacks.has_stopped

    def _inference_weights(self) -> Tensors:
        settings = self._run.job.settings
        if settings.run.lora_rank:
            new_ids = self._run.job.model.new_token_ids
            return adapters.merged_on_devices(self._state, settings.run.lora_scale, new_ids)
        return self._state

    def _save(self, number: int, only_as: str | None = None) -> None:
        """Starts a save. `only_as` marks a checkpoint off the schedule, which is temporary."""
        self._collect(leave=0)  # Every step up to a checkpoint is first seen to be finite.
        with self._waiting_for("save"):
            record = self._run.checkpoint_record | {"data": hosts.gather(self._position)}
            if only_as:
                record[only_as] = True
            self._run.lock.check()
            self._monitor.upload()
            spared = spared_steps(self._run.resumed, self._best_step)
            self._saver.start(number, self._state, record, spared, number == self._last)
        self._saved_step = number
        self._clock.restart()
        if self._callbacks:  # They may open the checkpoint.
            self._finish_saving()
            self._callbacks.note(
                Event("save", number, checkpoint=self._run.directory.prefix(number))
            )

    def _finish_saving(self) -> None:
        with self._waiting_for("save"):
            self._saver.finish()
            hosts.gather(None)  # No host leaves before the checkpoint is whole.


def _steps_ahead(run: TrainRun) -> int:
    """Returns how many steps the host may send before it waits for a result."""
    is_cpu = run.job.target.platform == "cpu"
    if is_cpu and run.job.plan.mesh.size > 1:
        return 1  # Split CPU devices share threads, and queued steps can starve a collective.
    return run.training.steps_ahead or (1 if is_cpu else _ENOUGH_AHEAD)
