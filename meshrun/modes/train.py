"""The training loop."""

import collections
import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator

import jax
import numpy as np

from meshrun import console
from meshrun.checkpoints.bundle import Bundle
from meshrun.checkpoints.restore import Sources
from meshrun.data.batches import Batch, TrainingData, prefetched
from meshrun.data.vocabulary import Vocabularies
from meshrun.modes import run_files, training_data
from meshrun.modes.job import Job
from meshrun.modes.session import Session
from meshrun.modes.train_setup import Resumed, Setup, set_up, variable_sources
from meshrun.modes.vocabulary_choice import choose_vocabularies
from meshrun.program.graph import Tensors
from meshrun.program.train_step import TrainStep
from meshrun.reports.metrics import MetricsFile
from meshrun.reports.progress import Progress


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A run that has passed every check, with nothing compiled or written yet."""

    job: Job
    vocabularies: Vocabularies
    data: TrainingData
    setup: Setup
    step: TrainStep
    sources: Sources
    resumed: Resumed | None

    @property
    def start(self) -> int:
        return self.resumed.step if self.resumed else self.setup.first_step


def prepare(session: Session) -> Prepared:
    session.config.use_options("training")
    directory = session.model_directory
    job = Job(session, "train")
    resumed = None
    if steps := directory.steps():
        resumed = Resumed(
            Bundle(directory.prefix(steps[-1])), steps[-1], directory.record(steps[-1]) or {}
        )
    weights = resumed.checkpoint if resumed else session.initial_weights
    vocabularies = choose_vocabularies(session, training_data.training_task(session), weights)
    data = training_data.open_training_data(session, vocabularies)
    setup = set_up(job, vocabularies, data, resumed)
    step = TrainStep(setup.training, setup.plan, job.device_mesh(setup.plan))
    sources = variable_sources(session, setup, step.variables, step.weights, resumed)
    return Prepared(job, vocabularies, data, setup, step, sources, resumed)


def train(session: Session) -> None:
    run = prepare(session)
    directory, setup, step = session.model_directory, run.setup, run.step
    if run.start >= setup.last_step:
        console.say(f"Nothing to do: {directory.path} has already finished, at step {run.start:,}.")
        return
    run.data.describe()
    run.job.show_plan(setup.plan, _plan_rows(setup, step, run.start, run.resumed))
    run.sources.report(step.variables, step.weights)
    rows = setup.plan.batch_size * (setup.training.ensemble_inputs or 1)
    batches = run.data.batches(rows, run.resumed.record.get("data") if run.resumed else None)
    batches = itertools.chain(list(itertools.islice(batches, 1)), batches)  # Bad data fails now.
    directory.prepare_for_training()
    loop = _Loop(run.job, setup, step, run.start)
    run_files.save_run(session, run.vocabularies, step, run.data.lengths, setup.last_step)
    session.bindings.report_unread()
    console.say("Compiling the training step...")
    step.compiled  # noqa: B018
    values = run.sources.values(step.variables, session.options.seed)
    loop.state = {name: step.mesh.put(value, step.variables[name]) for name, value in values}
    loop.run(batches)
    console.say(f"Finished at step {setup.last_step:,}. The model is in {directory.path}.")


def _plan_rows(
    setup: Setup, step: TrainStep, start: int, resumed: Resumed | None
) -> dict[str, str]:
    plan, training = setup.plan, setup.training
    parameters = sum(variable.size for variable in step.weights.values())
    lengths = ", ".join(f"{name} {length}" for name, length in training.lengths.items())
    microbatches = console.counted(plan.microbatches, "microbatch", "microbatches")
    return {
        "model": f"{training.model.model_type}, {parameters:,} parameters; "
        f"{step.trained_count} of {len(step.weights)} variables are trained",
        "batch": f"{plan.batch_size} sequences ({lengths}) in {microbatches}",
        "steps": f"{start:,} to {setup.last_step:,}{', resuming' if resumed else ''}",
    }


@dataclasses.dataclass
class _Sent:
    """A step that the devices may still be working on."""

    number: int
    metrics: Tensors
    batch: Batch


class _Loop:
    def __init__(self, job: Job, setup: Setup, step: TrainStep, start: int) -> None:
        config = job.session.config
        self._job, self._setup, self._step, self._start = job, setup, step, start
        self._options, self._directory = job.session.options, job.session.model_directory
        self._save_every = config.count("run.save_checkpoints_steps", 5000)
        self._keep = config.count("run.keep_checkpoint_max", None, least=0)
        ahead = config.count("run.iterations_per_loop", 100)
        self._ahead = 1 if job.devices.platform == "cpu" else ahead
        self._sent: collections.deque[_Sent] = collections.deque()
        self._metrics = MetricsFile(self._directory.path, start)
        self._progress = Progress(start, setup.last_step)
        self.state: Tensors = {}

    def run(self, data: Iterator[Batch]) -> None:
        placed = ((batch, self._step.put_batch(batch.features)) for batch in data)
        last = self._setup.last_step
        with contextlib.closing(prefetched(placed)) as batches, contextlib.closing(self._progress):
            for number, (batch, features) in zip(
                range(self._start + 1, last + 1), batches, strict=False
            ):
                self._send(number, batch, features)
                must_save = (
                    number == last or (number - self._setup.first_step) % self._save_every == 0
                )
                self._collect(leave=0 if must_save else self._ahead)
                if must_save:
                    self._save(number, batch)

    def _send(self, number: int, batch: Batch, features: Tensors) -> None:
        def work() -> tuple[Tensors, Tensors]:
            return self._step(self.state, features, number - 1, self._options.seed)

        def weights(result: tuple[Tensors, Tensors]) -> Tensors:
            return {name: result[0][name] for name in self._step.weights}

        if number == self._start + 1:
            (self.state, metrics), _ = self._job.prove(self._setup.plan, self._step, work, weights)
        else:
            self.state, metrics = work()
        self._sent.append(_Sent(number, metrics, batch))

    def _collect(self, leave: int) -> None:
        """Logs the steps that have finished. Waits only while more than `leave` are out."""
        while self._sent and (len(self._sent) > leave or self._sent[0].metrics["loss"].is_ready()):
            sent = self._sent.popleft()
            values = {name: float(value) for name, value in jax.device_get(sent.metrics).items()}
            ends = (self._start + 1, self._setup.last_step)
            if sent.number % self._options.log_every == 0 or sent.number in ends:
                self._metrics.append({"step": sent.number, **values, "time": time.time()})
            self._progress.update(sent.number, values["loss"])

    def _save(self, number: int, batch: Batch) -> None:
        arrays = {
            name: np.asarray(value).astype(jax.numpy.dtype(self._step.variables[name].stored_dtype))
            for name, value in self.state.items()
        }
        record = {
            "first_step": self._setup.first_step,
            "last_step": self._setup.last_step,
            "batch": self._job.session.config.batch_size,
            "batch_size": self._setup.plan.batch_size,
            "data": batch.position,
        }
        self._directory.save(number, arrays, record)
        self._directory.prune(self._keep, number)
