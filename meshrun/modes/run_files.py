"""What a run writes before its first step: its config, its vocabulary, its command, its facts."""

import itertools
import os
import shlex
from collections.abc import Mapping
from typing import Any

from meshrun import console, hosts, storage
from meshrun.checkpoints.directory import OPERATIVE_CONFIG
from meshrun.data import vocabulary
from meshrun.errors import MeshrunError, UsageError
from meshrun.layout.tensors import TensorSpec
from meshrun.modes.preflight import Preflight
from meshrun.modes.session import Session
from meshrun.reports import run_record

_THEIR_CONFIG = "operative_config.original.gin"


def save_run(run: Preflight, variables: Mapping[str, TensorSpec]) -> None:
    session = run.job.session
    directory = session.model_directory
    try:
        run.lock.take()
        if not directory.is_meshruns and storage.is_file(directory.file(OPERATIVE_CONFIG)):
            theirs = storage.read_bytes(directory.file(OPERATIVE_CONFIG))
            storage.write(directory.file(_THEIR_CONFIG), theirs)
        if hosts.is_first():
            directory.prepare_for_training(run.checkpoint_record())
    except MeshrunError as error:  # Nothing has run yet, so it is --model_dir that is wrong.
        raise UsageError(str(error)) from error
    if vocabulary.can_save(run.vocabularies):
        vocabulary.save(run.vocabularies, directory.path)
    else:
        console.notice("This kind of vocabulary cannot be saved. Later runs need its module.")
    for name in session.bindings.unwritable():
        console.notice(f"{name} is a Python object, which the saved config cannot hold.")
    storage.write(directory.file(OPERATIVE_CONFIG), run.config_text())
    _save_command(session)
    if path := session.config.text("tpu_estimator_model_fn.model_info_file"):
        storage.write(path, "".join(map(_variable_line, variables, variables.values())))


def save_facts(
    run: Preflight,
    weights: Mapping[str, TensorSpec],
    plan_rows: Mapping[str, str],
    data_facts: Mapping[str, Any],
) -> None:
    """For `meshrun report`."""
    session, mesh = run.job.session, run.setup.plan.mesh
    run_record.update(
        session.model_directory.path,
        plan=plan_rows,
        mesh=mesh.axes,
        weights={
            name: {"dims": weight.dims, "axes": mesh.partition(weight.names)}
            for name, weight in weights.items()
        },
        data=data_facts,
        settings=[
            {
                "name": str(key),
                "value": repr(binding.value),
                "origin": str(binding.origin),
                "source": binding.origin.source.name.lower(),
            }
            for key, binding in session.bindings.items()
        ],
        last_step=run.setup.last_step,
        ended_at=None,
        placement=None,
        warnings=[],
    )


def _save_command(session: Session) -> None:
    if session.request.command:
        folder = session.model_directory.file("commands")
        names = (f"command.{number}" if number else "command" for number in itertools.count())
        taken = set(storage.names_in(folder))
        path = os.path.join(folder, next(name for name in names if name not in taken))
        storage.write(path, os.fsencode(shlex.join(session.request.command) + "\n"))


def _variable_line(name: str, spec: TensorSpec) -> str:
    return f"{name}\t{spec.size}\t{', '.join(f'{dim}={size}' for dim, size in spec.dims)}\n"
