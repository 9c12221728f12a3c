"""The launch's way to the upper half, which is started only when something must be built."""

import contextlib
import importlib
import math
from typing import TYPE_CHECKING, Any

from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.job.spec import Job, PreparedJob, Program, ProgramRequest
from meshrun.launch.child import Child
from meshrun.layout.memory import HEADROOM
from meshrun.libraries import jax_support, quiet, versions
from meshrun.prepare.situation import Look

if TYPE_CHECKING:  # These need gin or TensorFlow.
    from meshrun.config.resolve import Resolved
    from meshrun.prepare.preparer import Preparer

_may_use_child = False


def allow_child_process() -> None:
    """Lets a child process prepare, so TensorFlow gets no accelerator and its memory is freed.

    Only for the command. A caller from Python may have defined what only its own process has.
    """
    global _may_use_child
    _may_use_child = True


class LazyBuilder:
    def __init__(self, scope: contextlib.ExitStack) -> None:
        self._scope = scope
        self._preparer: Preparer | None = None
        self._child: Child | None = None
        scope.callback(self.release)

    @property
    def preparer(self) -> "Preparer":
        """Returns the preparer in this process. The first use imports TensorFlow."""
        if self._preparer is None:
            jax_support.require_for_preparing()
            with quiet.importing():
                from meshrun.prepare.preparer import Preparer
            self._preparer = Preparer(self._scope)
        return self._preparer

    def prepare(self, resolved: "Resolved", look: Look) -> PreparedJob:
        request = resolved.request
        # These need the live config afterwards, for data, code or programs that only it can supply.
        stays_here = request.runs_later or request.mode == "export" or resolved.own_imports
        if stays_here or (request.trains and not resolved.trains_on_files) or not _may_use_child:
            return self.preparer.prepare(resolved, look)
        self._child = Child()
        # While the child imports TensorFlow.
        next_module = "training.trainer" if request.trains else "inference.runner"
        importlib.import_module(f"meshrun.{next_module}")
        prepared: PreparedJob = self._child.call("prepare", resolved, look=look)
        return prepared

    def program(self, job: Job, request: ProgramRequest) -> Program:
        if not versions.can_prepare():
            raise UsageError(_not_in_job(job, request))
        if self._preparer or not _may_use_child:
            return self.preparer.program(job, request)
        self._child = self._child or Child()
        program: Program = self._child.call("program", job, request)
        return program

    def vocabularies(self, job: Job) -> Any:
        return self.preparer.vocabularies(job)

    def training_data(self, job: Job) -> Any:
        return self.preparer.training_data(job)

    def held_out(self, job: Job, model: Any) -> Any:
        return self.preparer.held_out(job, model)

    def release(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()


class ReopeningBuilder(LazyBuilder):
    """The builder of a model that outlives its launch.

    Gin's config is global, so this opens the job's only for as long as each build takes.
    """

    def __init__(self) -> None:
        super().__init__(contextlib.ExitStack())

    def program(self, job: Job, request: ProgramRequest) -> Program:
        with contextlib.ExitStack() as scope:
            return LazyBuilder(scope).program(job, request)

    def vocabularies(self, job: Job) -> Any:
        with contextlib.ExitStack() as scope:
            return LazyBuilder(scope).vocabularies(job)


def _not_in_job(job: Job, request: ProgramRequest) -> str:
    if request.kind.name == "train":  # Only running out of memory asks for another.
        limit = math.ceil(job.plan.estimated_bytes / HEADROOM) + 1
        return (
            "The job does not fit in memory, and building a smaller step needs TensorFlow. "
            f"Where that is installed, run: {job.command_with(memory_limit=limit)}"
        )
    kind, held = request.kind, [program.request.kind for program in job.programs]
    most = max((one.beams for one in held if one.name == "step"), default=0)
    if kind.name == "step" and kind.beams > most > 0:
        return (
            f"The job decodes with at most {console.counted(most, 'beam')}, and building a step "
            f"for {kind.beams} needs TensorFlow. Lower --beam_size, or where TensorFlow is "
            f"installed, run: {job.command_with(beam_size=kind.beams)}"
        )
    built_in = {one.search.beam_size for one in held if one.search}
    if kind.search and built_in and kind.search.beam_size not in built_in:
        return (
            "This model decodes with Mesh-TF's loop, so its number of beams is settled when the "
            "job is prepared. Where TensorFlow is installed, run: "
            f"{job.command_with(beam_size=kind.search.beam_size)}"
        )
    use = {"encode": "decode", "step": "decode", "states": "embed"}.get(kind.name, kind.name)
    return (
        f"The job holds no program to {use} in this way, and building one needs "
        "TensorFlow. Run this command where all of meshrun is installed."
    )
