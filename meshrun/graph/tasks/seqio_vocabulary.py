"""Converts between seqio's vocabularies, which tasks and SavedModels use, and meshrun's."""

import functools
import json
import tempfile
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from meshrun.data.tokenizers import (
    Bytes,
    Vocabularies,
    Vocabulary,
    added_tokens,
    tokenizer_json,
    verbatim,
    vocabulary,
)
from meshrun.errors import UsageError, blame_input
from meshrun.job.spec import Blob, VocabularySpec
from meshrun.libraries.compat import seqio, tf


class _SeqioOnly:
    """A kind of vocabulary that only its own code can apply."""

    spec: VocabularySpec | None = None

    def __init__(self, original: Any) -> None:
        vocabulary.check_special_ids(getattr(original, "pad_id", 0), getattr(original, "eos_id", 1))
        self.original = original
        self.size: int = original.vocab_size
        self.extra_ids: int = getattr(original, "extra_ids", 0)
        self.unk_id: int = getattr(original, "unk_id", -1)
        self.bos_ids: list[int] = []
        self.identity = uuid.uuid4().hex
        self.sentinels = list(reversed(range(self.size - self.extra_ids, self.size)))
        self.pieces: list[str] = []

    def id_of(self, token: str) -> int | None:
        return None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [list(self.original.encode(text)) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.original.decode(vocabulary.before_eos(ids)))


def from_mesh_tf(value: Any) -> Vocabularies:
    """Converts Mesh-TF's form, which is one seqio vocabulary or a pair."""
    if isinstance(value, tuple) and value[0] is not value[1]:
        return Vocabularies(*map(from_seqio, value))
    return Vocabularies.shared(from_seqio(value[0] if isinstance(value, tuple) else value))


def for_mesh_tf(vocabularies: Vocabularies) -> Any:
    pair = tuple(map(to_seqio, vocabularies))
    return pair[0] if vocabularies.is_shared else pair


def from_seqio(original: Any) -> Vocabulary:
    with blame_input("Cannot load the vocabulary", "Name a local one with --vocabulary."):
        if type(original) is seqio.ByteVocabulary:
            return Bytes(original.extra_ids)
        if type(original) is not seqio.SentencePieceVocabulary:
            return _SeqioOnly(original)
        if original._normalizer_spec_overrides or not original._reverse_extra_ids:
            return vocabulary.from_spec(VocabularySpec(Blob(original.sp_model), 0))
        with tf.io.gfile.GFile(original.sentencepiece_model_file, "rb") as file:  # As seqio does.
            return vocabulary.from_spec(VocabularySpec(Blob(file.read()), original.extra_ids))


class Served(NamedTuple):
    """A vocabulary as a SavedModel applies it."""

    vocabulary: Any  # seqio's.
    # If it keeps text verbatim: the characters whose pieces are stand-ins, each with its own.
    stand_ins: dict[str, str] | None = None


def _frames_as_t5(ours: Vocabulary) -> bool:
    """Whether it has T5's ids for padding and EOS, and puts nothing before a text."""
    return not (ours.bos_ids or (ours.spec and ours.spec.special_ids.moves))


def for_serving(ours: Vocabulary) -> Served:
    if not (ours.spec and ours.spec.tokenizer and _frames_as_t5(ours)):
        return Served(to_seqio(ours))
    described, kept = verbatim.taken_apart(json.loads(ours.spec.tokenizer.content))
    if kept is None or not tokenizer_json.is_like_sentencepiece(described, may_lack_rules=True):
        return Served(to_seqio(ours))
    stand_ins = verbatim.stand_ins(kept)
    for entry in described["model"]["vocab"]:
        entry[0] = stand_ins.get(entry[0], entry[0])
    model_file = Blob(tokenizer_json.to_sentencepiece(described, ours.size, keeps_spaces=True))
    return Served(seqio.SentencePieceVocabulary(_as_file(model_file).name, 0), stand_ins)


def to_seqio(ours: Vocabulary) -> Any:
    if isinstance(ours, _SeqioOnly):
        return ours.original
    assert ours.spec is not None
    if ours.spec.tokenizer and _frames_as_t5(ours):
        described = json.loads(ours.spec.tokenizer.content)
        if tokenizer_json.is_like_sentencepiece(described, may_lack_rules=True):
            model_file = Blob(tokenizer_json.to_sentencepiece(described, ours.size))
            return seqio.SentencePieceVocabulary(_as_file(model_file).name, 0)
    if added_tokens.has_added_tokens(ours):
        raise UsageError(
            "TensorFlow cannot apply this model's tokenizer, with its added tokens or its own "
            "rules. Give meshrun files to read, and export with --format=huggingface."
        )
    if not isinstance(ours, vocabulary.SentencePieces):
        return seqio.ByteVocabulary(ours.extra_ids)
    file = _as_file(Blob(ours.model_for_mesh_tf))
    return seqio.SentencePieceVocabulary(file.name, ours.extra_ids)


@functools.cache
def _as_file(model: Blob) -> Any:
    """Writes a model to a temporary file, since seqio opens one lazily, by its path."""
    file = tempfile.NamedTemporaryFile(suffix=".model")  # noqa: SIM115  It lasts for the process.
    file.write(model.content)
    file.flush()
    return file
