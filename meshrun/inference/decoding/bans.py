"""Keeps words out of predictions, however a model might split them into tokens.

A rule bans one token after one ending of the text so far: the token that would complete a word.
Texts are bytes, in reverse, so that the newest is at index 0.
"""

import collections
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshrun.data.tokenizers import Vocabulary, token_texts
from meshrun.data.tokenizers.token_texts import Spelling
from meshrun.inference.metrics import segmentation

_IN_A_WORD = 256  # Added to each byte of a letter or a digit.
_ANYTHING, _NO_WORD = -1, -2  # In a rule's ending.
_NO_TOKEN = 2**31 - 1


class Bans(NamedTuple):
    spellings: Any  # [vocabulary, width]: each token's last bytes.
    lengths: Any  # [vocabulary]: how many it has.
    endings: Any  # [rules, width]
    tokens: Any  # [rules]

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(one.shape for one in self)


@functools.lru_cache(maxsize=4)
def of_words(words: tuple[str, ...], vocabulary: Vocabulary) -> Bans:
    """Returns the rules. Their number and width are rounded up, so that other words fit too."""
    spellings = list(map(_marked, map(token_texts.spelling_of(vocabulary), range(vocabulary.size))))
    banned = {_marked(form) for word in words for form in token_texts.forms(word, vocabulary)}
    rules = list(_rules(banned, spellings))
    width = _power_of_two(max(map(len, banned)), 16)
    table = np.zeros((len(spellings), width), "int32")
    for token, spelling in enumerate(spellings):
        table[token, : len(spelling)] = spelling[::-1][:width]
    endings = np.full((_power_of_two(len(rules), 256), width), _ANYTHING, "int32")
    tokens = np.full(len(endings), _NO_TOKEN, "int32")
    for number, (ending, token) in enumerate(rules):
        endings[number, : len(ending)], tokens[number] = ending[::-1], token
    return Bans(table, np.array(list(map(len, spellings)), "int32"), endings, tokens)


def _marked(spelling: Spelling) -> tuple[int, ...]:
    """Returns the bytes, with those marked that are part of a word."""
    if isinstance(spelling, bytes):
        return tuple(spelling)
    return tuple(
        byte + _IN_A_WORD * segmentation.continues_a_word(character)
        for character in spelling
        for byte in character.encode()
    )


def _plain(marked: tuple[int, ...]) -> bytes:
    return bytes(value % _IN_A_WORD for value in marked)


def _rules(
    words: set[tuple[int, ...]], spellings: list[tuple[int, ...]]
) -> Iterator[tuple[list[int], int]]:
    """Yields an ending and a token for each way in which a token can complete a whole word."""
    whole = set(map(_plain, words))
    before = collections.defaultdict(list)  # By the rest of a word, the endings that lead to it.
    for word in words:
        for cut in range(len(word)):
            start = [_NO_WORD] if word[0] >= _IN_A_WORD else []
            before[_plain(word[cut:])].append([*start, *_plain(word[:cut])])
    for token, marked in enumerate(spellings):
        text = _plain(marked)
        edges = [i for i in range(1, len(text)) if min(marked[i - 1 : i + 1]) < _IN_A_WORD]
        for end in (*edges, len(text)):
            yield from ((ending, token) for ending in before.get(text[:end], ()))
            if any(text[start:end] in whole for start in edges):
                yield [], token


def _power_of_two(count: int, least: int) -> int:
    return 1 << (max(count, least) - 1).bit_length()


def banned_tokens(bans: Bans, tokens: jax.Array, last: jax.Array) -> jax.Array:
    """Returns [rows, rules]: each rule's token where it applies, and elsewhere no valid id.

    `tokens` has each row's sequence up to index `last`.
    """
    rows, back = jnp.arange(len(tokens))[:, None], jnp.arange(bans.endings.shape[-1])
    recent = tokens[rows, jnp.maximum(last[:, None] - back, 0)]  # The start token has no text.
    lengths = bans.lengths.at[recent].get(mode="fill", fill_value=0)
    ends = lengths.cumsum(-1)
    owners = (ends[:, None] <= back[:, None]).sum(-1)  # Of each byte, among the recent tokens.
    within = back - (ends - lengths)[rows, owners]
    text = jnp.where(back < ends[:, -1:], bans.spellings[recent[rows, owners], within], 0)[:, None]
    matches = (bans.endings == _ANYTHING) | (bans.endings == text % _IN_A_WORD)
    matches |= (bans.endings == _NO_WORD) & (text < _IN_A_WORD)
    return jnp.where(matches.all(-1), bans.tokens, _NO_TOKEN)
