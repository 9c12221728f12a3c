"""Writes each row's results: beside the row's own columns in a table, or alone on a line."""

import contextlib
import csv
import enum
import io
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from meshrun.cluster import hosts
from meshrun.data.readers.columns.cells import JsonNumber
from meshrun.data.readers.record import Record
from meshrun.data.writers import line_output
from meshrun.io import console

Results = Mapping[str, Any]  # The first is the one that plain text shows.
_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


class Format(enum.Enum):
    LINES = ""
    JSON = ".jsonl"
    CSV = ".csv"

    @classmethod
    def of(cls, path: str) -> "Format":
        ending = os.path.splitext(path)[1].lower()
        return next((known for known in cls if known.value == ending), cls.LINES)


class RecordWriter:
    def __init__(
        self, write: Callable[[str], None], form: Format, column_names: Callable[[], list[str]]
    ) -> None:
        self._write, self._form, self._column_names = write, form, column_names
        self._header: list[str] | None = None  # The input's columns, once they are written.
        self._renamed: dict[str, str] = {}
        self._formulas = 0
        self.count = 0

    def write(self, record: Record, results: Results) -> None:
        self.count += 1
        if not hosts.is_first():
            return
        if self._form is Format.LINES:
            self._write(line_output.escaped(str(next(iter(results.values())))) + "\n")
        elif self._form is Format.JSON:
            self._write_object(record, results)
        else:
            self._write_cells(record, results)

    def report(self) -> None:
        for old, new in self._renamed.items():
            console.notice(f"The input has a column {old!r} of its own, which is kept as {new!r}.")
        if self._formulas:
            console.notice(
                f"Put ' before {console.counted(self._formulas, 'cell')} that a spreadsheet would "
                "take for a formula. A .jsonl output has the exact text."
            )

    def _write_object(self, record: Record, results: Results) -> None:
        own = record.columns.get("input")
        if not (isinstance(own, str) and own.strip() == record.input.strip()):
            results = {"input": record.input, **results}
        names = self._kept_names(record.columns, results)
        kept = dict(zip(names, record.columns.values(), strict=True))
        self._write(as_json({**kept, **results}) + "\n")

    def _write_cells(self, record: Record, results: Results) -> None:
        if self._header is None:
            self._header = self._column_names()
            self._write_row([*self._kept_names(self._header, results), *results])
        self._write_row([*map(record.columns.get, self._header), *results.values()])

    def _kept_names(self, columns: Collection[str], results: Results) -> list[str]:
        names = kept_names(columns, results)
        self._renamed |= {old: new for old, new in zip(columns, names, strict=True) if old != new}
        return names

    def _write_row(self, values: Sequence[Any]) -> None:
        cells = ["" if one is None else one for one in values]
        cells = [one if isinstance(one, str) else as_json(one) for one in cells]
        self._formulas += sum(map(_is_formula, cells))
        row = io.StringIO()
        # The dialect's own line end has both CR and LF, which is what gets either one quoted.
        csv.writer(row).writerow(f"'{cell}" if _is_formula(cell) else cell for cell in cells)
        self._write(row.getvalue().removesuffix("\r\n") + "\n")


@contextlib.contextmanager
def record_writer(
    path: str, form: Format, column_names: Callable[[], list[str]], inputs: Iterable[str]
) -> Iterator[RecordWriter]:
    """Yields a writer of rows with the `column_names`, which never overwrites `inputs`."""
    with line_output.text_writer(path, inputs) as write:
        writer = RecordWriter(write, form, column_names)
        yield writer
    writer.report()


def kept_names(columns: Collection[str], results: Collection[str]) -> list[str]:
    """Returns the columns' names in the output, renaming any that has a result's name."""
    names = []
    for name in columns:
        new = name
        while new in results or (new != name and new in columns):
            new = f"original_{new}"
        names.append(new)
    return names


def without_formula_guard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def _is_formula(cell: str) -> bool:
    return bool(_FORMULA.match(cell)) and not _NUMBER.fullmatch(cell)


def as_json(value: Any) -> str:
    """Returns JSON with numbers as their file spelled them, which `json` would quote as text."""
    if isinstance(value, JsonNumber):
        return value
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(k)}: {as_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return line_output.json_line(value)
