"""Picks the run's vocabulary from the flags, the task and the checkpoint."""

import os
from typing import Any

from meshrun import compat, console, storage
from meshrun.checkpoints import locate
from meshrun.checkpoints.bundle import Weights
from meshrun.compat import mesh_transformer, seqio, t5
from meshrun.data import tasks, vocabulary
from meshrun.data.vocabulary import T5_EXTRA_IDS, Vocabularies
from meshrun.errors import UsageError
from meshrun.modes.session import Session


def choose_vocabularies(session: Session, task: Any, weights: Weights | None) -> Vocabularies:
    """`task` supplies the run's data, if a task does. `weights` are what the run starts from."""
    named = _named(session, weights)
    stored = _stored(session, weights)
    if task:
        chosen = _with_default_replaced(session, _of_task(task), named or stored)
        if named and not _same(chosen, named):
            raise UsageError(
                f"The task {task.name} tokenizes with a vocabulary of its own, which is not the "
                "one given. Drop --vocabulary, or change the task."
            )
    else:
        chosen = named or stored or _with_default_replaced(session, _of_configured_task(session))
    chosen.check()
    if stored and weights and vocabulary.can_save(chosen) and not _same(chosen, stored):
        if session.directory and os.path.dirname(weights.name) == session.directory.path.rstrip(
            "/"
        ):
            raise UsageError(
                f"{weights.name} was trained with another vocabulary, the one saved beside it. "
                "Use that one, or a new --model_dir."
            )
        console.warn(f"The vocabulary is not the one that {weights.name} was trained with.")
    return chosen


def _named(session: Session, weights: Weights | None) -> Vocabularies | None:
    name, bindings = session.options.vocabulary, session.bindings
    if name == vocabulary.BYTES:
        return Vocabularies.of(seqio.ByteVocabulary(session.options.extra_ids or 0))
    if name:
        if locate.is_hub_name(name) and "/" in name:
            name = locate.download(name, with_weights=False)
        if not storage.gfile.isdir(name):
            return _from_file(session, name, weights)
        if found := _in_folder(session, name, weights):
            return found
        raise UsageError(
            f"{name} holds no {vocabulary.SENTENCEPIECE}. Name the .model file itself."
        )
    if bindings.refers_to("run.vocabulary", mesh_transformer.get_vocabulary):
        bindings.mark_read("run.vocabulary", "get_vocabulary.mixture_or_task_name")
        return None
    own = bindings.get("run.vocabulary")
    if isinstance(own, str):
        raise UsageError(f"run.vocabulary takes an object. For a file, use --vocabulary={own}.")
    return Vocabularies.of(own) if own else None


def _stored(session: Session, weights: Weights | None) -> Vocabularies | None:
    folders = [locate.folder_of(weights)] if weights else []
    for folder in folders + session.saved_config_folders[::-1]:
        if found := _in_folder(session, folder, weights):
            return found
    return None


def _in_folder(session: Session, folder: str, weights: Weights | None) -> Vocabularies | None:
    if saved := vocabulary.load(folder):
        return saved
    path = os.path.join(folder, "tokenizer_config.json")
    tokenizer = storage.read_json(path) if storage.is_file(path) else {}
    if tokenizer.get("tokenizer_class") == "ByT5Tokenizer":
        return Vocabularies.of(seqio.ByteVocabulary())
    path = os.path.join(folder, vocabulary.SENTENCEPIECE)
    if not storage.is_file(path):
        return None
    if "extra_ids" in tokenizer:
        return Vocabularies.of(vocabulary.sentencepiece(path, tokenizer["extra_ids"]))
    return _from_file(session, path, weights)


def _from_file(session: Session, path: str, weights: Weights | None) -> Vocabularies:
    extra_ids = session.options.extra_ids
    if extra_ids is None:
        extra_ids = T5_EXTRA_IDS
        pieces, rows = vocabulary.sentencepiece(path, 0).vocab_size, _table_rows(weights)
        if rows and 0 <= rows - pieces < T5_EXTRA_IDS:
            console.notice(f"Adding no extra ids to {path}: the checkpoint has no room for them.")
            extra_ids = 0
    return Vocabularies.of(vocabulary.sentencepiece(path, extra_ids))


def _table_rows(weights: Weights | None) -> int | None:
    shapes = weights.shapes if weights else {}
    return next((shape[-2] for name, shape in shapes.items() if name.endswith("/embedding")), None)


def _of_task(task: Any) -> Vocabularies:
    features = task.output_features
    targets = features.get("targets") or next(iter(features.values()))
    return Vocabularies(features.get("inputs", targets).vocabulary, targets.vocabulary)


def _of_configured_task(session: Session) -> Vocabularies:
    for key in ("get_vocabulary.mixture_or_task_name", "MIXTURE_NAME"):
        if name := session.bindings.get(key):
            origin = session.bindings.origin(key)
            if origin.is_users or tasks.is_registered(name):
                return _of_task(tasks.find(name, origin))
    return Vocabularies.of(t5.data.get_default_vocabulary())


def _with_default_replaced(
    session: Session, wanted: Vocabularies, local: Vocabularies | None = None
) -> Vocabularies:
    if not any(map(compat.is_default_vocabulary, wanted)):
        return wanted
    if local is None:
        if not str(session.request.model_dir).startswith("gs://"):
            raise UsageError(
                "No vocabulary was found with the model. Give --vocabulary: a SentencePiece file, "
                f"or for T5's own, google-t5/t5-small or {t5.data.DEFAULT_SPM_PATH}."
            )
        return wanted
    replacement = local.targets
    if not isinstance(replacement, seqio.SentencePieceVocabulary):
        raise UsageError("t5's built-in tasks need a SentencePiece vocabulary. Define a byte task.")
    session.cleanup.enter_context(compat.default_vocabulary_from(replacement))
    return Vocabularies(*(replacement if compat.is_default_vocabulary(v) else v for v in wanted))


def _same(first: Vocabularies, second: Vocabularies) -> bool:
    """Sentinels come after the pieces, so their number does not change how text is tokenized."""

    def pieces(words: Any) -> object:
        if isinstance(words, seqio.SentencePieceVocabulary):
            return words.tokenizer.id_to_piece(list(range(words.vocab_size - words.extra_ids)))
        return type(words)

    return list(map(pieces, first)) == list(map(pieces, second))
