"""Vocabularies on disk: a model directory's copy, a Hugging Face folder's, or a plain file."""

import os
from typing import Any

from meshrun import console, storage
from meshrun.checkpoints import locate
from meshrun.checkpoints.huggingface import HuggingFaceModel
from meshrun.checkpoints.weights import Weights
from meshrun.data.vocabulary import Bytes, Vocabularies, Vocabulary, from_spec
from meshrun.errors import UsageError, blame_input
from meshrun.job import Blob, VocabularySpec

BYTES = "bytes"
RECORD = "vocabulary.json"
SENTENCEPIECE = "spiece.model"
_T5_EXTRA_IDS = 100


def named(name: str, extra_ids: int | None, weights: Weights | None) -> Vocabularies:
    """What --vocabulary and --extra_ids stand for. `weights` are those that it must fit."""
    if name == BYTES:
        return Vocabularies.shared(Bytes(extra_ids or 0))
    if locate.is_hub_name(name) and "/" in name:
        name = locate.download(name, False)
    if not storage.is_folder(name):
        return _from_file(name, extra_ids, weights)
    if found := in_folder(name, extra_ids, weights):
        return found
    raise UsageError(f"{name} holds no {SENTENCEPIECE}. Name the .model file itself.")


def in_folder(folder: str, extra_ids: int | None, weights: Weights | None) -> Vocabularies | None:
    if saved := load(folder):
        return saved
    path = os.path.join(folder, "tokenizer_config.json")
    tokenizer = storage.read_json(path) if storage.is_file(path) else {}
    if tokenizer.get("tokenizer_class") == "ByT5Tokenizer":
        return Vocabularies.shared(Bytes())
    path = os.path.join(folder, SENTENCEPIECE)
    if not storage.is_file(path):
        return None
    return _from_file(path, tokenizer.get("extra_ids", extra_ids), weights)


def load(folder: str) -> Vocabularies | None:
    """The vocabularies that a run saved in this folder."""
    path = os.path.join(folder, RECORD)
    if not storage.is_file(path):
        return None
    record = storage.read_json(path)

    def opened(entry: dict[str, Any]) -> Vocabulary:
        if entry["file"] is None:
            return Bytes(entry["extra_ids"])
        return sentencepiece(os.path.join(folder, entry["file"]), entry["extra_ids"])

    with blame_input(f"{path} is damaged", "Name the vocabulary with --vocabulary."):
        return Vocabularies(opened(record["inputs"]), opened(record["targets"]))


def save(specs: tuple[VocabularySpec, VocabularySpec], folder: str) -> None:
    record = {}
    for feature, spec in zip(Vocabularies._fields, specs, strict=True):
        name = None
        if spec.sentencepiece:
            name = SENTENCEPIECE if specs[0] == specs[1] else f"{feature}.{SENTENCEPIECE}"
            storage.write(os.path.join(folder, name), spec.sentencepiece.content)
        record[feature] = {"file": name, "extra_ids": spec.extra_ids}
    storage.write_json(os.path.join(folder, RECORD), record)


def sentencepiece(path: str, extra_ids: int) -> Vocabulary:
    if not storage.is_file(path):
        raise UsageError(f"The vocabulary {path} does not exist. Check the path.")
    with blame_input(f"{path} is not a SentencePiece model", "Name a .model file."):
        return from_spec(VocabularySpec(Blob(storage.read_bytes(path)), extra_ids))


def _from_file(path: str, extra_ids: int | None, weights: Weights | None) -> Vocabularies:
    if extra_ids is None:
        extra_ids = _T5_EXTRA_IDS
        pieces, rows = sentencepiece(path, 0).size, _table_rows(weights)
        if rows and 0 <= rows - pieces < _T5_EXTRA_IDS:
            console.notice(f"Adding no extra ids to {path}: the checkpoint has no room for them.")
            extra_ids = 0
    return Vocabularies.shared(sentencepiece(path, extra_ids))


def _table_rows(weights: Weights | None) -> int | None:
    if isinstance(weights, HuggingFaceModel):
        return weights.config.get("vocab_size")
    shapes = weights.shapes if weights else {}
    return next((shape[-2] for name, shape in shapes.items() if name.endswith("/embedding")), None)


def another_vocabulary(checkpoint: str) -> UsageError:
    return UsageError(
        f"{checkpoint} was trained with another vocabulary, the one saved beside it. "
        "Use that one, or a new --model_dir."
    )
