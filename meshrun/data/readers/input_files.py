"""The rows that predict, score and eval read: from tables, or from lines of text."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from meshrun.data.readers import dataset_folders, line_records, plausibility, text_lines
from meshrun.data.readers.formats.formats import has_table_name
from meshrun.data.readers.lines import read_lines, refuse_long
from meshrun.data.readers.pairs import ExampleReader
from meshrun.data.readers.read_options import ReadOptions
from meshrun.data.readers.record import Record
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.settings import Settings


class InputFiles:
    """The files of one path or pattern. Iterating reads them, a row at a time."""

    def __init__(self, pattern: str, options: ReadOptions, needs_target: bool) -> None:
        self.pattern = pattern
        self._options, self._needs_target = options, needs_target
        # No split is the natural one to predict from.
        self._split = dataset_folders.VALIDATION if needs_target else None
        self.paths = paths_of(pattern, self._split)
        if self.is_table(pattern):
            refuse_piped_table(pattern)
        self._template = options.template("input")
        plain = [path for path in self.paths if not self.is_table(path)]
        self._line_field = line_records.input_field(plain[0], options) if plain else "input"

    def is_table(self, path: str) -> bool:
        """Whether the file is read as a table, as any is if the flags describe one."""
        if self._options.delimiter == "" and not self._needs_target:
            return False
        return self._needs_target or self._options.describes_a_table or has_table_name(path)

    def reader(self, most_rows: int | None = None) -> ExampleReader:
        return ExampleReader(self._options, most_rows, self._needs_target)

    def __iter__(self) -> Iterator[Record]:
        return self._announce(must_be_plausible=False)

    def to_measure_on(self) -> Iterator[Record]:
        """Returns the rows for metrics, which stop at implausible data. Scoring accepts any."""
        return self._announce(must_be_plausible=True)

    def _announce(self, must_be_plausible: bool) -> Iterator[Record]:
        """Yields the rows. Says how they are read once that is known, and the rest at their end."""
        dataset_folders.announce_split(self.pattern, self._split)
        reader = self.reader()
        records = self.records(reader)
        if must_be_plausible:
            records = plausibility.check(records, self.pattern, reader)
        first = next(records, None)
        said = reader.remarks.merged()
        for note in said:
            note.show()
        if first is not None:
            if not self._needs_target and (self._template or self.is_table(self.paths[0])):
                console.status(f"  first: {console.quoted(first.input)}")
            yield first
            yield from records
        for note in reader.notes:
            if note not in said:
                note.show()
        if self._needs_target and first is None:
            raise UsageError(f"No examples in {self.pattern}. Check the file.")

    def records(self, reader: ExampleReader) -> Iterator[Record]:
        """Yields the rows, and leaves it to the caller to show the reader's remarks."""
        for path in self.paths:
            if self.is_table(path):
                yield from reader.records(path)
            else:
                yield from line_records.read(
                    path, reader.lines(path), self._options, reader.remarks
                )

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yields the cells of the tables' rows, and one blank row for each file of lines."""
        for path in self.paths:
            if self.is_table(path):
                yield from (record.columns for record in self.reader().records(path))
            else:
                yield {self._line_field: ""}

    def column_names(self) -> list[str]:
        """Returns the columns of all rows, since JSON objects and a pattern's files may differ."""
        return list(dict.fromkeys(name for row in self.rows() for name in row))


def refuse_piped_table(pattern: str) -> None:
    if pattern == text_lines.STANDARD_INPUT:
        raise UsageError("A table is read twice, so it cannot be standard input. Name a file.")


def line_record(text: str) -> Record:
    return Record(text, "", {"input": text})


def lines_of(pattern: str, encoding: str | None) -> Iterator[str]:
    """Yields the files' whole lines, whatever the files are called."""
    for path in paths_of(pattern):
        lines = read_lines(path, encoding, console.notice)
        yield from (line.text for line in refuse_long(line_records.place_of(path), lines))


def pairs_of(pattern: str, settings: Settings) -> Iterator[tuple[str, str]]:
    records = InputFiles(pattern, ReadOptions.of(settings), needs_target=True)
    return ((record.input, record.target) for record in records.to_measure_on())


def paths_of(pattern: str, split: str | None = None) -> list[str]:
    return [pattern] if pattern == text_lines.STANDARD_INPUT else text_lines.expand(pattern, split)


class SeveralInputs:
    def __init__(self, patterns: Sequence[str], options: ReadOptions, needs_target: bool) -> None:
        self._parts = [InputFiles(pattern, options, needs_target) for pattern in patterns]
        self.paths = [path for part in self._parts for path in part.paths]

    def __iter__(self) -> Iterator[Record]:
        return itertools.chain.from_iterable(self._parts)

    def rows(self) -> Iterator[dict[str, Any]]:
        return itertools.chain.from_iterable(part.rows() for part in self._parts)

    def column_names(self) -> list[str]:
        return list(dict.fromkeys(name for part in self._parts for name in part.column_names()))
