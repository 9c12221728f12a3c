"""The training loop: step, log, save."""

import collections
import contextlib
import dataclasses
import math
import time
from collections.abc import Generator, Iterator

import jax
import numpy as np

from meshrun import hosts
from meshrun.checkpoints.saver import Saver, diverged
from meshrun.data.batches import Batch, prefetched
from meshrun.errors import StoppedError
from meshrun.modes import interrupts, proof
from meshrun.modes.preflight import Preflight
from meshrun.program.device_mesh import to_host
from meshrun.program.graph import Tensors
from meshrun.program.train_step import TrainStep
from meshrun.reports.metrics import MetricsFile
from meshrun.reports.progress import Progress
from meshrun.reports.watchdog import Watchdog

_ENOUGH_AHEAD = 4  # To keep devices busy. More would delay the save after a SIGTERM.


@dataclasses.dataclass
class _Sent:
    """A step that the devices may still be working on."""

    number: int
    metrics: Tensors
    batch: Batch
    input_seconds: float


class TrainLoop:
    def __init__(self, run: Preflight, step: TrainStep, watchdog: Watchdog) -> None:
        session, self._last = run.job.session, run.setup.last_step
        self._run, self._step, self._waiting_for = run, step, watchdog.waiting_for
        self._options, self._directory = session.options, session.model_directory
        self._save_every = session.config.count("run.save_checkpoints_steps", 5000)
        self._saver = Saver(
            self._directory, session.config.count("run.keep_checkpoint_max", None, least=0)
        )
        self._steps_ahead = _steps_ahead(run)
        self._sent: collections.deque[_Sent] = collections.deque()
        self._metrics = MetricsFile(self._directory.path, run.start)
        self._progress = Progress(run.start, self._last)
        self._state: Tensors = {}

    def run(self, state: Tensors, data: Iterator[Batch]) -> None:
        """Takes over `state`, whose memory the first step reuses."""
        self._state = state
        with (
            contextlib.closing(self._placed(data)) as batches,
            contextlib.closing(self._saver),
            contextlib.closing(self._progress),
            interrupts.deferred() as stop_signal,
        ):
            for number in range(self._run.start + 1, self._last + 1):
                batch = self._send(number, batches)
                stop = stop_signal(number)
                is_due = (number - self._run.setup.first_step) % self._save_every == 0
                must_save = bool(stop) or is_due or number == self._last
                # Every step up to a checkpoint is seen to be finite before it is written.
                self._collect(leave=0 if must_save else self._steps_ahead)
                self._saver.check()
                if must_save:
                    self._save(number, batch, wait=bool(stop) or number == self._last)
                if stop and number < self._last:
                    raise StoppedError(stop, number)

    def _placed(self, data: Iterator[Batch]) -> Generator[tuple[Batch, Tensors], None, None]:
        """Batches that are on the devices before their step is."""
        if hosts.share().count == 1:
            yield from prefetched((batch, self._step.put_batch(batch.features)) for batch in data)
            return
        # Placing may talk to other hosts, and only the main thread keeps such talk in order.
        with contextlib.closing(prefetched(data)) as ready:
            yield from ((batch, self._step.put_batch(batch.features)) for batch in ready)

    def _send(self, number: int, batches: Iterator[tuple[Batch, Tensors]]) -> Batch:
        began = time.perf_counter()
        with self._waiting_for("input"):
            batch, features = next(batches)
        waited = time.perf_counter() - began

        def work() -> tuple[Tensors, Tensors]:
            return self._step(self._state, features, number - 1, self._options.seed)

        def weights(result: tuple[Tensors, Tensors]) -> Tensors:
            return {name: result[0][name] for name in self._step.weights}

        with self._waiting_for("device"):
            if number == self._run.start + 1:
                result, _ = proof.prove(self._run.job, self._step.plan, self._step, work, weights)
            else:
                result = work()
        self._state, metrics = result
        self._sent.append(_Sent(number, metrics, batch, waited))
        return batch

    def _collect(self, leave: int) -> None:
        """Logs the steps that have finished. Waits only while more than `leave` are out."""
        while self._sent and (len(self._sent) > leave or self._sent[0].metrics["loss"].is_ready()):
            sent = self._sent.popleft()
            with self._waiting_for("device"):
                values = {
                    name: float(value) for name, value in jax.device_get(sent.metrics).items()
                }
            for name, value in values.items():
                if not math.isfinite(value):
                    raise diverged(f"the {name.replace('_', ' ')}", sent.number)
            if sent.number % self._options.log_every == 0 or sent.number in (
                self._run.start + 1,
                self._last,
            ):
                self._metrics.append(
                    {
                        "step": sent.number,
                        **values,
                        "tokens": sent.batch.tokens,
                        "input_wait_seconds": sent.input_seconds,
                        "time": time.time(),
                    }
                )
            self._progress.update(sent.number, values["loss"])

    def _save(self, number: int, batch: Batch, wait: bool) -> None:
        with self._waiting_for("save"):
            self._saver.finish()  # So that the host holds one copy of the model at most.
            arrays = {}
            for name, variable in self._step.variables.items():
                whole = to_host(self._state[name])
                if hosts.is_first():  # A copy, since the next step overwrites the state.
                    arrays[name] = np.array(whole, jax.numpy.dtype(variable.stored_dtype))
            record = self._run.checkpoint_record() | {"data": hosts.gather(batch.position)}
            if hosts.is_first():
                damaged = self._run.resumed.damaged if self._run.resumed else frozenset()
                self._saver.start(number, arrays, record, spare=damaged)
            if wait:
                self._saver.finish()
                hosts.gather(None)  # No host leaves before the checkpoint is whole.


def _steps_ahead(run: Preflight) -> int:
    """How many steps the host may send before it waits for a result."""
    session, name = run.job.session, "run.iterations_per_loop"
    bound = session.config.count(name, _ENOUGH_AHEAD)
    if run.job.target.platform == "cpu" and run.setup.plan.mesh.size > 1:
        return 1  # Split CPU devices share threads, and queued steps can starve a collective.
    if not session.bindings.origin(name).is_inherited:
        return int(bound)
    return 1 if run.job.target.platform == "cpu" else _ENOUGH_AHEAD
