"""Finds the files that a pattern names, and streams the lines of one, whatever its line ends."""

import hashlib
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from meshrun.data.readers import charsets, compression, dataset_folders, limits
from meshrun.data.readers.formats import columnar
from meshrun.errors import UsageError
from meshrun.io import storage

STANDARD_INPUT = compression.STANDARD_INPUT


class Line(NamedTuple):
    number: int
    text: str


def expand(patterns: str | Sequence[str], split: str | None = dataset_folders.TRAIN) -> list[str]:
    """The files that paths or glob patterns name, in a fixed order.

    Of a data set's folder, they are the files of `split`.
    """
    paths = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if storage.is_file(pattern):  # Even if its name looks like a pattern.
            paths.append(pattern)
            continue
        if storage.is_folder(pattern):
            paths += dataset_folders.files_of(pattern, split)
            continue
        matches = storage.files_matching(pattern)
        if not matches:
            raise UsageError(f"No file matches {pattern}. Check the path.")
        paths += matches
    return paths


def content_id(paths: Sequence[str]) -> str:
    """Equal for files with the same bytes, wherever they lie."""
    infos = filter(None, map(columnar.info_beside, paths))  # They may hold the class names.
    return hashlib.sha256(b"".join(map(storage.digest, [*paths, *infos]))).hexdigest()


def read_lines(
    path: str, encoding: str | None = None, note: Callable[[str], None] = lambda _: None
) -> Iterator[Line]:
    """Every line, blank ones included, without its line end."""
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
    """A line that is too long comes as soon as it is, without its end."""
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
