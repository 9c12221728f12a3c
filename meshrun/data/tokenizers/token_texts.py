"""The text that each token adds to a prediction."""

import functools
from collections.abc import Callable

from meshrun.data.tokenizers.token_ids import EOS, PAD, SPECIAL_TOKENS
from meshrun.data.tokenizers.tokenizer_json import JsonTokenizer
from meshrun.data.tokenizers.vocabulary import BYTE_IDS, Bytes, Vocabulary

Spelling = str | bytes  # Bytes where a token is only a part of a character.
_PARTS_OF_CHARACTERS = range(128, 256)
# Byte-level BPE writes a visible byte as itself, and the others as the characters from 256 on.
_HIDDEN_BYTES = dict(enumerate([*range(33), *range(127, 161), 173], 256))


@functools.lru_cache(maxsize=4)
def spelling_of(vocabulary: Vocabulary) -> Callable[[int], Spelling]:
    """Returns a function from a token to its text. It is decoded between words, for its spaces."""
    (word,) = vocabulary.encode(["a"])
    start = len(vocabulary.decode(word))
    after = len(vocabulary.decode(word * 2)) - start
    known: dict[int | None, Spelling] = {PAD: "", EOS: ""}
    for byte in _PARTS_OF_CHARACTERS:
        is_bytes = isinstance(vocabulary, Bytes)
        token = BYTE_IDS - 256 + byte if is_bytes else vocabulary.id_of(f"<0x{byte:X}>")
        known[token] = bytes([byte])

    def spelling(token: int) -> Spelling:
        if token not in known:
            text = vocabulary.decode([*word, token, *word])
            known[token] = text[start : len(text) - after]
            is_byte_level = isinstance(vocabulary, JsonTokenizer) and vocabulary.is_byte_level
            if is_byte_level and "\N{REPLACEMENT CHARACTER}" in text:
                known[token] = vocabulary.pieces[token].translate(_HIDDEN_BYTES).encode("latin-1")
        return known[token]

    return spelling


def shown(token: int, vocabulary: Vocabulary) -> str:
    """Returns a token for people to read."""
    spelling = SPECIAL_TOKENS[EOS] if token == EOS else spelling_of(vocabulary)(token)
    return spelling if isinstance(spelling, str) else "".join(f"<0x{b:X}>" for b in spelling)


def forms(text: str, vocabulary: Vocabulary) -> set[str]:
    """Returns the text as it was typed and, if that differs, as the vocabulary would write it."""
    (ids,) = vocabulary.encode([text.strip()])
    written = "" if vocabulary.unk_id in ids else vocabulary.decode(ids).strip()
    return {text.strip(), written} - {""}
