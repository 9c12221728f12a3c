"""Picks the run's vocabulary from the flags, the task and the checkpoint."""

import contextlib
from typing import Any

from meshrun import compat, console, observations
from meshrun.checkpoints import vocabulary_files
from meshrun.checkpoints.weights import Weights
from meshrun.compat import mesh_transformer, t5
from meshrun.data.vocabulary import SentencePieces, Vocabularies
from meshrun.errors import UsageError
from meshrun.graph import seqio_vocabulary, tasks
from meshrun.prepare.configure import Config


def choose_vocabularies(config: Config, task: Any, weights: Weights | None) -> Vocabularies:
    """`task` supplies the run's data, if a task does. `weights` are what the run starts from."""
    named = _named(config, weights)
    stored = _stored(config, weights)
    if task:
        chosen = of_task(config, task, named or stored)
        if named and not chosen.tokenize_like(named):
            raise UsageError(
                f"The task {task.name} tokenizes with a vocabulary of its own, which is not the "
                "one given. Drop --vocabulary, or change the task."
            )
    else:
        chosen = named or stored or of_task(config, _configured_task(config), None)
    if stored and weights and chosen.specs and not chosen.tokenize_like(stored):
        if config.is_own_folder(weights.folder):
            raise vocabulary_files.another_vocabulary(weights.name)
        console.warn(f"The vocabulary is not the one that {weights.name} was trained with.")
    return chosen


def of_task(config: Config, task: Any, local: Vocabularies | None) -> Vocabularies:
    """Without a task, t5's default. That lies on gs://, so `local` takes its place."""
    if task is None:
        wanted = (t5.data.get_default_vocabulary(),) * 2
    else:
        features = task.output_features
        targets = features.get("targets") or next(iter(features.values()))
        wanted = (features.get("inputs", targets).vocabulary, targets.vocabulary)
    if any(map(compat.is_default_vocabulary, wanted)):
        if local:
            if not isinstance(local.targets, SentencePieces):
                raise UsageError(
                    "t5's built-in tasks need a SentencePiece vocabulary. Define a byte task."
                )
            replacement = seqio_vocabulary.to_seqio(local.targets)
            config.scope.enter_context(compat.default_vocabulary_from(replacement))
            wanted = tuple(replacement if compat.is_default_vocabulary(v) else v for v in wanted)
        elif not str(config.request.model_dir).startswith("gs://"):
            raise UsageError(
                "No vocabulary was found with the model. Give --vocabulary: a SentencePiece file, "
                f"or for T5's own, google-t5/t5-small or {t5.data.DEFAULT_SPM_PATH}."
            )
    return seqio_vocabulary.from_mesh_tf(wanted)


def _named(config: Config, weights: Weights | None) -> Vocabularies | None:
    settings, bindings = config.settings, config.bindings
    if settings.vocabulary:
        return vocabulary_files.named(settings.vocabulary, settings.extra_ids, weights)
    if bindings.refers_to("run.vocabulary", mesh_transformer.get_vocabulary):
        bindings.mark_read("run.vocabulary", "get_vocabulary.mixture_or_task_name")
        return None
    own = bindings.get("run.vocabulary")
    if isinstance(own, str):
        raise UsageError(f"run.vocabulary takes an object. For a file, use --vocabulary={own}.")
    return seqio_vocabulary.from_mesh_tf(own) if own else None


def _stored(config: Config, weights: Weights | None) -> Vocabularies | None:
    for folder in [*([weights.folder] if weights else []), *reversed(config.saved_folders)]:
        # A cached training job is compared with its directory's vocabulary, wherever that is.
        is_compared = config.request.trains and config.is_own_folder(folder)
        with observations.recording(None) if is_compared else contextlib.nullcontext():
            if found := vocabulary_files.in_folder(folder, config.settings.extra_ids, weights):
                return found
    return None


def _configured_task(config: Config) -> Any:
    for key in ("get_vocabulary.mixture_or_task_name", "MIXTURE_NAME"):
        if name := config.bindings.get(key):
            origin = config.bindings.origin(key)
            if origin.is_users or tasks.is_registered(name):
                return tasks.find(name, origin)
    return None
