"""The launch's way to the upper half, which is started only when something must be built."""

import contextlib
import importlib
import math
from typing import TYPE_CHECKING, Any

from meshrun.errors import UsageError
from meshrun.job.spec import Job, PreparedJob, Program, ProgramRequest
from meshrun.launch.child import Child
from meshrun.layout.memory import HEADROOM
from meshrun.libraries import jax_support, quiet, versions
from meshrun.prepare.situation import Look

if TYPE_CHECKING:  # These need gin or TensorFlow.
    from meshrun.config.request import Request
    from meshrun.prepare.preparer import Preparer

_may_use_child = False


def allow_child_process() -> None:
    """It keeps TensorFlow off the accelerators, and takes TensorFlow's memory with it.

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
        """In this process."""
        if self._preparer is None:
            jax_support.require_for_preparing()
            with quiet.importing():
                from meshrun.prepare.preparer import Preparer
            self._preparer = Preparer(self._scope)
        return self._preparer

    def prepare(self, request: "Request", look: Look, needs_own_process: bool) -> PreparedJob:
        """`needs_own_process` is for data or code that only a live config can supply."""
        if needs_own_process or not _may_use_child:
            return self.preparer.prepare_recorded(request, look)
        self._child = Child()
        # While the child imports TensorFlow.
        importlib.import_module(
            f"meshrun.{'training.trainer' if request.trains else 'infer.runner'}"
        )
        prepared: PreparedJob = self._child.call("prepare_recorded", request, look=look)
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


def _not_in_job(job: Job, request: ProgramRequest) -> str:
    if request.kind.name == "train":  # Only running out of memory asks for another.
        limit = math.ceil(job.plan.estimated_bytes / HEADROOM) + 1
        return (
            "The job does not fit in memory, and building a smaller step needs TensorFlow. "
            f"Where that is installed, run: {job.command_with(memory_limit=limit)}"
        )
    use = "decode" if request.kind.name in ("encode", "step") else request.kind.name
    return (
        f"The job holds no program to {use} in this way, and building one needs "
        "TensorFlow. Run this command where all of meshrun is installed."
    )
