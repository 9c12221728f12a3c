"""Exports a checkpoint as a SavedModel, a Hugging Face folder, or the original's bundle."""

import contextlib
import dataclasses
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from meshrun.checkpoints import restore, stores
from meshrun.checkpoints.adapters import Adapted
from meshrun.checkpoints.directory import OPERATIVE_CONFIG, ModelDirectory
from meshrun.checkpoints.weights import STEP
from meshrun.config import gin_files
from meshrun.config.origin import CHOSEN
from meshrun.config.request import Request
from meshrun.config.statements import Assignment, Macro
from meshrun.data.tokenizers import added_tokens
from meshrun.errors import UsageError
from meshrun.graph import inference
from meshrun.graph.model import Model
from meshrun.graph.serving import saved_model
from meshrun.graph.summary import GraphSummary, summarize_graph
from meshrun.graph.tasks.seqio_vocabulary import for_serving
from meshrun.inference import program_kinds, trained_model
from meshrun.inference.trained_model import Checkpoint
from meshrun.io import console, storage
from meshrun.launch import ordinary
from meshrun.layout import specs
from meshrun.models import (
    huggingface,
    huggingface_export,
    huggingface_tokenizer,
    model_card,
    peft,
    vocabulary_files,
)
from meshrun.prepare import inference_job, vocabulary_choice
from meshrun.prepare.configure import Config, configure
from meshrun.prepare.inference_job import Draft
from meshrun.prepare.situation import Situation
from meshrun.settings import saved_config

_DEFAULT_ROWS = 8


def export(request: Request, folder: str, kind: str) -> str:
    _require_new(folder)
    with _configured(request) as config:
        return _export(config, folder, kind)


def export_with_timestamp(request: Request, with_scores: bool) -> str:
    """The original's export modes, which write to a new folder named by the time."""
    with _configured(request) as config:
        parent = config.values.text("run.export_path") or request.model_dir
        if not parent:
            raise UsageError("There is nowhere to export to. Give --model_dir or run.export_path.")
        stamp = int(time.time())
        while storage.exists(os.path.join(parent, str(stamp))):
            stamp += 1
        kind = "scoring" if with_scores else "saved_model"
        return _export(config, os.path.join(parent, str(stamp)), kind)


@contextlib.contextmanager
def _configured(request: Request) -> Iterator[Config]:
    request = ordinary.with_newest_weights(dataclasses.replace(request, mode="export"))
    with contextlib.ExitStack() as scope:
        config = configure(request, scope)
        config.bindings.mark_read("run.mode")
        yield config


def _require_new(folder: str) -> None:
    if storage.is_file(folder) or storage.names_in(folder):
        raise UsageError(f"{folder} exists and is not empty. Export to a new folder.")
    storage.check_writable(folder)


def _export(config: Config, folder: str, kind: str) -> str:
    # No program runs here, so jax is left unstarted for whatever the process does next.
    drafted = inference_job.draft(config, lambda *_: Situation(specs.parse_target("cpu")))
    request = config.request
    place = (drafted.checkpoints, request.model_dir, request.pretrained)
    checkpoint = next(trained_model.checkpoints(*place, True, config.settings.lora_base))
    if kind == "peft":
        search = drafted.search_for_transformers()
        _write_adapters(drafted, checkpoint, folder)
        model_card.write_with_usage(folder, checkpoint.weights, drafted.usage, search)
    elif kind == "bundle":
        _write_bundle(drafted, checkpoint, folder)
    elif kind == "huggingface":
        search = drafted.search_for_transformers()
        graph = _logits(Model.of(drafted.model))
        weights = _weights(config, checkpoint, graph)
        described = _huggingface_config(drafted, graph)
        huggingface_export.write(folder, described, weights, drafted.vocabularies.targets)
        model_card.write_with_usage(folder, checkpoint.weights, drafted.usage, search)
    else:
        _write_saved_model(drafted, checkpoint, folder, scores=kind == "scoring")
    config.bindings.report_unread()
    console.say(f"Exported step {checkpoint.step:,} to {folder}.")
    return folder


def _weights(config: Config, checkpoint: Checkpoint, graph: GraphSummary) -> dict[str, np.ndarray]:
    sources = restore.for_inference(checkpoint.weights, graph.variables, config.request.is_original)
    return {
        name: np.asarray(value, graph.variables[name].dtype)
        for name, value in sources.values(graph.variables)
    }


def _write_adapters(drafted: Draft, checkpoint: Checkpoint, folder: str) -> None:
    if not isinstance(checkpoint.weights, Adapted):
        raise UsageError(
            f"{checkpoint.weights.name} is a whole model, with no LoRA adapters. "
            "Export it with --format=huggingface."
        )
    described = _huggingface_config(drafted, _logits(Model.of(drafted.model)))  # It must be a T5.
    peft.write(folder, checkpoint.weights)
    words = drafted.vocabularies.targets
    if words.spec and added_tokens.has_added_tokens(words):
        huggingface_tokenizer.write(folder, words.spec, described["vocab_size"])


def _write_bundle(drafted: Draft, checkpoint: Checkpoint, folder: str) -> None:
    """A model directory as the original writes one, with the optimizer's slots."""
    stored = checkpoint.weights
    _logits(Model.of(drafted.model))  # The config must be one that builds, and count as read.
    arrays = {name: stored.read(name) for name in stored.shapes if name != STEP}
    if isinstance(stored, huggingface.HuggingFaceModel | Adapted):
        arrays = {name: np.asarray(value, np.float32) for name, value in arrays.items()}
    directory = ModelDirectory(folder)
    directory.save_bundle(checkpoint.step, arrays, record=None)
    # The original takes bfloat16 for the stored type unless it is told.
    dtype = next(array.dtype.name for array in arrays.values())
    text = ModelDirectory(stored.folder).config_text(stores.step_of(stored.name))
    table = vocabulary_choice.table_bindings(drafted.config, drafted.vocabularies)
    text = text or drafted.config.as_text(
        {"get_variable_dtype.master_dtype": dtype, **table}, ["run.export_checkpoint_step"]
    )
    if isinstance(stored, Adapted):
        merged = {"meshrun/lora_rank": 0, "get_variable_dtype.master_dtype": dtype}
        text = saved_config.with_values(text, merged)
    storage.write(directory.file(OPERATIVE_CONFIG), saved_config.without_paths(text))
    if specs := drafted.vocabularies.specs:
        vocabulary_files.save(specs, folder)


def _write_saved_model(drafted: Draft, checkpoint: Checkpoint, folder: str, scores: bool) -> None:
    config, model, spec = drafted.config, drafted.model, drafted.spec(decodes=not scores)
    if scores:
        kind = program_kinds.scoring(model, spec.has_predict_fn)
    else:
        kind = program_kinds.decoding(model, spec)
        console.say(f"Decoding: {spec.search}")
    predict_fn = config.values.function("run.predict_fn")
    graph = summarize_graph(
        inference.of_kind(kind, Model.of(model), _rows(config), spec.lengths, predict_fn)
    )
    weights = _weights(config, checkpoint, graph)
    vocabularies = {name: for_serving(one) for name, one in drafted.vocabularies._asdict().items()}
    with storage.writing(folder), tempfile.TemporaryDirectory() as staging:
        local = folder if storage.is_local(folder) else staging  # TensorFlow has no s3://.
        saved_model.save(local, graph, weights, vocabularies, model.model_type != "lm", spec.cuts)
        if local == staging:
            storage.move(staging, folder)


def _rows(config: Config) -> int:
    method, amount = config.values.batch_size
    is_users = config.bindings.origin("run.batch_size").is_users
    return amount if is_users and method.startswith("sequences") else _DEFAULT_ROWS


def _logits(model: Model) -> GraphSummary:
    lengths = {"targets": 2} if model.model_type == "lm" else {"inputs": 2, "targets": 2}
    return summarize_graph(inference.logits(model, 1, lengths))


def _huggingface_config(drafted: Draft, graph: GraphSummary) -> dict[str, Any]:
    """Many gin settings change a model and not its variables, so the graphs must be equal."""
    peek = drafted.config.bindings.peek
    epsilon = peek("encoder/sublayer_rms_norm.epsilon") or peek("sublayer_rms_norm.epsilon") or 1e-6
    config = huggingface_export.config_for(graph.variables, peek("dropout_rate") or 0.0, epsilon)
    if drafted.vocabularies.is_shared and all(map(huggingface_export.key_of, graph.variables)):
        is_gated = config["feed_forward_proj"].startswith("gated-")
        for activation in huggingface.ACTIVATIONS:
            candidate = config | {"feed_forward_proj": activation}
            if activation.startswith("gated-") == is_gated and _builds(candidate, drafted, graph):
                return candidate
    raise UsageError(huggingface_export.NOT_A_T5)


def _builds(config: dict[str, object], drafted: Draft, graph: GraphSummary) -> bool:
    plain = huggingface.bindings_for(config, Macro).items()
    with gin_files.scratch_config(Assignment(name, value, CHOSEN) for name, value in plain):
        return _logits(Model.of(drafted.model)).fingerprint() == graph.fingerprint()
