"""Vocabularies on disk: a model directory's copy, a Hugging Face folder's, or a plain file."""

import contextlib
import os
from typing import Any

import msgspec

from meshrun.checkpoints import Weights
from meshrun.data.tokenizers import Bytes, Vocabularies, Vocabulary, from_spec
from meshrun.errors import UsageError, VocabularyError, blame_input
from meshrun.io import console, storage
from meshrun.job.spec import AddedToken, Blob, VocabularySpec
from meshrun.job.special_ids import T5_IDS, SpecialIds
from meshrun.models import huggingface_tokenizer, locate
from meshrun.models.huggingface import HuggingFaceModel

BYTES = "bytes"
RECORD = "vocabulary.json"
SENTENCEPIECE, TOKENIZER = huggingface_tokenizer.SENTENCEPIECE, huggingface_tokenizer.TOKENIZER
_BYTE_TOKENS = "byte_tokens.json"
_T5_EXTRA_IDS = 100


def named(name: str, extra_ids: int | None, weights: Weights | None) -> Vocabularies:
    """Returns the vocabularies that --vocabulary and --extra_ids name, fitted to `weights`."""
    if name == BYTES:
        return Vocabularies.shared(Bytes(extra_ids or 0))
    if locate.is_hub_name(name) and "/" in name:
        name = locate.download(name, False)
    if not storage.is_folder(name):
        return _from_file(name, extra_ids, weights)
    if found := in_folder(name, extra_ids, weights):
        return found
    fix = "Name the .model file itself."
    raise UsageError(f"{name} holds no {SENTENCEPIECE} or {TOKENIZER}. {fix}")


def in_folder(folder: str, extra_ids: int | None, weights: Weights | None) -> Vocabularies | None:
    """Returns the vocabularies of a model directory or a Hugging Face folder, if it has any."""
    if saved := load(folder):
        return saved
    path, pieces = os.path.join(folder, SENTENCEPIECE), None
    if storage.is_file(path) and not storage.is_blank(path):
        extra_ids = huggingface_tokenizer.extra_ids(folder, extra_ids)
        with contextlib.ExitStack() as scope:
            if storage.is_file(os.path.join(folder, TOKENIZER)):  # That one is what counts.
                scope.enter_context(contextlib.suppress(UsageError))
                scope.enter_context(console.muted())
            ids = huggingface_tokenizer.special_ids(folder)
            pieces = _from_file(path, extra_ids, weights, ids).targets
    found = huggingface_tokenizer.read(folder, pieces)
    return Vocabularies.shared(found) if found else None


def of_weights(weights: Weights) -> Vocabularies | None:
    """Returns the vocabularies that lie with a model, if any do."""
    owner = locate.owner_of_config(weights) or weights
    return in_folder(owner.folder, None, owner)


def load(folder: str) -> Vocabularies | None:
    """Returns the vocabularies that a run saved in this folder, if any."""
    path = os.path.join(folder, RECORD)
    if not storage.is_file(path) or _warn_if_blank(path):
        return None
    record = storage.read_json(path)

    def open_entry(entry: dict[str, Any]) -> Vocabulary:
        if entry["file"] is None:
            return Bytes(entry["extra_ids"])
        file = os.path.join(folder, entry["file"])
        ids = msgspec.convert(entry.get("special_ids", {}), SpecialIds)
        if file.endswith(TOKENIZER):
            return from_spec(VocabularySpec(None, 0, Blob(storage.read_bytes(file)), (), ids))
        if file.endswith(_BYTE_TOKENS):
            added = msgspec.json.decode(storage.read_bytes(file), type=tuple[AddedToken, ...])
            return Bytes(entry["extra_ids"], added)
        return sentencepiece(file, entry["extra_ids"], ids)

    with blame_input(f"{path} is damaged", "Name the vocabulary with --vocabulary."):
        if outside := [e["file"] for e in record.values() if "/" in (e["file"] or "")]:
            raise ValueError(f"{outside[0]} is not a file of its folder")
        files = {os.path.join(folder, e["file"]) for e in record.values() if e["file"]}
        if any(storage.is_file(file) and _warn_if_blank(file) for file in files):
            return None
        return Vocabularies(open_entry(record["inputs"]), open_entry(record["targets"]))


def _warn_if_blank(path: str) -> bool:
    if is_blank := storage.is_blank(path):
        console.warn(f"{path} is empty, so the saved vocabulary is passed over.")
    return is_blank


def save(specs: tuple[VocabularySpec, VocabularySpec], folder: str) -> None:
    record = {}
    for feature, spec in zip(Vocabularies._fields, specs, strict=True):
        name, content = _name_and_content(spec)
        if name:
            name = name if specs[0] == specs[1] else f"{feature}.{name}"
            storage.write(os.path.join(folder, name), content)
        unusual = {"special_ids": vars(spec.special_ids)} if spec.special_ids.moves else {}
        record[feature] = {"file": name, "extra_ids": spec.extra_ids, **unusual}
    storage.write_json(os.path.join(folder, RECORD), record)


def _name_and_content(spec: VocabularySpec) -> tuple[str | None, bytes]:
    """Returns the file that stores a vocabulary. Plain bytes need none, and have no name."""
    if spec.tokenizer:
        return TOKENIZER, spec.tokenizer.content
    if spec.sentencepiece:
        return SENTENCEPIECE, spec.sentencepiece.content
    return _BYTE_TOKENS if spec.added else None, msgspec.json.encode(spec.added)


def sentencepiece(path: str, extra_ids: int, ids: SpecialIds = T5_IDS) -> Vocabulary:
    if not storage.is_file(path):
        raise UsageError(f"The vocabulary {path} does not exist. Check the path.")
    with blame_input(f"{path} is not a SentencePiece model", "Name a .model file."):
        return from_spec(VocabularySpec(Blob(storage.read_bytes(path)), extra_ids, special_ids=ids))


def _from_file(
    path: str, extra_ids: int | None, weights: Weights | None, ids: SpecialIds = T5_IDS
) -> Vocabularies:
    if extra_ids is None:
        extra_ids = _T5_EXTRA_IDS
        pieces, rows = sentencepiece(path, 0, ids).size, _table_rows(weights)
        if rows and 0 <= rows - pieces < _T5_EXTRA_IDS:
            console.notice(f"Adding no extra ids to {path}: the checkpoint has no room for them.")
            extra_ids = 0
    return Vocabularies.shared(sentencepiece(path, extra_ids, ids))


def _table_rows(weights: Weights | None) -> int | None:
    if isinstance(weights, HuggingFaceModel):
        return weights.config.get("vocab_size")
    shapes = weights.shapes if weights else {}
    return next((shape[-2] for name, shape in shapes.items() if name.endswith("/embedding")), None)


def another_vocabulary(checkpoint: str) -> UsageError:
    return VocabularyError(
        f"{checkpoint} was trained with another vocabulary, the one saved beside it.",
        "Use that one, or a new --model_dir.",
    )
