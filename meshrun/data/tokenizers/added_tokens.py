"""Makes a vocabulary with more tokens, after all that it has."""

import json
import re
from collections.abc import Sequence

from meshrun.data.tokenizers import tokenizer_json, verbatim
from meshrun.data.tokenizers.round_trip import SPACES
from meshrun.data.tokenizers.vocabulary import Bytes, Vocabulary, from_spec
from meshrun.errors import UsageError
from meshrun.job.spec import AddedToken, Blob, VocabularySpec

_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}


def parse(typed: Sequence[str]) -> list[str]:
    """Returns the tokens of --add_tokens. A backslash that begins no escape stands for itself."""
    tokens = [re.sub(r"\\([ntr\\])", lambda match: _ESCAPES[match[1]], text) for text in typed]
    for token in tokens:
        if token == " " or "▁" in token:
            raise UsageError(
                f"--add_tokens cannot add {token!r}: a single space, written ▁, is already part "
                "of the word after it. Leave it out."
            )
    return list(dict.fromkeys(tokens))


def lacking(vocabulary: Vocabulary, tokens: Sequence[str]) -> list[str]:
    if vocabulary.spec is None:
        raise UsageError(
            "--add_tokens needs a SentencePiece, byte or Hugging Face vocabulary. "
            "Add them in the code that makes this one."
        )
    return [token for token in tokens if vocabulary.id_of(token) is None]


def with_tokens(vocabulary: Vocabulary, tokens: Sequence[str]) -> Vocabulary:
    """Returns the vocabulary with these tokens, which is the same one if it has them all."""
    spec, new = vocabulary.spec, lacking(vocabulary, tokens)
    if not (spec and new):
        return vocabulary
    if spec.tokenizer or spec.sentencepiece:
        return _with_tokens(spec, new, keeps_spaces=False)
    added = (AddedToken(number, text) for number, text in enumerate(new, vocabulary.size))
    return Bytes(spec.extra_ids, (*spec.added, *added))


def can_be_completed(vocabulary: Vocabulary) -> bool:
    spec = vocabulary.spec
    if spec and spec.tokenizer:
        return verbatim.is_possible(json.loads(spec.tokenizer.content))
    model = spec.sentencepiece if spec else None
    return bool(model and tokenizer_json.can_describe(model.content))


def with_lost_text(vocabulary: Vocabulary, lost: Sequence[str]) -> Vocabulary:
    """Returns a vocabulary that keeps what `round_trip` found lost. Runs of spaces need no id."""
    assert vocabulary.spec is not None
    new = lacking(vocabulary, [part for part in lost if part != SPACES])
    return _with_tokens(vocabulary.spec, new, keeps_spaces=SPACES in lost)


def _with_tokens(spec: VocabularySpec, tokens: Sequence[str], keeps_spaces: bool) -> Vocabulary:
    if spec.tokenizer:
        described = json.loads(spec.tokenizer.content)
    else:
        assert spec.sentencepiece is not None
        described = tokenizer_json.from_sentencepiece(spec.sentencepiece.content, spec.extra_ids)
    content = tokenizer_json.as_file(tokenizer_json.with_tokens(described, tokens, keeps_spaces))
    return from_spec(VocabularySpec(None, 0, Blob(content), special_ids=spec.special_ids))


def extends(longer: Vocabulary, shorter: Vocabulary) -> bool:
    """Whether `longer` is `shorter` with tokens added."""
    is_same_kind = isinstance(longer, Bytes) == isinstance(shorter, Bytes)
    if not (is_same_kind and longer.spec and shorter.spec and has_added_tokens(longer)):
        return False
    start = longer.pieces[: len(shorter.pieces)]
    return start == shorter.pieces and longer.identity != shorter.identity


def has_added_tokens(vocabulary: Vocabulary) -> bool:
    spec = vocabulary.spec
    return bool(spec and (spec.tokenizer or (spec.added and vocabulary.pieces)))
