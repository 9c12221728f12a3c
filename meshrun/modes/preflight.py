"""Everything that a training run checks and settles before it compiles or writes anything."""

import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from meshrun import console, hosts, storage
from meshrun.checkpoints import lock
from meshrun.checkpoints.bundle import STEP
from meshrun.checkpoints.restore import Sources
from meshrun.config import options
from meshrun.config.run_config import MICROBATCH_TOKENS
from meshrun.data.batches import Batch, TrainingData
from meshrun.data.vocabulary import Vocabularies
from meshrun.errors import UsageError
from meshrun.layout.plan import advice
from meshrun.modes import resume, train_setup, training_data, warm_start
from meshrun.modes.job import Job
from meshrun.modes.session import Session
from meshrun.modes.train_setup import Setup
from meshrun.modes.vocabulary_choice import choose_vocabularies
from meshrun.program.survey import Variable

_SURELY_TOO_LARGE = 1.5  # Times the devices' memory, which is beyond the estimate's error.


class DirectoryLock:
    """Held from `take` to the end of the session. A run that is refused creates no folder."""

    def __init__(self, session: Session) -> None:
        self._session, self._is_held = session, not hosts.is_first()
        path = session.model_directory.path
        if storage.gfile.exists(path) and (not storage.is_local(path) or os.access(path, os.W_OK)):
            self._acquire()
        self._steps = session.model_directory.steps()

    def take(self) -> None:
        if not self._is_held:
            self._acquire()
            if self._session.model_directory.steps() != self._steps:
                raise UsageError("Another run wrote to the model directory just now. Run again.")

    def _acquire(self) -> None:
        if not self._is_held:
            self._session.cleanup.enter_context(lock.exclusive(self._session.model_directory.path))
        self._is_held = True


@dataclasses.dataclass(frozen=True)
class Preflight:
    job: Job
    lock: DirectoryLock
    vocabularies: Vocabularies
    data: TrainingData
    setup: Setup
    resumed: resume.Resumed | None

    @property
    def start(self) -> int:
        return self.resumed.step if self.resumed else self.setup.first_step

    def report_if_finished(self) -> bool:
        if self.start >= self.setup.last_step:
            path = self.job.session.model_directory.path
            console.say(f"Nothing to do: {path} has already finished, at step {self.start:,}.")
        return self.start >= self.setup.last_step

    def show_plan(self, rows: Mapping[str, str]) -> dict[str, str]:
        steps = f"{self.start:,} to {self.setup.last_step:,}{', resuming' if self.resumed else ''}"
        return self.job.show_plan(self.setup.plan, {**rows, "steps": steps})

    def batches(self) -> Iterator[Batch]:
        position = self.resumed.data_position if self.resumed else None
        return self.data.batches(self.setup.rows, position)

    def variable_sources(
        self, variables: Mapping[str, Variable], weights: Collection[str]
    ) -> Sources:
        if not self.resumed:
            sources = warm_start.initial_sources(
                self.job.session, self.setup.training.model, variables
            )
            sources.check(variables, weights, warm_start.MISMATCH_FIX)
            warm_start.warn_of_unused(self.job.session, sources)
            return sources
        sources, fix = Sources(), "To change the model, train in a new --model_dir."
        sources.take(self.resumed.checkpoint, {name: name for name in [*variables, STEP]})
        sources.check(variables, weights, fix)
        if unused := sources.unused(self.resumed.checkpoint):
            name = self.resumed.checkpoint.name
            raise UsageError(
                f"{name} has weights that this model lacks: {console.listed(unused, 3)}. {fix}"
            )
        return sources

    def checkpoint_record(self) -> dict[str, Any]:
        return {
            "first_step": self.setup.first_step,
            "last_step": self.setup.last_step,
            "started_from": self.setup.started_from,
            "batch": self.job.session.config.batch_size,
            "batch_size": self.setup.plan.batch_size,
        }

    def resolved_bindings(self) -> dict[str, Any]:
        plan = self.setup.plan
        rows = plan.microbatch_size // plan.mesh.replicas
        return {
            "run.mode": "train",
            "run.batch_size": ("sequences_per_batch", plan.batch_size),
            "run.train_steps": self.setup.last_step,
            "run.mesh_shape": str(plan.mesh),
            MICROBATCH_TOKENS: rows * max(self.data.lengths.values()),
            "get_variable_dtype.master_dtype": self.job.precision.stored,
        }

    def config_text(self) -> str:
        """The operative config: what reproduces this run, on any machine."""
        session, resolved = self.job.session, self.resolved_bindings()
        if name := session.config.init_checkpoint:
            # The very checkpoint, since a folder's newest may change.
            name = self.setup.started_from or name
            is_path = storage.is_local(name) and any(
                os.path.exists(name + end) for end in ("", ".index")
            )
            resolved["run.init_checkpoint"] = storage.absolute(name) if is_path else name
        omitted = [
            options.PREFIX + n for n, field in options.FIELDS.items() if not field.metadata["saved"]
        ]
        return session.bindings.as_gin(resolved, [*omitted, "run.mesh_devices"])


def preflight(job: Job) -> Preflight:
    session = job.session
    session.config.use_options("training")
    directory_lock = DirectoryLock(session)
    resumed = resume.newest_whole_checkpoint(session.model_directory)
    weights = resumed.checkpoint if resumed else session.initial_weights
    vocabularies = choose_vocabularies(session, training_data.training_task(session), weights)
    data = training_data.open_training_data(session, vocabularies)
    setup = train_setup.set_up(job, vocabularies, data, resumed)
    run = Preflight(job, directory_lock, vocabularies, data, setup, resumed)
    if resumed:
        resume.check_same_model(
            session.model_directory, setup.training.model, data.lengths, run.config_text()
        )
    if run.start < setup.last_step:
        _check_memory(job, setup)
    return run


def _check_memory(job: Job, setup: Setup) -> None:
    if setup.plan.fits or not job.memory:
        return
    needed = setup.plan.estimated_bytes
    message = (
        f"The job needs an estimated {console.size(needed)} on each device, which has "
        f"{console.size(job.memory)}. {advice(setup.demand, setup.footprint, setup.plan)}"
    )
    is_bound = setup.demand.tokens_per_microbatch is not None  # Running out would shrink those.
    if needed > _SURELY_TOO_LARGE * job.memory and not is_bound:
        raise UsageError(message)
    console.warn(message)
