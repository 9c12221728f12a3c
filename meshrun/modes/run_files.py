"""The files that let a run be reproduced: its config, its vocabulary and its command."""

import itertools
import os
import shlex
from collections.abc import Mapping

from meshrun import console, hosts, storage
from meshrun.checkpoints.directory import OPERATIVE_CONFIG
from meshrun.data import vocabulary
from meshrun.errors import MeshrunError, UsageError
from meshrun.layout.tensors import TensorSpec
from meshrun.modes.preflight import Preflight
from meshrun.modes.session import Session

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


def _save_command(session: Session) -> None:
    if session.request.command:
        folder = session.model_directory.file("commands")
        names = (f"command.{number}" if number else "command" for number in itertools.count())
        taken = set(storage.names_in(folder))
        path = os.path.join(folder, next(name for name in names if name not in taken))
        storage.write(path, os.fsencode(shlex.join(session.request.command) + "\n"))


def _variable_line(name: str, spec: TensorSpec) -> str:
    return f"{name}\t{spec.size}\t{', '.join(f'{dim}={size}' for dim, size in spec.dims)}\n"
