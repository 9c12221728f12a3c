"""What a format's `open` function takes, a `Source`, and what it returns, a `Table`."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from meshrun.data.readers import archives, compression, limits
from meshrun.data.readers.columns.class_names import ClassNames
from meshrun.data.readers.columns.columns import BadRowError
from meshrun.data.readers.lines import Line, read_lines
from meshrun.data.readers.read_options import ReadOptions
from meshrun.data.readers.remarks import Remarks

Place = int | str  # A line's number, or other words for where a row is.
Rows = Iterator[tuple[Place, dict[str, Any] | BadRowError]]


class Source(NamedTuple):
    """A file to open, and how it is to be read."""

    path: str
    options: ReadOptions
    remarks: Remarks
    files: contextlib.ExitStack  # Closes what a format enters into it, once the rows are read.
    needs_target: bool
    whole_rows: bool  # If false, a format may leave unread the columns that are not needed.
    most_rows: int | None  # No more rows than these will be read.

    def lines(self) -> Iterator[Line]:
        """Returns the file's lines, decompressed and decoded. Each call starts at the top."""
        return read_lines(self.path, self.options.encoding, self.remarks.note)

    def has_suffix(self, *suffixes: str) -> bool:
        return plain_name(self.path).endswith(suffixes)


class Table(NamedTuple):
    """An open file: named columns, and rows that come one at a time."""

    form: str  # In words, as in "CSV with a header".
    names: list[str]
    sample: list[dict[str, Any]]  # Its first rows.
    rows: Callable[[Sequence[str]], Rows]  # Called once, with the columns that a row must have.
    classes: ClassNames = {}  # noqa: RUF012  It is never changed.
    is_named: bool = True  # Without a header, the names are meshrun's.

    @classmethod
    def of(cls, form: str, rows: Rows) -> "Table | None":
        """Returns a table whose columns are the first row's keys, or None if there are no rows."""
        sample = limits.sample_of(rows, lambda row: len(str(row[1])))
        if not sample:
            return None
        good = [row for _, row in sample if isinstance(row, dict)]
        names = list(good[0]) if good else []
        return cls(form, names, good, lambda _: itertools.chain(sample, rows))

    @property
    def every_name(self) -> list[str]:
        """Returns the names of all sampled rows, since JSON objects may differ."""
        return list(dict.fromkeys(itertools.chain(self.names, *self.sample)))


def plain_name(path: str) -> str:
    """Returns the data's name in lower case, without a shard's number or a compression suffix."""
    return re.sub(rf"(-\d+-of-\d+|{compression.ENDING})+$", "", archives.name_of_data(path).lower())


def distinct_names(names: Sequence[str]) -> list[str]:
    """Returns the names, with a number for each that is empty or repeated."""
    found: dict[str, None] = {}
    for number, given in enumerate(names, 1):
        name = given or f"column_{number}"
        while name in found:
            name += f"_{number}"
        found[name] = None
    return list(found)
