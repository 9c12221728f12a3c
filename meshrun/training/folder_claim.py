"""Refuses to train in a folder where that would harm a file which meshrun did not write."""

import os
import tempfile

from meshrun.checkpoints import step_logs, stores
from meshrun.checkpoints.directory import ModelDirectory
from meshrun.errors import UsageError
from meshrun.io import console, storage
from meshrun.job.spec import Job
from meshrun.models import vocabulary_files
from meshrun.telemetry import run_record
from meshrun.telemetry.placement import placement


def check_files(directory: ModelDirectory, job: Job) -> None:
    """Refuses a folder, new to meshrun, whose files training would overwrite."""
    if directory.is_meshruns:
        return
    names = storage.names_in(directory.path)
    if any(name.endswith(stores.RECORD_SUFFIX) for name in names):
        return
    at_risk = [step_logs.TRAINING, step_logs.VALIDATION, run_record.FILE]
    if not directory.steps():  # Beside checkpoints, these describe those checkpoints.
        at_risk += ["checkpoint", *_other_vocabulary(directory, job, names)]
    report = directory.file(placement.FILE)  # Predicting writes one too, which is ours to replace.
    has_report = placement.FILE in names and storage.is_file(report)
    if has_report and b'"mesh_shape"' not in storage.read_bytes(report):
        at_risk.append(placement.FILE)
    if harmed := [n for n in at_risk if n in names and storage.is_file(directory.file(n))]:
        raise UsageError(
            f"Training in {directory.path} would overwrite {console.listed(harmed)}, which "
            "meshrun did not write. Use a new --model_dir."
        )


def _other_vocabulary(directory: ModelDirectory, job: Job, names: list[str]) -> list[str]:
    """Returns the folder's files that saving the job's vocabulary would change."""
    if not job.vocabularies:
        return []
    with tempfile.TemporaryDirectory() as folder:
        vocabulary_files.save(job.vocabularies, folder)
        return [
            name
            for name in sorted(set(os.listdir(folder)).intersection(names))
            if storage.digest(os.path.join(folder, name)) != storage.digest(directory.file(name))
        ]
