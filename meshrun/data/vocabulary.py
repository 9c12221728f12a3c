"""Opens, checks, saves and applies seqio vocabularies."""

import hashlib
import os
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from meshrun import storage
from meshrun.compat import seqio
from meshrun.errors import UsageError, blame_input

BYTES = "bytes"
RECORD = "vocabulary.json"
SENTENCEPIECE = "spiece.model"
T5_EXTRA_IDS = 100


class Vocabularies(NamedTuple):
    inputs: Any
    targets: Any

    @classmethod
    def of(cls, value: Any) -> "Vocabularies":
        """From Mesh-TF's form: one vocabulary, or a pair."""
        return cls(*value) if isinstance(value, tuple) else cls(value, value)

    @property
    def for_mesh_tf(self) -> Any:
        return self.inputs if self.inputs is self.targets else tuple(self)

    def check(self) -> None:
        for vocabulary in self:
            with blame_input("Cannot load the vocabulary", "Name a local one with --vocabulary."):
                pad, eos = getattr(vocabulary, "pad_id", 0), getattr(vocabulary, "eos_id", 1)
            if isinstance(vocabulary, seqio.SentencePieceVocabulary):
                pad = vocabulary.tokenizer.pad_id()  # seqio answers 0 whatever the file says.
            if (pad, eos) != (0, 1):
                raise UsageError(
                    f"The vocabulary has pad id {pad} and EOS id {eos}, but Mesh-TF's models "
                    "need 0 and 1. Train it with --pad_id=0 --eos_id=1 --unk_id=2 --bos_id=-1."
                )


def sentencepiece(path: str, extra_ids: int) -> Any:
    if not storage.is_file(path):
        raise UsageError(f"The vocabulary {path} does not exist. Check the path.")
    vocabulary = seqio.SentencePieceVocabulary(path, extra_ids)
    with blame_input(f"{path} is not a SentencePiece model", "Name a .model file."):
        vocabulary.load_model()
    return vocabulary


def load(folder: str) -> Vocabularies | None:
    """The vocabularies that a run saved in this folder."""
    path = os.path.join(folder, RECORD)
    if not storage.is_file(path):
        return None
    record = storage.read_json(path)

    def opened(entry: dict[str, Any]) -> Any:
        if entry["file"] is None:
            return seqio.ByteVocabulary(entry["extra_ids"])
        return sentencepiece(os.path.join(folder, entry["file"]), entry["extra_ids"])

    with blame_input(f"{path} is damaged", "Name the vocabulary with --vocabulary."):
        if record["inputs"] == record["targets"]:
            return Vocabularies.of(opened(record["inputs"]))
        return Vocabularies(opened(record["inputs"]), opened(record["targets"]))


def can_save(vocabularies: Vocabularies) -> bool:
    return all(
        type(v) in (seqio.SentencePieceVocabulary, seqio.ByteVocabulary) for v in vocabularies
    )


def save(vocabularies: Vocabularies, folder: str) -> None:
    is_shared = identity(vocabularies.inputs) == identity(vocabularies.targets)
    record = {}
    for feature, vocabulary in vocabularies._asdict().items():
        name, extra_ids = None, vocabulary.extra_ids
        if isinstance(vocabulary, seqio.SentencePieceVocabulary):
            name = SENTENCEPIECE if is_shared else f"{feature}.{SENTENCEPIECE}"
            content, extra_ids = sentencepiece_file(vocabulary)
            storage.write(os.path.join(folder, name), content)
        record[feature] = {"file": name, "extra_ids": extra_ids}
    storage.write_json(os.path.join(folder, RECORD), record)


def sentencepiece_file(vocabulary: Any) -> tuple[bytes, int]:
    """A model file, and the extra ids to add to it, that together make this vocabulary."""
    if vocabulary._normalizer_spec_overrides or not vocabulary._reverse_extra_ids:
        return vocabulary.sp_model, 0
    return storage.read_bytes(vocabulary.sentencepiece_model_file), vocabulary.extra_ids


def identity(vocabulary: Any) -> str:
    """Equal for vocabularies that are known to tokenize alike."""
    if type(vocabulary) is seqio.SentencePieceVocabulary:
        return hashlib.sha256(vocabulary.sp_model).hexdigest()
    if type(vocabulary) is seqio.ByteVocabulary:
        return f"bytes+{vocabulary.extra_ids}"
    return uuid.uuid4().hex


def encode(vocabulary: Any, texts: Sequence[str]) -> list[list[int]]:
    if type(vocabulary) is seqio.SentencePieceVocabulary:
        return list(vocabulary.tokenizer.encode(list(texts), num_threads=os.cpu_count()))
    return [list(vocabulary.encode(text)) for text in texts]


def decode(vocabulary: Any, ids: Sequence[int]) -> str:
    """The text up to the first EOS."""
    kept = [int(token) for token in ids]
    return str(vocabulary.decode(kept[: kept.index(1)] if 1 in kept else kept))
