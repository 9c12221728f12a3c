"""SentencePiece and byte vocabularies. They give seqio's ids, except for typed special tokens."""

import functools
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from meshrun.data.tokenizers import token_ids
from meshrun.data.tokenizers.token_ids import EOS, PAD, SENTINEL, SPECIAL_TOKENS, before_eos
from meshrun.data.tokenizers.tokenizer_json import JsonTokenizer
from meshrun.errors import UsageError
from meshrun.job.spec import AddedToken, Blob, VocabularySpec
from meshrun.job.special_ids import T5_IDS, SpecialIds

_BYTE_OFFSET = 3  # After padding, EOS and unknown.
BYTE_IDS = _BYTE_OFFSET + 256
# Part of each identity, so that tokens which were cached under other rules are not used.
_RULES = "typed special tokens"


class Vocabulary(Protocol):
    """Its ids are Mesh-TF's, with 0 for padding and 1 for EOS, whatever the model's own are."""

    size: int  # With the extra ids and the added tokens.
    extra_ids: int
    sentinels: list[int]  # The ids of the first, the second, and so on.
    pieces: list[str]  # What decides how ordinary text is split.
    unk_id: int
    bos_ids: list[int]  # What `encode` puts before every text, and `decode` leaves out.
    identity: str  # Equal for vocabularies that are known to tokenize alike.
    spec: VocabularySpec | None  # None for a kind that cannot be saved.

    def __hash__(self) -> int: ...

    def id_of(self, token: str) -> int | None: ...

    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text up to the first EOS."""


class SentencePieces:
    def __init__(self, model_file: bytes, extra_ids: int, special_ids: SpecialIds = T5_IDS) -> None:
        token_ids.check_extra_ids(extra_ids)
        self.spec: VocabularySpec | None = VocabularySpec(
            Blob(model_file), extra_ids, special_ids=special_ids
        )
        self.model_file = model_file
        self.model_for_mesh_tf = _renumbered(model_file, special_ids)
        model = sentencepiece_model_pb2.ModelProto.FromString(self.model_for_mesh_tf)
        self.bos_ids: list[int] = []
        self.pieces = [entry.piece for entry in model.pieces]
        for number in reversed(range(extra_ids)):  # The first sentinel is the last id.
            kind = model.SentencePiece.USER_DEFINED
            model.pieces.add(piece=f"▁{token_ids.sentinel(number)}", score=0.0, type=kind)
        self.model_with_extra_ids: bytes = model.SerializeToString()
        self._tokenizer = sentencepiece.SentencePieceProcessor()
        self._tokenizer.LoadFromSerializedProto(self.model_with_extra_ids)
        self.size = len(model.pieces)
        self.extra_ids = extra_ids
        self.unk_id: int = self._tokenizer.unk_id()
        self.identity = hashlib.sha256(self.model_with_extra_ids + _RULES.encode()).hexdigest()
        check_special_ids(self._tokenizer.pad_id(), self._tokenizer.eos_id())
        # mT5 has its sentinels among its pieces, and Transformers leaves those to SentencePiece.
        self.sentinels = token_ids.sentinel_ids(lambda name: self.id_of(f"▁{name}"))
        self._typed = {token_ids.sentinel(n): self.size - 1 - n for n in range(extra_ids)}
        self._typed |= {"</s>": EOS, "<unk>": self.unk_id}
        self._pattern = re.compile(f"({'|'.join(self._typed)})")

    def id_of(self, token: str) -> int | None:
        found: int = self._tokenizer.piece_to_id(token)
        if found != self.unk_id:
            return found
        return None if token.startswith("▁") else self._typed.get(token)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        plain = functools.partial(self._tokenizer.encode, num_threads=os.cpu_count())
        return _around_tokens(texts, self._pattern, self._typed, plain)

    def decode(self, ids: Sequence[int]) -> str:
        # The model's table is rounded up, so it can give ids that stand for nothing.
        known = [token if token < self.size else self.unk_id for token in before_eos(ids)]
        return str(self._tokenizer.decode_ids(known))


def _renumbered(model_file: bytes, special_ids: SpecialIds) -> bytes:
    """Returns the SentencePiece model with its padding at id 0, and its EOS at 1."""
    if not special_ids.moves:
        return model_file
    own, model = (sentencepiece_model_pb2.ModelProto.FromString(model_file) for _ in range(2))
    for source, place in special_ids.moves.items():
        model.pieces[place].CopyFrom(own.pieces[source])
    model.trainer_spec.pad_piece = model.pieces[PAD].piece  # SentencePiece finds them by name.
    model.trainer_spec.eos_piece = model.pieces[EOS].piece
    return bytes(model.SerializeToString())


class Bytes:
    def __init__(self, extra_ids: int = 0, added: tuple[AddedToken, ...] = ()) -> None:
        token_ids.check_extra_ids(extra_ids)
        for token in added:
            token_ids.check_id(token.text, token.id)
        self.spec: VocabularySpec | None = VocabularySpec(None, extra_ids, added=added)
        self.size = max([BYTE_IDS + extra_ids, *(token.id + 1 for token in added)])
        self.extra_ids = extra_ids
        self.unk_id = token_ids.UNKNOWN
        self.bos_ids: list[int] = []
        self.identity = f"bytes+{extra_ids}{added or ''}"
        # Mesh-TF would take a typed <pad> for the end of the example, so that stays text.
        tokens = sorted((t for t in added if t.id != PAD), key=lambda token: -len(token.text))
        self._ids = {token.text: token.id for token in tokens}
        self._texts = {t.id: t.text.encode() for t in tokens if t.id >= BYTE_IDS}
        self._pattern = re.compile(f"({'|'.join(re.escape(token.text) for token in tokens)})")
        self._spaces = [
            _with_spaces(token) for token in tokens if token != AddedToken(token.id, token.text)
        ]
        last = list(reversed(range(BYTE_IDS, BYTE_IDS + extra_ids)))
        self.sentinels = last or token_ids.sentinel_ids(self._ids.get)
        self.pieces = [
            token.text
            for token in added
            if token.text not in SPECIAL_TOKENS and not SENTINEL.fullmatch(token.text)
        ]

    def id_of(self, token: str) -> int | None:
        content = token.encode()
        return content[0] + _BYTE_OFFSET if len(content) == 1 else self._ids.get(token)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        def plain(parts: Sequence[str]) -> list[list[int]]:
            return [[byte + _BYTE_OFFSET for byte in part.encode()] for part in parts]

        if not self._ids:
            return plain(texts)
        for pattern in self._spaces:
            texts = [pattern.sub(r"\1", text) for text in texts]
        rows = _around_tokens(texts, self._pattern, self._ids, plain)
        # Every text is given an EOS later, and Transformers' ByT5 does not double a typed one.
        return [row[:-1] if row[-1:] == [EOS] else row for row in rows]

    def decode(self, ids: Sequence[int]) -> str:
        parts = (
            bytes([token - _BYTE_OFFSET])
            if _BYTE_OFFSET <= token < BYTE_IDS
            else self._texts.get(token, b"")
            for token in before_eos(ids)
        )
        return b"".join(parts).decode(errors="ignore")


def _with_spaces(token: AddedToken) -> re.Pattern[str]:
    before = r"\s*" if token.takes_space_before else ""
    after = r"\s*" if token.takes_space_after else ""
    return re.compile(f"{before}({re.escape(token.text)}){after}")


def _around_tokens(
    texts: Sequence[str],
    pattern: re.Pattern[str],
    ids: Mapping[str, int],
    plain: Callable[[list[str]], list[list[int]]],
) -> list[list[int]]:
    """Encodes each match as one id, and what lies between as its own text, as Transformers does."""
    split = [pattern.split(text) for text in texts]
    between = iter(plain(list(itertools.chain.from_iterable(parts[::2] for parts in split))))
    rows = []
    for parts in split:
        row = next(between)
        for token in parts[1::2]:
            row += [ids[token], *next(between)]
        rows.append(row)
    return rows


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
        """Whether both split text alike. Sentinels come after the pieces, so they do not count."""

        def pieces(vocabulary: Vocabulary) -> object:
            return (isinstance(vocabulary, Bytes), vocabulary.spec is None, vocabulary.pieces)

        return list(map(pieces, self)) == list(map(pieces, other))


@functools.lru_cache(maxsize=4)
def from_spec(spec: VocabularySpec) -> Vocabulary:
    if spec.tokenizer:
        return JsonTokenizer(spec.tokenizer.content, spec.special_ids)
    if spec.sentencepiece is None:
        return Bytes(spec.extra_ids, spec.added)
    return SentencePieces(spec.sentencepiece.content, spec.extra_ids, spec.special_ids)


def check_special_ids(pad: int | None, eos: int | None) -> None:
    if (pad, eos) != (PAD, EOS):
        raise UsageError(
            f"The vocabulary has pad id {pad} and EOS id {eos}, but Mesh-TF's models "
            "need 0 and 1. Train it with --pad_id=0 --eos_id=1 --unk_id=2 --bos_id=-1."
        )
