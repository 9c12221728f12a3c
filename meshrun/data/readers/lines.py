"""Streams the lines of a text file, whatever its compression, encoding and line ends."""

import io
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from meshrun.data.readers import charsets, limits
from meshrun.errors import UsageError


class Line(NamedTuple):
    number: int
    text: str


def read_lines(
    path: str, encoding: str | None = None, note: Callable[[str], None] = lambda _: None
) -> Iterator[Line]:
    """Yields every line, blank ones included, without its line end."""
    for number, text in enumerate(_split(charsets.text_chunks(path, encoding, note)), 1):
        if len(text) > limits.ROW_CHARACTERS:
            raise limits.too_long(f"{path}:{number}", "the line")
        if "\0" in text:
            raise UsageError(f"{path}:{number}: a NUL byte, so this is not text. Remove it.")
        if not text.isascii():
            if charsets.UNDECODED.search(text):
                raise UsageError(
                    f"{path}:{number}: the line is not in {encoding or 'the encoding of the rest'}"
                    ". If the file mixes encodings, save it all as UTF-8; else name its --encoding."
                )
            text = text.removeprefix("\ufeff")  # Joined files have one at each start.
        yield Line(number, text.rstrip("\r"))


def _split(chunks: Iterator[str]) -> Iterator[str]:
    """Yields the lines in some text. One over the limit is yielded unfinished, and is the last."""
    first = next(chunks, "")
    chunks = itertools.chain([first], chunks)
    # Where lines end in LF, a stray CR is text: splitting on it would shift every later line.
    if first.count("\r") > 2 * first.count("\n"):
        chunks = map(io.IncrementalNewlineDecoder(None, translate=True).decode, chunks)
    rest = ""
    for chunk in chunks:
        *lines, last = chunk.split("\n")
        if lines:
            lines[0], rest = rest + lines[0], ""
            yield from lines
        rest += last
        if len(rest) > limits.ROW_CHARACTERS:
            break
    if rest:
        yield rest


def refuse_long(path: str, lines: Iterator[Line]) -> Iterator[Line]:
    """Yields the lines, and stops at one that is too long to tokenize."""
    for line in lines:
        if len(line.text) > limits.TEXT_CHARACTERS:
            raise limits.text_too_long(f"{path}:{line.number}: the line")
        yield line
