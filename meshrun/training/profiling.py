"""--profile_steps: traces some steps for XProf and Perfetto, and prints their costliest ops."""

import os
import tempfile
from pathlib import Path

import jax

from meshrun.cluster import hosts
from meshrun.errors import UsageError, summarize
from meshrun.io import console, storage
from meshrun.runtime.xla.programs import TrainStep
from meshrun.telemetry import run_record
from meshrun.telemetry.placement import costly_ops, trace
from meshrun.training.train_run import TrainRun


def steps_to_profile(run: TrainRun) -> range:
    """Returns the steps that --profile_steps names, counted from the run's start as --steps is."""
    settings, training = run.job.settings, run.training
    if not (asked := settings.launch.profile_range):
        return range(0)
    first, last = (training.first_step + number for number in asked)
    earliest = run.start + 2  # The proof of placement has the profiler for the step before.
    steps = range(max(first, earliest), min(last, training.last_step) + 1)
    if not steps:
        problem = (
            f"--profile_steps={settings.launch.profile_steps} names no step that can be traced: "
            f"this launch runs steps {run.start + 1 - training.first_step} to "
            f"{training.last_step - training.first_step}, and its first goes to the proof of "
            "placement."
        )
        if not run.resumed:
            raise UsageError(f"{problem} Name others.")
        console.notice(problem)  # The same command must resume.
    elif (steps[0], steps[-1]) != (first, last):
        console.notice(f"Of --profile_steps, only steps {steps[0]} to {steps[-1]} can be traced.")
    return steps


class Profiler:
    """Traces the first host's devices, which must be idle at `start` and at `finish`."""

    def __init__(self, model_dir: str, step: TrainStep) -> None:
        self._model_dir, self._step = model_dir, step
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def start(self) -> None:
        if not hosts.is_first():
            return
        scratch = tempfile.TemporaryDirectory()
        try:
            jax.profiler.start_trace(scratch.name, profiler_options=trace.profile_options(True))
        except RuntimeError as error:
            console.warn(f"Cannot profile: {summarize(error)} Stop the other profiler.")
            return
        self._scratch = scratch

    def finish(self, steps: range) -> None:
        scratch, self._scratch = self._scratch, None
        if scratch is None:
            return
        with scratch as name:
            seen = trace.stop_and_read(Path(name), self._step.mesh.platform)
            saved = []
            for file in filter(Path.is_file, Path(name).rglob("*")):
                saved.append(os.path.join(self._model_dir, file.relative_to(name)))
                storage.write(saved[-1], file.read_bytes())
        text = self._step.compiled.as_text() or ""
        ops = costly_ops.costliest(seen.activity.values(), text, len(steps))
        run_record.update(self._model_dir, profile={"steps": [steps[0], steps[-1]], "ops": ops})
        console.say(f"The costliest ops of steps {steps[0]} to {steps[-1]}, a step and a device:")
        console.table(map(costly_ops.cells, ops), costly_ops.HEADERS)
        if seen.problem:
            console.warn(
                f"The profile is not whole, since {seen.problem}. "
                "Try fewer --profile_steps, or `meshrun doctor`."
            )
        for path in sorted(saved):
            viewer = "XProf" if path.endswith(".pb") else "Perfetto"
            console.say(f"For {viewer}: {path}")

    def close(self) -> None:
        """Discards the trace of a run that ends before the last profiled step."""
        if self._scratch is not None:
            with self._scratch:
                jax.profiler.stop_trace()
            console.notice("The run ended before --profile_steps did, so no trace is saved.")
