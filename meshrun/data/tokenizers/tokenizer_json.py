"""Hugging Face's tokenizer.json: as a vocabulary, and converted to and from SentencePiece."""

import base64
import copy
import functools
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from sentencepiece import sentencepiece_model_pb2

from meshrun.data.tokenizers import token_ids, verbatim
from meshrun.data.tokenizers.token_ids import EOS, PAD, SENTINEL, SPECIAL_TOKENS, before_eos
from meshrun.data.tokenizers.verbatim import steps_of
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.job.spec import Blob, VocabularySpec
from meshrun.job.special_ids import T5_IDS, SpecialIds

Description = dict[str, Any]  # The parsed file.
_Model = sentencepiece_model_pb2.ModelProto
_SPACE = verbatim.SPACE
_METASPACE = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "always", "split": True}
_SENTINEL_AFTER_TEXT = re.compile(rf"(?<=\S)(?={SENTINEL.pattern})")


class JsonTokenizer:
    """A vocabulary that the `tokenizers` library applies, as in Transformers."""

    extra_ids = 0  # Its sentinels need not come last.

    def __init__(self, content: bytes, special_ids: SpecialIds = T5_IDS) -> None:
        import tokenizers  # Most vocabularies do without it.

        self.spec: VocabularySpec | None = VocabularySpec(None, 0, Blob(content), (), special_ids)
        self.identity = f"{hashlib.sha256(content).hexdigest()}{special_ids.moves or ''}"
        # It checks the ids, too.
        unknown = special_names(json.loads(content), special_ids)["unk_token"]
        self._special_ids = special_ids
        self._tokenizer = tokenizers.Tokenizer.from_str(content.decode())
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.is_byte_level = isinstance(self._tokenizer.decoder, tokenizers.decoders.ByteLevel)
        by_id = {number: name for name, number in self._tokenizer.get_vocab().items()}
        self.size: int = max(by_id) + 1
        self.pieces = [by_id.get(own, "") for own in special_ids.to_own(range(self.size))]
        # mT5 has its sentinels among its pieces, each with its space.
        self.sentinels = token_ids.sentinel_ids(lambda s: self.id_of(s) or self.id_of(_SPACE + s))
        self.unk_id: int = self.id_of(unknown) or -1
        framed = self._tokenizer.encode("a")
        frame = special_ids.to_mesh_tf(framed.ids)
        of_text = [at for at, source in enumerate(framed.sequence_ids) if source == 0] or [0, -2]
        self.bos_ids, self._ending = frame[: of_text[0]], frame[of_text[-1] + 1 :]

    def id_of(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return self._special_ids.moves.get(found, found) if found is not None else None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if self._ending not in ([], [EOS]) or {PAD, EOS}.intersection(self.bos_ids):
            frame = self._special_ids.to_own([*self.bos_ids, *self._ending])
            raise UsageError(
                f"The tokenizer puts the ids {frame} around a text, and meshrun adds only a start "
                f"token of its own and EOS, id {self._special_ids.eos}. Name another with "
                "--vocabulary."
            )
        rows = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        found = (self._special_ids.to_mesh_tf(row.ids) for row in rows)
        return [
            self.bos_ids + (self._without_padding(text, ids) if PAD in ids else ids)
            for text, ids in zip(texts, found, strict=True)
        ]

    def _without_padding(self, text: str, ids: list[int]) -> list[int]:
        """Replaces a typed <pad>, which Mesh-TF would take for the end of the example."""
        if self.unk_id > 0:
            return [token or self.unk_id for token in ids]
        (as_text,) = self._for_plain_text.encode_batch_fast([text], add_special_tokens=False)
        if self._special_ids.pad in as_text.ids:
            raise UsageError(
                f"The tokenizer writes a part of {console.quoted(text, 60)} as "
                f"{self.pieces[PAD]!r}, which is also the model's padding. Take that part out."
            )
        return self._special_ids.to_mesh_tf(as_text.ids)

    @functools.cached_property
    def _for_plain_text(self) -> Any:
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.encode_special_tokens = True
        return tokenizer

    def decode(self, ids: Sequence[int]) -> str:
        known = (token if token < self.size else self.unk_id for token in before_eos(ids))
        written = self._special_ids.to_own(t for t in known if t > PAD and t not in self.bos_ids)
        text: str = self._tokenizer.decode(written, skip_special_tokens=False)
        # As SentencePiece writes sentinels. In code, such a space could matter.
        return text if self.is_byte_level else _SENTINEL_AFTER_TEXT.sub(" ", text)


def as_file(described: Description) -> bytes:
    return json.dumps(described, ensure_ascii=False, separators=(",", ":")).encode()


def names_by_id(described: Description) -> list[str]:
    vocab = described["model"]["vocab"]
    is_unigram = isinstance(vocab, list)
    names = dict(enumerate(p[0] for p in vocab)) if is_unigram else {n: t for t, n in vocab.items()}
    names |= {token["id"]: token["content"] for token in described.get("added_tokens", ())}
    for number in (min(names), max(names)):
        token_ids.check_id(names[number], number)
    return [names.get(number, "") for number in range(max(names) + 1)]


def special_names(described: Description, ids: SpecialIds) -> dict[str, str]:
    names, model = names_by_id(described), described["model"]
    unknown = model.get("unk_token") if model.get("unk_id") is None else names[model["unk_id"]]
    roles = {"pad_token": names[ids.pad], "eos_token": names[ids.eos]}
    return roles | {"unk_token": unknown or "<unk>"}


def can_describe(model_file: bytes) -> bool:
    """Whether `from_sentencepiece` gives a tokenizer that splits text as this model does."""
    model = _Model.FromString(model_file)
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    return bool(
        trainer.model_type == trainer.UNIGRAM
        and not (trainer.byte_fallback or trainer.treat_whitespace_as_suffix)
        and trainer.split_by_whitespace
        and normalizer.add_dummy_prefix
        and normalizer.remove_extra_whitespaces
        and tuple(entry.piece for entry in model.pieces[:3]) == SPECIAL_TOKENS
    )


def from_sentencepiece(model_file: bytes, extra_ids: int) -> Description:
    if not can_describe(model_file):
        raise UsageError(
            "Tokens can be added only to a SentencePiece model like T5's: unigram, split at "
            "spaces, and without byte fallback. Train one that has them as user_defined_symbols."
        )
    model = _Model.FromString(model_file)
    vocab = [[entry.piece, entry.score] for entry in model.pieces]
    vocab += [[token_ids.sentinel(number), 0.0] for number in reversed(range(extra_ids))]
    special = [*range(len(SPECIAL_TOKENS)), *range(len(model.pieces), len(vocab))]
    rules = base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    end = {"SpecialToken": {"id": "</s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "version": "1.0",
        "added_tokens": [_entry(number, vocab[number][0], special=True) for number in special],
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": rules} if rules else None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, _METASPACE],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [first, end],
            "pair": [first, end, second, end],
            "special_tokens": {"</s>": {"id": "</s>", "ids": [EOS], "tokens": ["</s>"]}},
        },
        "decoder": _METASPACE,
        "model": {
            "type": "Unigram",
            "unk_id": token_ids.UNKNOWN,
            "vocab": vocab,
            "byte_fallback": False,
        },
    }


def to_sentencepiece(described: Description, count: int, keeps_spaces: bool = False) -> bytes:
    """Returns a model of the first `count` pieces, faithful if `is_like_sentencepiece`."""
    model = _Model()
    kinds = model.SentencePiece
    for number, (piece, score) in enumerate(described["model"]["vocab"][:count]):
        kind = {PAD: kinds.CONTROL, EOS: kinds.CONTROL, token_ids.UNKNOWN: kinds.UNKNOWN}.get(
            number
        )
        if SENTINEL.fullmatch(piece.removeprefix(_SPACE)):
            piece, kind = _SPACE + piece.removeprefix(_SPACE), kinds.USER_DEFINED  # As in seqio.
        model.pieces.add(piece=piece, score=score, type=kind or kinds.NORMAL)
    if keeps_spaces:
        model.normalizer_spec.remove_extra_whitespaces = False
    trainer = model.trainer_spec
    trainer.pad_id, trainer.eos_id, trainer.unk_id, trainer.bos_id = PAD, EOS, token_ids.UNKNOWN, -1
    for step in steps_of(described["normalizer"], "normalizers"):
        if step["type"] == "Precompiled":
            rules = base64.b64decode(step["precompiled_charsmap"])
            model.normalizer_spec.precompiled_charsmap = rules
    return bytes(model.SerializeToString())


def is_like_sentencepiece(described: Description, may_lack_rules: bool = False) -> bool:
    """Whether it has T5's steps, and cuts nothing but the special tokens out of a text."""
    model = described["model"]
    if not isinstance(model["vocab"], list) or model.get("byte_fallback"):
        return False
    normalizers = [
        step["type"]
        for step in steps_of(described.get("normalizer"), "normalizers")
        if not verbatim.only_tidies_spaces(step)
    ]
    *splits, last = steps_of(described.get("pre_tokenizer"), "pretokenizers") or [{"type": None}]
    names = names_by_id(described)
    return (
        (normalizers == ["Precompiled"] or (may_lack_rules and not normalizers))
        and splits in ([], [{"type": "WhitespaceSplit"}])
        and last["type"] == "Metaspace"
        and last.get("add_prefix_space", True)
        and last.get("prepend_scheme") != "never"
        and (tuple(names[:3]), model.get("unk_id")) == (SPECIAL_TOKENS, token_ids.UNKNOWN)
        and len(names) == len(model["vocab"])
        and all(
            token["content"] in SPECIAL_TOKENS
            or SENTINEL.fullmatch(token["content"].removeprefix(_SPACE))
            for token in described.get("added_tokens", ())
        )
    )


def sentinels_if_usual(described: Description) -> int | None:
    """Returns the number of extra ids, or None unless it is just SentencePiece with those."""
    if not is_like_sentencepiece(described):
        return None
    names = names_by_id(described)
    count = sum(bool(SENTINEL.fullmatch(name)) for name in names)
    usual = [token_ids.sentinel(number) for number in reversed(range(count))]
    return count if names[len(names) - count :] == usual else None


def with_entries(described: Description, entries: Sequence[dict[str, Any]]) -> Description:
    """Returns the tokenizer with these entries among its `added_tokens`."""
    by_id = {token["id"]: token for token in [*entries, *described["added_tokens"]]}
    return described | {"added_tokens": [by_id[number] for number in sorted(by_id)]}


def with_tokens(
    described: Description, tokens: Sequence[str], keeps_spaces: bool = False
) -> Description:
    """Returns the tokenizer with these tokens at the next ids, such that text decodes as it was.

    Transformers' `add_tokens` cuts a text at each token, and what follows gains a space. So a token
    becomes one more piece instead. Only a longer token that has white space, or that the normalizer
    would change, is still cut out.
    """
    import tokenizers

    normalizer = tokenizers.Tokenizer.from_str(as_file(described).decode()).normalizer
    described = copy.deepcopy(described)
    names, vocab = names_by_id(described), described["model"]["vocab"]
    has_pieces = verbatim.is_possible(described)
    if has_pieces:  # A piece's id is its place. The earlier added tokens are cut out before this.
        least = min(score for _, score in vocab)
        vocab += [[name, least] for name in names[len(vocab) :]]
    kept = []
    for number, token in enumerate(tokens, len(names)):
        is_normal = normalizer is None or normalizer.normalize_str(token) == token
        if has_pieces:
            vocab.append([token, 0.0])
        if has_pieces and is_normal and not re.search(r"\s", token):
            continue
        if has_pieces and len(token) == 1:
            kept.append(token)
        else:
            described.setdefault("added_tokens", []).append(_entry(number, token, special=False))
    if has_pieces and any(token[-1].isspace() for token in tokens):
        described["decoder"] = verbatim.decoder()
    return verbatim.with_verbatim_text(described, kept) if kept or keeps_spaces else described


def _entry(number: int, content: str, special: bool) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": content, **flags, "special": special}
