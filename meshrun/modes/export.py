"""Exports a checkpoint as a SavedModel or as a Hugging Face folder."""

import os
import time

import numpy as np

from meshrun import console, storage
from meshrun.checkpoints import huggingface, huggingface_export
from meshrun.checkpoints.restore import Sources
from meshrun.config import gin_files
from meshrun.config.origin import CHOSEN
from meshrun.config.statements import Assignment
from meshrun.data import vocabulary
from meshrun.errors import UsageError
from meshrun.modes import inference_setup
from meshrun.modes.session import Session
from meshrun.program import inference, saved_model
from meshrun.program.model import Model
from meshrun.program.survey import Survey, survey

_DEFAULT_ROWS = 8


def export_with_timestamp(session: Session, with_scores: bool) -> str:
    """The original's export modes, which write to a new folder named by the time."""
    parent = session.config.text("run.export_path") or session.model_directory.path
    stamp = int(time.time())
    while storage.gfile.exists(os.path.join(parent, str(stamp))):
        stamp += 1
    return export(
        session, os.path.join(parent, str(stamp)), "scoring" if with_scores else "saved_model"
    )


def export(session: Session, folder: str, kind: str) -> str:
    if storage.is_file(folder) or storage.names_in(folder):
        raise UsageError(f"{folder} exists and is not empty. Export to a new folder.")
    run = inference_setup.set_up(session, "export", None, True, "run.export_checkpoint_step")
    text_model, model = run.model, run.model.model
    checkpoint = next(run.checkpoints)
    if kind == "huggingface":
        graph = _logits(model)
    else:
        work = (
            text_model.scoring(use_predict_fn=True) if kind == "scoring" else text_model.decoding()
        )
        graph = survey(work.make(model, _rows(session), work.limits))
    sources = Sources()
    sources.take(checkpoint.weights, {name: name for name in graph.variables})
    sources.check(graph.variables, graph.variables, "Give the gin file that it was trained with.")
    sources.report(graph.variables, graph.variables)
    weights = {
        name: np.asarray(value, graph.variables[name].dtype)
        for name, value in sources.values(graph.variables, seed=0)
    }
    vocabularies = text_model.vocabularies
    if kind == "huggingface":
        config = _huggingface_config(session, model, graph, vocabularies)
        huggingface_export.write(folder, config, weights, vocabularies.targets)
    else:
        if kind == "saved_model":
            console.say(f"Decoding: {text_model.search}")
        with storage.writing(folder):
            saved_model.save(
                folder, graph, weights, vocabularies._asdict(), model.model_type != "lm"
            )
    session.bindings.report_unread()
    console.say(f"Exported step {checkpoint.step:,} to {folder}.")
    return folder


def _rows(session: Session) -> int:
    method, amount = session.config.batch_size
    is_chosen = session.bindings.origin("run.batch_size").is_users and method.startswith(
        "sequences"
    )
    return amount if is_chosen else _DEFAULT_ROWS


def _logits(model: Model) -> Survey:
    return survey(inference.logits(model, 1, {"inputs": 2, "targets": 2}))


def _huggingface_config(
    session: Session, model: Model, graph: Survey, vocabularies: vocabulary.Vocabularies
) -> dict[str, object]:
    """Many gin settings change a model and not its variables, so the graphs must be equal."""
    peek = session.bindings.peek
    epsilon = peek("encoder/sublayer_rms_norm.epsilon") or peek("sublayer_rms_norm.epsilon") or 1e-6
    config = huggingface_export.config_for(graph.variables, peek("dropout_rate") or 0.0, epsilon)
    plain = huggingface.bindings_for(config).items()
    with gin_files.scratch_config(Assignment(name, value, CHOSEN) for name, value in plain):
        is_same = _logits(model).fingerprint() == graph.fingerprint()
    has_one_vocabulary = len(set(map(vocabulary.identity, vocabularies))) == 1
    if not (
        is_same and has_one_vocabulary and all(map(huggingface_export.key_of, graph.variables))
    ):
        raise UsageError(huggingface_export.NOT_A_T5)
    return config
