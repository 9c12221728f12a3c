"""Recognizes CoNLL files, whose lines look like pairs and are only the words of sentences."""

import re

from meshrun.data.readers import limits
from meshrun.data.readers.formats.table import Source

_SUFFIXES = (".conll", ".conllu", ".conllx", ".iob", ".iob2", ".bio")
_COMMENT = re.compile(r"# |-DOCSTART-")
_TAGGED_WORD = re.compile(r"(?:\S+[ \t]+){1,4}(O|[BIESLU]-[\w.-]+)")
_CONLL_U = re.compile(r"\d+([-.]\d+)?(\t[^\t]+){9}")


def refuse(source: Source) -> None:
    """Stops at such a file, unless a flag names one of its columns."""
    options = source.options
    if options.input_column or options.target_column:
        return
    if source.has_suffix(*_SUFFIXES) or _has_tagged_words(source):
        options.doubt(
            f"{source.path} is in CoNLL's format: a word and its tags on each line, and a blank "
            "line after each sentence. Make a table with a row for each sentence, and its tags as "
            "text. If each line is an example, give --input_column and --target_column."
        )


def _has_tagged_words(source: Source) -> bool:
    sample = limits.sample_of((line.text.strip() for line in source.lines()), len)
    words = [text for text in sample if text and not _COMMENT.match(text)]
    if words and all(map(_CONLL_U.fullmatch, words)):
        return "" in sample
    tags = [found[1] for text in words if (found := _TAGGED_WORD.fullmatch(text))]
    is_even = len({len(text.split()) for text in words}) == 1
    return is_even and len(tags) == len(words) and "O" in tags and len(set(tags)) > 1
