"""The files that let a run be reproduced: its config, its vocabulary and its command."""

import itertools
import os
import shlex
from collections.abc import Mapping
from typing import Any

from meshrun import console, storage
from meshrun.checkpoints.directory import OPERATIVE_CONFIG
from meshrun.config import options
from meshrun.config.run_config import MICROBATCH_TOKENS
from meshrun.data import vocabulary
from meshrun.layout.tensors import TensorSpec
from meshrun.modes.session import Session
from meshrun.program.train_step import TrainStep


def save_run(
    session: Session,
    vocabularies: vocabulary.Vocabularies,
    step: TrainStep,
    lengths: Mapping[str, int],
    train_steps: int,
) -> None:
    directory, plan = session.model_directory, step.plan
    rows = plan.microbatch_size // plan.mesh.replicas
    resolved: dict[str, Any] = {
        "run.mode": "train",
        "run.batch_size": ("sequences_per_batch", plan.batch_size),
        "run.train_steps": train_steps,
        "run.mesh_shape": str(plan.mesh),
        MICROBATCH_TOKENS: rows * max(lengths.values()),
        "get_variable_dtype.master_dtype": next(iter(step.weights.values())).stored_dtype,
    }
    if start := session.config.init_checkpoint:
        # The very checkpoint, since a folder's newest may change.
        name = (
            session.initial_weights.name
            if not directory.steps() and session.initial_weights
            else start
        )
        is_path = storage.gfile.exists(name) or storage.gfile.exists(f"{name}.index")
        resolved["run.init_checkpoint"] = storage.absolute(name) if is_path else name
    omitted = [options.PREFIX + n for n, f in options.FIELDS.items() if not f.metadata["saved"]]
    if vocabulary.can_save(vocabularies):
        vocabulary.save(vocabularies, directory.path)
    else:
        console.notice("This kind of vocabulary cannot be saved. Later runs need its module.")
    text = session.bindings.as_gin(resolved, [*omitted, "run.mesh_devices"])
    storage.write(directory.file(OPERATIVE_CONFIG), text)
    _save_command(session)
    if path := session.config.text("tpu_estimator_model_fn.model_info_file"):
        storage.write(path, "".join(map(_variable_line, step.variables, step.variables.values())))


def _save_command(session: Session) -> None:
    if session.request.command:
        folder = session.model_directory.file("commands")
        names = (f"command.{number}" if number else "command" for number in itertools.count())
        taken = set(storage.names_in(folder))
        path = os.path.join(folder, next(name for name in names if name not in taken))
        storage.write(path, os.fsencode(shlex.join(session.request.command) + "\n"))


def _variable_line(name: str, spec: TensorSpec) -> str:
    return f"{name}\t{spec.size}\t{', '.join(f'{dim}={size}' for dim, size in spec.dims)}\n"
