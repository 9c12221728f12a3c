"""One row of a file, as an example."""

from typing import Any, NamedTuple


class _NoTarget(str):
    """The empty text of a target that a teacher is to write."""


NO_TARGET = _NoTarget()


class Record(NamedTuple):
    input: str
    target: str  # Empty where the table has none.
    columns: dict[str, Any]  # The whole row.
