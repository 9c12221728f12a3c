"""A quick look at the start of each file, for the mistakes that it can already show."""

import itertools
from collections.abc import Sequence

from meshrun.data import text_lines
from meshrun.data.pairs import ExampleReader, ReadOptions
from meshrun.errors import UsageError
from meshrun.settings import Settings

_SAMPLE_LINES, _SAMPLE_FILES = 1000, 8


def check_files(patterns: Sequence[str], settings: Settings, are_pairs: bool) -> None:
    for pattern in patterns:
        if pattern != text_lines.STANDARD_INPUT:
            paths = text_lines.expand(pattern)
            for path in paths[:_SAMPLE_FILES] if are_pairs else ():
                _check_columns(path, ReadOptions.of(settings))


def _check_columns(path: str, options: ReadOptions) -> None:
    try:
        next(ExampleReader(options, _SAMPLE_LINES).pairs(path), None)
    except UsageError:
        sample = itertools.islice(text_lines.read_lines(path, options.encoding), _SAMPLE_LINES)
        if not any('"' in line.text for line in sample):
            raise
        # Whether quotation marks are text is settled by the whole file, which takes longer.
        next(ExampleReader(options).pairs(path), None)
