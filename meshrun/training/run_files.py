"""Writes a run's config, vocabulary, command and facts before its first step."""

import itertools
import os
import shlex
import tempfile
from collections.abc import Mapping
from typing import Any

from meshrun.checkpoints import ModelDirectory, retention, step_logs, stores
from meshrun.checkpoints.directory import COMMANDS_FOLDER, JOB_FOLDER, OPERATIVE_CONFIG
from meshrun.cluster import hosts
from meshrun.errors import MeshrunError, UsageError
from meshrun.io import console, storage
from meshrun.job import Job, job_files
from meshrun.models import vocabulary_files
from meshrun.telemetry import run_record
from meshrun.telemetry.placement import placement
from meshrun.training.train_run import TrainRun

_THEIR_CONFIG = "operative_config.original.gin"
_MODEL_INFO = "model_info.txt"


def save_run(run: TrainRun) -> None:
    job, directory, variables = run.job, run.directory, run.training.variables
    if hosts.is_first():
        check_folder(directory, job)
    if job.settings.run.lora_rank:
        _protect_lora_base(run)
    try:
        run.lock.take()
        if not directory.is_meshruns and storage.is_file(directory.file(OPERATIVE_CONFIG)):
            theirs = storage.read_bytes(directory.file(OPERATIVE_CONFIG))
            storage.write(directory.file(_THEIR_CONFIG), theirs)
        if hosts.is_first():
            directory.prepare_for_training(run.checkpoint_record)
    except MeshrunError as error:  # Nothing has run yet, so it is --model_dir that is wrong.
        raise UsageError(str(error)) from error
    if job.vocabularies:
        vocabulary_files.save(job.vocabularies, directory.path)
    else:
        console.notice("This kind of vocabulary cannot be saved. Later runs need its module.")
    directory.replace_config(job.config_text)
    if job.programs and hosts.is_first():  # So that predict and score need no TensorFlow either.
        job_files.save(job, directory.file(JOB_FOLDER))
    _save_command(run)
    if path := run.training.model_info_file:
        if job.is_from_folder:  # A job from a folder writes only into its directory.
            path = directory.file(_MODEL_INFO)
        shapes = {n: ", ".join(f"{d}={size}" for d, size in v.dims) for n, v in variables.items()}
        storage.write(path, "".join(f"{n}\t{v.size}\t{shapes[n]}\n" for n, v in variables.items()))


def _protect_lora_base(run: TrainRun) -> None:
    base, own = run.lora_base, run.directory.path
    if storage.absolute(base.folder).rstrip("/") == storage.absolute(own).rstrip("/"):
        raise UsageError(f"Adapters in {own} would hide their base there. Use a new --model_dir.")
    retention.protect_base(base, is_new=not run.resumed)


def save_facts(run: TrainRun, plan_rows: Mapping[str, str], data_facts: Mapping[str, Any]) -> None:
    """Writes what `meshrun report` needs into run.json."""
    mesh = run.job.plan.mesh
    run_record.update(
        run.directory.path,
        plan=plan_rows,
        mesh=mesh.axes,
        weights={
            name: {"dims": weight.dims, "axes": mesh.partition(weight.names)}
            for name, weight in run.training.weights.items()
        },
        data=data_facts,
        settings=run.training.origins,
        last_step=run.training.last_step,
        ended_at=None,
        placement=None,
        warnings=[],
    )


def _save_command(run: TrainRun) -> None:
    if run.command:
        folder = run.directory.file(COMMANDS_FOLDER)
        names = (f"command.{number}" if number else "command" for number in itertools.count())
        taken = set(storage.names_in(folder))
        path = os.path.join(folder, next(name for name in names if name not in taken))
        storage.write(path, os.fsencode(shlex.join(run.command) + "\n"))


def check_folder(directory: ModelDirectory, job: Job) -> None:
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
