"""Reads (input, target) pairs from TSV, CSV and JSON Lines files."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence

from meshrun import console
from meshrun.data import tables
from meshrun.data.text_lines import Line, read_lines
from meshrun.errors import UsageError, suggest
from meshrun.settings import Settings

INPUT_NAMES = ("input", "source", "src", "prompt", "question", "text", "document", "article")
TARGET_NAMES = ("target", "tgt", "output", "completion", "response", "answer", "label", "summary")
_HEADER_WITHIN_ROWS = 10
_SAMPLE_ROWS = 200


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    input_column: str | None = None  # A name, or a number counted from 1.
    target_column: str | None = None
    header: str = "auto"
    quoting: str = "auto"
    encoding: str | None = None
    skip_bad_rows: bool = False

    @classmethod
    def of(cls, settings: Settings) -> "ReadOptions":
        return cls(**{name: getattr(settings, name) for name in vars(cls())})


@dataclasses.dataclass(frozen=True)
class _Columns:
    input: int
    target: int
    width: int
    header: list[str] | None


class ExampleReader:
    """Reads files, and keeps notes of all that it inferred or skipped."""

    def __init__(self, options: ReadOptions, most_lines: int | None = None) -> None:
        self._options = options
        self._most_lines = most_lines
        self._notes: dict[str, None] = {}
        self._bad_rows: list[str] = []
        self.skipped = 0

    @property
    def notes(self) -> list[str]:
        skipped = console.counted(self.skipped, "bad row")
        last = [f"Skipped {skipped}, starting with {self._bad_rows[0]}."] if self.skipped else []
        return [*self._notes, *last]

    def texts(self, path: str) -> Iterator[tuple[str]]:
        return ((line.text.strip(),) for line in self._lines(path) if line.text.strip())

    def pairs(self, path: str) -> Iterator[tuple[str, str]]:
        name = path.lower().removesuffix(".gz")
        if name.endswith((".jsonl", ".ndjson", ".json")):
            return self._json_pairs(path)
        return self._table_pairs(path, is_csv=name.endswith(".csv"))

    def _lines(self, path: str) -> Iterator[Line]:
        lines = read_lines(path, self._options.encoding, self._note)
        return itertools.islice(lines, self._most_lines)

    def _note(self, message: str) -> None:
        self._notes[message] = None

    def _bad_row(self, path: str, number: int, problem: str) -> None:
        if not self._options.skip_bad_rows:
            raise UsageError(f"{path}:{number}: {problem}. Mend it, or use --skip_bad_rows.")
        self.skipped += 1
        self._bad_rows = self._bad_rows or [f"{path}:{number} ({problem})"]

    def _json_pairs(self, path: str) -> Iterator[tuple[str, str]]:
        keys: list[str] = []
        for number, text in self._lines(path):
            if not text.strip():
                continue
            if (not keys and text.strip().startswith("[")) or text.strip() == "{":
                raise UsageError(
                    f"{path} is not JSON Lines. Write one {{...}} object on each line."
                )
            try:
                # Numbers stay as they were written: 1.50 is not the text 1.5.
                record = json.loads(text, parse_int=str, parse_float=str)
            except (json.JSONDecodeError, RecursionError) as error:
                self._bad_row(path, number, f"not valid JSON ({getattr(error, 'msg', error)})")
                continue
            if not isinstance(record, dict):
                self._bad_row(path, number, "not a JSON object")
                continue
            if not keys:
                names = list(record)
                found = self._named_columns(names) or self._refuse_columns(path, names)
                keys = [names[index] for index in found]
            wrong = [key for key in keys if not _is_text(record.get(key))]
            if wrong:
                self._bad_row(path, number, f"{wrong[0]!r} is missing or is not text")
            else:
                yield record[keys[0]].strip(), record[keys[1]].strip()

    def _table_pairs(self, path: str, is_csv: bool) -> Iterator[tuple[str, str]]:
        every_row = tables.read_rows(
            path, lambda: self._lines(path), is_csv, self._options.quoting, self._note
        )
        rows = (row for row in map(_stripped, every_row) if row.problem or any(row.cells))
        sample = list(itertools.islice(rows, _SAMPLE_ROWS))
        if not sample:
            return
        columns, first = self._columns(path, sample)
        least = max(columns.input, columns.target) + 1
        for number, cells, problem in itertools.chain(sample[first:], rows):
            if problem:
                self._bad_row(path, number, problem)
            elif len(cells) < least or any(cells[columns.width :]):
                found = len(cells) if len(cells) < least else _width(cells)
                self._bad_row(path, number, f"expected {columns.width} columns, found {found}")
            elif cells[: columns.width] != columns.header:  # Joined files repeat their header.
                if not (cells[columns.input] and cells[columns.target]):
                    self._note(f"{path} has rows with an empty input or target; they are kept.")
                yield cells[columns.input], cells[columns.target]

    def _columns(self, path: str, sample: list[tables.Row]) -> tuple[_Columns, int]:
        """Which cells to take, and the index of the first row of data."""
        options = self._options
        widths = [_width(row.cells) for row in sample]
        width = max(2, max(sorted(set(widths)), key=widths.count))
        full_row = 0
        for index, row in enumerate(sample[:_HEADER_WITHIN_ROWS] if options.header != "no" else []):
            filled = sum(map(bool, row.cells))
            found = self._named_columns(row.cells) if filled > 1 else None
            if found is None and options.header == "yes" and filled > 1:
                found = self._numbered_columns(path, sample[index:], max(width, widths[index]))
            if found and full_row:
                raise UsageError(
                    f"{path}:{row.number} looks like a header, but "
                    f"line {full_row} above it looks like "
                    "an example. Remove the lines above it, or use --header=no to train on all."
                )
            if found:
                title = f", and {console.counted(index, 'row')} above it a title" if index else ""
                self._note(f"{path}:{row.number} is a header{title}; not used as examples.")
                return _Columns(*found, widths[index], row.cells[: widths[index]]), index + 1
            if filled >= width:  # As full as the data, so no title.
                full_row = full_row or row.number
        if options.header == "auto" and full_row and widths[0] == 1 < len(sample[0].cells):
            raise UsageError(
                f"{path}:{sample[0].number} is either a title or an example with no target. Use "
                "--header=yes if a header follows it, or --header=no if it is an example."
            )
        return _Columns(*self._numbered_columns(path, sample, width), width, None), 0

    def _named_columns(self, names: Sequence[str]) -> tuple[int, int] | None:
        """The two columns, if these names are a header that has both."""
        asked = (self._options.input_column, self._options.target_column)
        found = [_find(names, asked[0], INPUT_NAMES), _find(names, asked[1], TARGET_NAMES)]
        filled = [index for index, name in enumerate(names) if name]
        if len(filled) == 2:  # Naming one of two columns settles the other.
            for side in (0, 1):
                if asked[side] and found[side] in filled and not asked[1 - side]:
                    found[1 - side] = next(index for index in filled if index != found[side])
        if any(name and name.isdecimal() and name not in names for name in asked):
            usual = [_find(names, None, INPUT_NAMES), _find(names, None, TARGET_NAMES)]
            if None in usual:  # Numbers alone are no sign of a header.
                return None
        first, second = found
        return None if first is None or second is None or first == second else (first, second)

    def _numbered_columns(self, path: str, sample: list[tables.Row], width: int) -> tuple[int, int]:
        asked = (self._options.input_column, self._options.target_column)
        if asked[0] and asked[1] and asked[0].isdecimal() and asked[1].isdecimal():
            first, second = int(asked[0]) - 1, int(asked[1]) - 1
            if first != second and min(first, second) >= 0 and max(first, second) < width:
                return first, second
        used = [i for i in range(width) if any(any(row.cells[i : i + 1]) for row in sample)]
        if not any(asked) and (width == 2 or len(used) == 2):
            return (0, 1) if width == 2 else (used[0], used[1])
        fullest = max(sample[:_HEADER_WITHIN_ROWS], key=lambda row: sum(map(bool, row.cells)))
        return self._refuse_columns(path, fullest.cells)

    def _refuse_columns(self, path: str, names: Sequence[str]) -> tuple[int, int]:
        asked = filter(None, (self._options.input_column, self._options.target_column))
        hints = "".join(suggest(name, names) for name in asked if name not in names)
        shown = console.listed((repr(name[:30]) for name in names), limit=8)
        raise UsageError(
            f"{path}: cannot tell which of its {len(names)} columns ({shown}) are the input and "
            f"the target.{hints} Give --input_column and --target_column, by name or by number."
        )


def _find(names: Sequence[str], asked: str | None, usual: Sequence[str]) -> int | None:
    if asked is None:
        plain = [name.lower().removesuffix("_text").removesuffix("s") for name in names]
        matches = [index for index, name in enumerate(plain) if name in usual]
        exact = [index for index in matches if plain[index] == usual[0]]
        return next((found[0] for found in (exact, matches) if len(found) == 1), None)
    if asked.isdecimal() and asked not in names:
        return int(asked) - 1 if 0 < int(asked) <= len(names) else None
    for spelling in (str, str.lower):
        matches = [index for index, name in enumerate(names) if spelling(name) == spelling(asked)]
        if len(matches) == 1:
            return matches[0]
    return None


def _is_text(value: object) -> bool:
    # JSON can spell half of a surrogate pair, which no tokenizer accepts.
    return isinstance(value, str) and value.encode("utf-8", "replace").decode() == value


def _stripped(row: tables.Row) -> tables.Row:
    return tables.Row(row.number, [cell.strip() for cell in row.cells], row.problem)


def _width(cells: Sequence[str]) -> int:
    """The number of cells without trailing empty ones."""
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)
