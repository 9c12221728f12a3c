"""Refuses a text that is too long to tokenize, which takes 200 bytes for each character."""

from collections.abc import Iterator

from meshrun.data.readers.columns.columns import BadRowError
from meshrun.data.readers.text_lines import Line
from meshrun.errors import UsageError

CHARACTERS = 2**20
TOO_LONG = f"is longer than {CHARACTERS:,} characters, the limit"


def check_row(*texts: str) -> None:
    if max(map(len, texts)) > CHARACTERS:
        raise BadRowError(f"the text {TOO_LONG}", "Split it into several rows")


def short(path: str, lines: Iterator[Line]) -> Iterator[Line]:
    for line in lines:
        if len(line.text) > CHARACTERS:
            raise UsageError(f"{path}:{line.number}: the line {TOO_LONG}. Split it into several.")
        yield line
