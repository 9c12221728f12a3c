"""Reads the start of each file, to find mistakes before the slow part of a run."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from meshrun.data.objectives import objectives
from meshrun.data.readers import text_lines
from meshrun.data.readers.formats import formats
from meshrun.data.readers.input_files import InputFiles
from meshrun.data.readers.lines import read_lines
from meshrun.data.readers.pairs import ExampleReader
from meshrun.data.readers.read_options import ReadOptions
from meshrun.errors import UsageError
from meshrun.settings import Request, Settings

_SAMPLE_LINES, _SAMPLE_ROWS, _SAMPLE_FILES = 1000, 200, 8


def known_templates(patterns: Sequence[str], settings: Settings) -> dict[str, Any]:
    """Returns the settings for training files of a well-known shape, where flags name no input."""
    names_input = settings.data.input_column or settings.model.input_template is not None
    if names_input or settings.launch.lenient_reading:
        return {}
    options = ReadOptions.of(settings)
    for pattern in filter(text_lines.STANDARD_INPUT.__ne__, patterns):
        for path in text_lines.expand(pattern)[:_SAMPLE_FILES]:
            with contextlib.suppress(UsageError):  # Reading the file will name its problem.
                if found := ExampleReader(options, _SAMPLE_LINES).known_templates(path):
                    return {f"{side}_template": template for side, template in found.items()}
    return {}


def with_known_templates(patterns: Sequence[str], settings: Settings) -> Settings:
    return settings.updated(**known_templates(patterns, settings))


def check_files(patterns: Sequence[str], settings: Settings, are_pairs: bool) -> None:
    """Checks that the files exist and, if they hold pairs, that their first rows can be read."""
    for pattern in patterns:
        if are_pairs:
            _check_tables(pattern, settings, needs_target=True)
        elif pattern != text_lines.STANDARD_INPUT:
            text_lines.expand(pattern)


def check_files_for_use(request: Request, settings: Settings) -> None:
    """Checks the files of a command that uses a model. Without pairs, the first has inputs."""
    mode, patterns, reads_pairs = request.mode, request.data_files, request.reads_pairs
    is_text = mode == "eval" and objectives.chosen(settings).reads_text
    check_files(patterns, settings, reads_pairs and not is_text)
    if patterns and not reads_pairs:
        _check_tables(patterns[0], settings, needs_target=False)
    for pattern in patterns if mode == "embed" else ():
        files = InputFiles(pattern, ReadOptions.of(settings), needs_target=False)
        for path in filter(files.is_table, files.paths[:_SAMPLE_FILES]):
            ExampleReader(ReadOptions.of(settings)).check_has_one_text(path)


def _check_tables(pattern: str, settings: Settings, needs_target: bool) -> None:
    files = InputFiles(pattern, ReadOptions.of(settings), needs_target)
    for path in filter(files.is_table, files.paths[:_SAMPLE_FILES]):
        try:
            for _ in itertools.islice(files.reader(_SAMPLE_LINES).records(path), _SAMPLE_ROWS):
                pass
        except UsageError:
            if not formats.of(path).is_delimited:
                raise
            lines = read_lines(path, settings.data.encoding)
            if not any('"' in line.text for line in itertools.islice(lines, _SAMPLE_LINES)):
                raise
            # Whether quotation marks are text is settled by the whole file, which takes longer.
            next(files.reader().records(path), None)
