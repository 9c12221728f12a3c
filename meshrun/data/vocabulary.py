"""SentencePiece and byte vocabularies, with the ids that seqio gives."""

import functools
import hashlib
import os
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from meshrun.errors import UsageError
from meshrun.job import Blob, VocabularySpec

PAD, EOS = 0, 1
_BYTE_OFFSET = 3  # After padding, EOS and unknown.


class Vocabulary(Protocol):
    size: int  # With the extra ids, which come last.
    extra_ids: int
    unk_id: int
    identity: str  # Equal for vocabularies that are known to tokenize alike.
    spec: VocabularySpec | None  # None for a kind that cannot be saved.

    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    def decode(self, ids: Sequence[int]) -> str:
        """The text up to the first EOS."""


class SentencePieces:
    def __init__(self, model_file: bytes, extra_ids: int) -> None:
        self.spec: VocabularySpec | None = VocabularySpec(Blob(model_file), extra_ids)
        model = sentencepiece_model_pb2.ModelProto.FromString(model_file)
        self.pieces = [entry.piece for entry in model.pieces]
        for number in reversed(range(extra_ids)):  # The first sentinel is the last id.
            kind = model.SentencePiece.USER_DEFINED
            model.pieces.add(piece=f"▁<extra_id_{number}>", score=0.0, type=kind)
        self.model_with_extra_ids: bytes = model.SerializeToString()
        self._tokenizer = sentencepiece.SentencePieceProcessor()
        self._tokenizer.LoadFromSerializedProto(self.model_with_extra_ids)
        self.size = len(model.pieces)
        self.extra_ids = extra_ids
        self.unk_id: int = self._tokenizer.unk_id()
        self.identity = hashlib.sha256(self.model_with_extra_ids).hexdigest()
        check_special_ids(self._tokenizer.pad_id(), self._tokenizer.eos_id())

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return list(self._tokenizer.encode(list(texts), num_threads=os.cpu_count()))

    def decode(self, ids: Sequence[int]) -> str:
        # The model's table is rounded up, so it can give ids that stand for nothing.
        known = [token if token < self.size else self.unk_id for token in before_eos(ids)]
        return str(self._tokenizer.decode_ids(known))


class Bytes:
    def __init__(self, extra_ids: int = 0) -> None:
        self.spec: VocabularySpec | None = VocabularySpec(None, extra_ids)
        self.size = _BYTE_OFFSET + 256 + extra_ids
        self.extra_ids = extra_ids
        self.unk_id = 2
        self.identity = f"bytes+{extra_ids}"

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[byte + _BYTE_OFFSET for byte in text.encode()] for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        values = (token - _BYTE_OFFSET for token in before_eos(ids))
        return bytes(value for value in values if 0 <= value < 256).decode(errors="ignore")


class Vocabularies(NamedTuple):
    inputs: Vocabulary
    targets: Vocabulary

    @classmethod
    def shared(cls, vocabulary: Vocabulary) -> "Vocabularies":
        return cls(vocabulary, vocabulary)

    @property
    def is_shared(self) -> bool:
        return self.inputs.identity == self.targets.identity

    @property
    def specs(self) -> tuple[VocabularySpec, VocabularySpec] | None:
        inputs, targets = self.inputs.spec, self.targets.spec
        return (inputs, targets) if inputs and targets else None

    def tokenize_like(self, other: "Vocabularies") -> bool:
        """Sentinels come after the pieces, so their number does not change how text is split."""

        def pieces(vocabulary: Vocabulary) -> object:
            return getattr(vocabulary, "pieces", type(vocabulary))

        return list(map(pieces, self)) == list(map(pieces, other))


@functools.lru_cache(maxsize=4)
def from_spec(spec: VocabularySpec) -> Vocabulary:
    if spec.sentencepiece is None:
        return Bytes(spec.extra_ids)
    return SentencePieces(spec.sentencepiece.content, spec.extra_ids)


def check_special_ids(pad: int | None, eos: int | None) -> None:
    if (pad, eos) != (PAD, EOS):
        raise UsageError(
            f"The vocabulary has pad id {pad} and EOS id {eos}, but Mesh-TF's models "
            "need 0 and 1. Train it with --pad_id=0 --eos_id=1 --unk_id=2 --bos_id=-1."
        )


def before_eos(ids: Sequence[int]) -> list[int]:
    tokens = [int(token) for token in ids]
    return tokens[: tokens.index(EOS)] if EOS in tokens else tokens
