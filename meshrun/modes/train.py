"""Training, from the checks to the last checkpoint."""

import contextlib
import dataclasses
import itertools
from typing import Any

import jax

from meshrun import console
from meshrun.checkpoints.restore import Sources
from meshrun.devices import host_memory
from meshrun.errors import MeshrunError
from meshrun.layout.plan import advice
from meshrun.modes import profiling, resume, run_files, train_setup
from meshrun.modes.job import Job
from meshrun.modes.preflight import Preflight, preflight
from meshrun.modes.session import Session
from meshrun.modes.train_loop import TrainLoop
from meshrun.modes.validation import Validation, is_wanted
from meshrun.program.train_step import TrainStep
from meshrun.reports.watchdog import Watchdog


def train(session: Session) -> None:
    with contextlib.closing(Watchdog(session.options.stall_seconds)) as watchdog:
        job = Job(session, "train")
        with watchdog.waiting_for("input"):
            run = preflight(job)
        if run.report_if_finished():
            return
        data_facts = run.data.describe()
        while smaller := _attempt(run, watchdog, data_facts):
            # The failed step took the state with it, so go back to the last checkpoint.
            resumed = resume.newest_whole_checkpoint(session.model_directory)
            run = dataclasses.replace(run, setup=smaller, resumed=resumed)


def step_and_sources(run: Preflight) -> tuple[TrainStep, Sources]:
    plan = run.setup.plan
    step = TrainStep(run.setup.training, plan, run.job.device_mesh(plan))
    return step, run.variable_sources(step.variables, step.weights)


def _attempt(
    run: Preflight, watchdog: Watchdog, data_facts: dict[str, Any]
) -> train_setup.Setup | None:
    """Trains to the end, or returns a more frugal set-up if memory runs out."""
    session, setup = run.job.session, run.setup
    profiled = profiling.steps_to_profile(run)
    validation = Validation(run) if is_wanted(session.options) else None
    if validation and validation.reason_to_stop:
        console.say(
            f"Nothing to do: {validation.reason_to_stop}. To go on, raise --early_stopping."
        )
        return None
    step, sources = step_and_sources(run)
    rows = train_setup.describe(setup, step.weights, step.trained_count)
    plan_rows = run.show_plan(rows | ({"validation": validation.description} if validation else {}))
    sources.report(step.variables, step.weights)
    batches = run.batches()
    with watchdog.waiting_for("input"):  # So that bad data fails before compiling.
        batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
    run_files.save_run(run, step.variables)
    run_files.save_facts(run, step.weights, plan_rows, data_facts)
    try:
        with contextlib.closing(TrainLoop(run, step, watchdog, validation, profiled)) as loop:
            session.bindings.report_unread()
            console.say("Compiling the training step...")
            with watchdog.waiting_for("compile"):
                needed = train_setup.compile_within_limit(run.job, step)
            host_memory.release_freed()
            values = sources.values(step.variables, session.options.seed)
            last = loop.run(
                {n: step.mesh.put(v, step.variables[n]) for n, v in values}, batches, needed
            )
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        smaller = train_setup.after_running_out(setup, error)
        if smaller.plan.fits:
            return smaller
        hint = advice(smaller.demand, setup.footprint, setup.plan)
        raise MeshrunError(f"Out of memory, and no smaller layout is left. {hint}") from error
    if validation:
        if last < setup.last_step:
            console.say(f"Stopping early: {validation.reason_to_stop}.")
        console.say(validation.summary)
    console.say(f"Finished at step {last:,}. The model is in {session.model_directory.path}.")
    return None
