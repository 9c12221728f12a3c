"""Loads the weights of a run's teacher, which no checkpoint of the run holds."""

from collections.abc import Mapping
from typing import Any

from meshrun.checkpoints.restore import VariableSources
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.job import Job
from meshrun.layout.tensors import TEACHER
from meshrun.models import teachers

RECORD_KEY = "teacher_identity"


def sources(job: Job, resumed_record: Mapping[str, Any]) -> VariableSources:
    """Returns where each of the teacher's variables is stored. Without a teacher, it has none."""
    found, spec, name = VariableSources(), job.training_spec.teacher, str(job.settings.run.teacher)
    if not spec:
        return found
    with teachers.blame(name):
        try:
            weights = teachers.open_weights(name)
        except UsageError as error:
            raise UsageError(f"{error} If it has moved, say where to with --teacher.") from error
        if job.is_from_folder and weights.identity != spec.identity:
            raise UsageError(
                "The job was prepared with other weights. Name those, or where TensorFlow is "
                f"installed, run: {job.command_with(teacher=name)}"
            )
        found.take(weights, {one: one.removeprefix(TEACHER) for one in spec.variables})
        found.check(spec.variables, spec.variables, "Give it the config that it was trained with.")
    if resumed_record.get(RECORD_KEY) not in (None, weights.identity):
        console.warn(f"The teacher {name} has other weights than the one that taught so far.")
    return found
