"""Training, from the checks to the last checkpoint."""

import contextlib
import dataclasses
import itertools

import jax

from meshrun import console
from meshrun.checkpoints.restore import Sources
from meshrun.errors import MeshrunError
from meshrun.layout.plan import advice
from meshrun.modes import resume, run_files, train_setup
from meshrun.modes.job import Job
from meshrun.modes.preflight import Preflight, preflight
from meshrun.modes.session import Session
from meshrun.modes.train_loop import TrainLoop
from meshrun.program.train_step import TrainStep
from meshrun.reports.watchdog import Watchdog


def train(session: Session) -> None:
    with contextlib.closing(Watchdog(session.options.stall_seconds)) as watchdog:
        job = Job(session, "train")
        with watchdog.waiting_for("input"):
            run = preflight(job)
        if run.report_if_finished():
            return
        run.data.describe()
        while smaller := _attempt(run, watchdog):
            # The failed step took the state with it, so go back to the last checkpoint.
            resumed = resume.newest_whole_checkpoint(session.model_directory)
            run = dataclasses.replace(run, setup=smaller, resumed=resumed)
    console.say(
        f"Finished at step {run.setup.last_step:,}. The model is in {session.model_directory.path}."
    )


def step_and_sources(run: Preflight) -> tuple[TrainStep, Sources]:
    plan = run.setup.plan
    step = TrainStep(run.setup.training, plan, run.job.device_mesh(plan))
    return step, run.variable_sources(step.variables, step.weights)


def _attempt(run: Preflight, watchdog: Watchdog) -> train_setup.Setup | None:
    """Trains to the end, or returns a more frugal set-up if memory runs out."""
    session, setup = run.job.session, run.setup
    step, sources = step_and_sources(run)
    run.show_plan(train_setup.describe(setup, step.weights, step.trained_count))
    sources.report(step.variables, step.weights)
    batches = run.batches()
    with watchdog.waiting_for("input"):  # So that bad data fails before compiling.
        batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
    run_files.save_run(run, step.variables)
    loop = TrainLoop(run, step, watchdog)
    session.bindings.report_unread()
    try:
        console.say("Compiling the training step...")
        with watchdog.waiting_for("compile"):
            train_setup.compile_within_limit(run.job, step)
        values = sources.values(step.variables, session.options.seed)
        loop.run(
            {name: step.mesh.put(value, step.variables[name]) for name, value in values}, batches
        )
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        smaller = train_setup.after_running_out(setup, error)
        if smaller.plan.fits:
            return smaller
        hint = advice(smaller.demand, setup.footprint, setup.plan)
        raise MeshrunError(f"Out of memory, and no smaller layout is left. {hint}") from error
    return None
