"""Runs training from the first checks to the last checkpoint, and retries what it can."""

import contextlib
import dataclasses
import functools
import itertools
import traceback
from typing import Any

from meshrun.checkpoints.weights import DamagedCheckpointError
from meshrun.data.batches import TrainingData, file_data
from meshrun.errors import MeshrunError, UsageError
from meshrun.io import console
from meshrun.runtime.devices import host_memory
from meshrun.runtime.xla import kernel_check, out_of_memory
from meshrun.runtime.xla.placed_job import PlacedJob
from meshrun.runtime.xla.programs import Tensors, TrainStep
from meshrun.telemetry.tracking import trackers
from meshrun.telemetry.watchdog import Watchdog
from meshrun.training import (
    memory,
    plain_fallback,
    profiling,
    resume,
    run_files,
    schedules,
    teacher_weights,
)
from meshrun.training.loop import TrainLoop
from meshrun.training.monitor import Listener
from meshrun.training.train_run import TrainRun
from meshrun.training.validation import Validation


def open_data(placed: PlacedJob) -> TrainingData:
    job, training = placed.job, placed.job.training_spec
    if not training.files:
        return placed.builder.training_data(job)
    return file_data.open_for_training(
        training.files, training.lengths, placed.vocabularies, job.settings
    )


def train_step(placed: PlacedJob) -> TrainStep:
    portable = placed.program(placed.job.train_request())
    step = TrainStep(portable, placed.mesh(portable.request.mesh))
    step.hyperparameters = functools.partial(schedules.hyperparameters, placed.job)
    return step


def train(run: TrainRun, placed: PlacedJob, began: float) -> None:
    """Trains the run to its last step. `began` is the `time.perf_counter` of the launch."""
    try:
        if run.report_if_finished():
            with _tracking(run):  # A tracker gets what it has missed.
                return
    except DamagedCheckpointError as error:
        run = _from_earlier_checkpoint(run, error)
    further = run.own_code.further
    if (further.names or further.own) and not run.training.validation:
        raise UsageError("Metrics need data to validate on. Give --eval_file or --hold_out.")
    run.report_changes()
    memory.check_estimate(run.job)
    data_facts = run.data.describe()
    with contextlib.closing(Watchdog(run.job.settings.launch.stall_seconds, began)) as watchdog:
        while retry := _try_training(run, placed, watchdog, data_facts):
            run, placed = retry, dataclasses.replace(placed, job=retry.job)


def _tracking(run: TrainRun) -> contextlib.AbstractContextManager[Listener]:
    return trackers.reporting(run.job, run.directory.path, run.start, bool(run.resumed))


def _try_training(
    run: TrainRun, placed: PlacedJob, watchdog: Watchdog, data_facts: dict[str, Any]
) -> TrainRun | None:
    """Trains to the end, or returns a run to retry, with another plan or an earlier checkpoint."""
    try:
        _train_once(run, placed, watchdog, data_facts)
    except kernel_check.KernelError as error:
        return dataclasses.replace(run, job=plain_fallback.after_failure(run.job, error))
    except DamagedCheckpointError as error:
        return _from_earlier_checkpoint(run, error)
    except out_of_memory.ERROR_TYPES as error:
        job = memory.shrink_plan(run.job, error)
        traceback.clear_frames(error.__traceback__)  # They hold the failed attempt's arrays.
        if not job.plan.fits:
            hint = memory.what_would_fit(job)
            raise MeshrunError(f"Out of memory, and no smaller layout is left. {hint}") from error
        # The failed step took the state with it, so go back to the last checkpoint.
        resumed = resume.newest_whole_checkpoint(run.directory)
        return dataclasses.replace(run, job=job, resumed=resumed)
    return None


def _from_earlier_checkpoint(run: TrainRun, error: DamagedCheckpointError) -> TrainRun:
    if not run.resumed:
        raise error
    damaged = run.resumed.damaged | {run.resumed.step}
    resumed = resume.newest_whole_checkpoint(run.directory, damaged, error.problem)
    return dataclasses.replace(run, resumed=resumed)


def _train_once(
    run: TrainRun, placed: PlacedJob, watchdog: Watchdog, data_facts: dict[str, Any]
) -> None:
    training = run.training
    profiled = profiling.steps_to_profile(run)
    validation = Validation(run, placed) if training.validation else None
    if validation and validation.reason_to_stop:
        run.report_stopped_early(validation.reason_to_stop)
        with _tracking(run):
            return
    sources = run.variable_sources()
    taught = teacher_weights.sources(run.job, run.resumed.record if run.resumed else {})
    plan_rows = run.show_plan({"validation": validation.description} if validation else {})
    sources.report(training.variables, training.weight_names)
    run.uses_orbax  # noqa: B018  A format that cannot be written is refused before anything slow.
    batches = run.batches()
    with watchdog.waiting_for("input"):  # So that bad data fails before compiling.
        batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
    with watchdog.waiting_for("compile"):
        step = train_step(placed)
        kernel_check.check(step)
    placed.builder.release()
    run_files.save_run(run)
    run_files.save_facts(run, plan_rows, data_facts)
    with (
        _tracking(run) as track,
        contextlib.closing(
            TrainLoop(run, placed, step, watchdog, validation, profiled, track)
        ) as loop,
    ):
        console.say("Compiling the training step...")
        with watchdog.waiting_for("compile"), kernel_check.blame_kernels(step):
            needed = memory.compile_within(run.job.settings.launch.memory_bytes, step)
        host_memory.release_freed()

        # No name here may hold the state, since the first step reuses its memory.
        def first_state() -> Tensors:
            seed = run.job.settings.run.seed
            state = sources.placed(step.mesh, training.variables, training.initializers, seed)
            return state | taught.placed(step.mesh, training.teacher_variables)

        last = loop.train(first_state(), batches, needed)
    run.report_end(last, validation)
