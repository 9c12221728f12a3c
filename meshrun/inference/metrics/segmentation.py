"""Splits text of any script into the words and sentences that metrics count."""

import functools
import re
import string
from collections.abc import Iterable
from typing import Any

# The scripts that put no spaces between words. Each of their characters counts as a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = r"\p{L}\p{M}\p{N}"
_CHARACTER = rf"[[{_UNSPACED}]&&[{_LETTER}]]\p{{M}}*"
_UNSPACED_SHARE = 0.2  # Of the words. Below it, they are names quoted in another language.
_CHINESE_SHARE = 0.9  # Of those characters. Japanese is about half kana.
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ABBREVIATIONS = (
    "Mr|Mrs|Ms|Dr|Prof|St|Mt|Ft|Jr|Sr|Gen|Gov|Sen|Rep|Rev|Lt|Col|Sgt|Capt|Inc|Corp|Co|Ltd|vs|al|cf"
    "|Fig|Jan|Feb|Aug|Sept|Oct|Nov|Dec"
)
_CLOSING = r"""["'\p{Pe}\p{Pf}\p{Pi}]*"""
_SENTENCE_END = (
    # A period ends no sentence after an abbreviation, an initial, or the last letter of "U.S".
    rf"(?:(?<!\b(?i:{_ABBREVIATIONS})|(?:^|[\s(])\p{{Lu}}|\p{{L}}\.\p{{L}})\."
    rf"|[\p{{Sentence_Terminal}}--[.]]){_CLOSING}(?=\s)"
    # Chinese and Japanese put no space after theirs.
    r"|[\u3002\uff01\uff1f]+[\p{Pe}\p{Pf}]*"
    rf"|(?<=[{_UNSPACED}])[!?]+[\p{{Pe}}\p{{Pf}}]*"
)


def words(text: str) -> list[str]:
    """Returns ROUGE's words. On ASCII they equal rouge_score's, which drops other characters."""
    return list(_pattern(rf"{_CHARACTER}|[[{_LETTER}]--[{_UNSPACED}]]+").findall(text.lower()))


def answer_words(text: str, by_character: bool) -> list[str]:
    """Returns SQuAD's words, without case, punctuation or English articles.

    `by_character` is for unspaced scripts, and drops their punctuation too, as MLQA does.
    """
    text = text.lower().translate(_NO_PUNCTUATION)
    if by_character:
        text = _pattern(_CHARACTER).sub(r" \g<0> ", _pattern(r"\p{P}").sub("", text))
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def sentences(text: str) -> list[str]:
    """Splits a text at line breaks and at the punctuation that ends a sentence."""
    lines = _pattern(_SENTENCE_END).sub("\\g<0>\n", text).split("\n")
    return [line.strip() for line in lines if line.strip()]


@functools.cache
def continues_a_word(character: str) -> bool:
    """Returns whether a word goes on through this character. In unspaced scripts, none does."""
    return bool(_pattern(rf"[[{_LETTER}]--[{_UNSPACED}]]").match(character))


def has_unspaced(text: str) -> bool:
    return bool(_pattern(_CHARACTER).search(text))


def is_unspaced(text: str) -> bool:
    """Returns whether much of the text is in a script that puts no spaces between words."""
    characters = len(_pattern(_CHARACTER).findall(text))
    return bool(characters) and characters > _UNSPACED_SHARE * len(words(text))


def bleu_tokenizer(references: Iterable[str]) -> str:
    """Returns the name of the sacrebleu tokenizer that suits these texts."""
    text = " ".join(references)
    if not is_unspaced(text):
        return "13a"
    chinese, characters = (len(_pattern(one).findall(text)) for one in (r"\p{Han}", _CHARACTER))
    return "zh" if chinese > _CHINESE_SHARE * characters else "char"


def graphemes(text: str) -> list[str]:
    """Returns the characters, each with its combining marks."""
    return list(_pattern(r"\X").findall(text))


@functools.cache
def _pattern(text: str) -> Any:
    import regex  # Python's own module knows nothing of scripts.

    return regex.compile(text, regex.VERSION1)
