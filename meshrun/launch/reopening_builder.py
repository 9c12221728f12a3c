"""The builder of a model that outlives its launch."""

import contextlib
from typing import Any

from meshrun.job.spec import Job, Program, ProgramRequest
from meshrun.launch.builder import LazyBuilder


class ReopeningBuilder(LazyBuilder):
    """Gin's config is global, so this opens the job's only for as long as each build takes."""

    def __init__(self) -> None:
        super().__init__(contextlib.ExitStack())

    def program(self, job: Job, request: ProgramRequest) -> Program:
        with contextlib.ExitStack() as scope:
            return LazyBuilder(scope).program(job, request)

    def vocabularies(self, job: Job) -> Any:
        with contextlib.ExitStack() as scope:
            return LazyBuilder(scope).vocabularies(job)
