"""A file of any format, opened: named columns, and rows that come one at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from meshrun.data.readers.columns.class_names import ClassNames
from meshrun.data.readers.columns.columns import BadRowError

Place = int | str  # A line's number, or other words for where a row is.
Rows = Iterator[tuple[Place, dict[str, Any] | BadRowError]]


class Table(NamedTuple):
    form: str  # In words, as in "CSV with a header".
    names: list[str]
    sample: list[dict[str, Any]]  # Its first rows.
    rows: Callable[[Sequence[str]], Rows]  # Once, given the columns that each row must have.
    classes: ClassNames = {}  # noqa: RUF012  It is never changed.
    is_named: bool = True  # Without a header, the names are meshrun's.

    @property
    def every_name(self) -> list[str]:
        """Returns the names of all sampled rows, since JSON objects may differ."""
        return list(dict.fromkeys(itertools.chain(self.names, *self.sample)))


def distinct_names(names: Sequence[str]) -> list[str]:
    """Whatever a header lacks or repeats."""
    found: dict[str, None] = {}
    for number, given in enumerate(names, 1):
        name = given or f"column_{number}"
        while name in found:
            name += f"_{number}"
        found[name] = None
    return list(found)
