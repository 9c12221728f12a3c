"""Finds, among a table's names, the columns and nested fields that flags and templates ask for."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from meshrun.data.readers.columns.templates import Template
from meshrun.data.readers.read_options import SIDES, ReadOptions
from meshrun.errors import UsageError
from meshrun.io import console

Sample = Sequence[Mapping[str, Any]]  # A table's first rows.


class ColumnError(UsageError):
    """A table's columns are not the ones that were looked for."""


class BadRowError(Exception):
    """One row cannot be made into an example. The reader knows where it is."""

    def __init__(self, problem: str, fix: str = "Mend it") -> None:
        super().__init__(problem)
        self.problem, self.fix = problem, fix


class Field(NamedTuple):
    """A column, or something inside it, such as answers.text.0."""

    column: str
    steps: tuple[str, ...] = ()
    is_optional: bool = False

    def __str__(self) -> str:
        return ".".join((self.column, *self.steps))

    def value_in(self, row: Mapping[str, Any]) -> Any:
        value = row.get(self.column)
        for depth, step in enumerate(self.steps):
            value = _inside(value, step, Field(self.column, self.steps[:depth]))
        return "" if value is None and self.is_optional else value


class Side(NamedTuple):
    """How the input, or the target, is made from a row."""

    template: Template
    fields: dict[str, Field]

    @classmethod
    def of_column(cls, name: str) -> "Side":
        return cls(Template.of_field(name), {name: Field(name)})


def find(names: Sequence[str], asked: str) -> int | None:
    """Returns the index of the column with this name, in any case, or this number from 1."""
    if asked.isdecimal() and asked not in names:
        return int(asked) - 1 if 0 < int(asked) <= len(names) else None
    for spelling in (str, str.lower):
        matches = [index for index, name in enumerate(names) if spelling(name) == spelling(asked)]
        if len(matches) == 1:
            return matches[0]
    return None


def find_field(names: Sequence[str], asked: str) -> Field | None:
    """Returns the field that a dotted name means. A column with dots in its own name wins."""
    parts = asked.split(".")
    for end in range(len(parts), 0, -1):
        index = find(names, ".".join(parts[:end]))
        if index is not None:
            return Field(names[index], tuple(parts[end:]))
    return None


def templates_for(
    options: ReadOptions, needs_target: bool, names: Sequence[str] = ()
) -> dict[str, Template]:
    """Returns the templates by side. A column flag that names a nested field counts as one."""
    found = {}
    for side in SIDES[: 1 + needs_target]:
        column = options.column(side)
        if template := options.template(side):
            found[side] = template
        elif column and (field := find_field(names, column)) and field.steps:
            found[side] = Template.of_field(column)
    return found


def names_asked_for(options: ReadOptions, needs_target: bool) -> list[str]:
    """Returns the names, but not the numbers, of the columns that flags and templates need."""
    templates = templates_for(options, needs_target)
    fields = (name for template in templates.values() for name in template.required_fields)
    flags = filter(None, map(options.column, SIDES[: 1 + needs_target]))
    names = [*(name for name in fields if name not in SIDES), *flags]
    return [name for name in names if not name.isdecimal()]


def are_row_numbers(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first column counts the rows, from 0 or from 1."""
    firsts = [row[0] for row in rows if row]
    counts = ([str(start + index) for index in range(len(firsts))] for start in (0, 1))
    return bool(firsts) and firsts in counts


def listed(names: Sequence[str]) -> str:
    return console.listed((repr(name[:30]) for name in names), limit=8)


def named_for(names: Sequence[str], options: ReadOptions, side: str) -> list[str]:
    """Returns those of the columns that this side's flags name."""
    template, column = options.template(side), options.column(side)
    asked = template.fields if template else [column] if column else []
    return [field.column for name in asked if (field := find_field(names, name))]


def _inside(value: Any, step: str, place: Field) -> Any:
    if value is None:
        return None
    if isinstance(value, dict):
        if step not in value:
            problem = f"{str(place)!r} has no field {step!r}, only {listed(list(value))}"
            raise BadRowError(problem, "Name one of those")
        return value[step]
    if not isinstance(value, list):
        raise BadRowError(f"{str(place)!r} is one value, with no {step!r} in it", "Name it alone")
    if not step.isdecimal():  # The same field of each item.
        return [_inside(item, step, place) for item in value]
    if int(step) >= len(value):
        count = console.counted(len(value), "item")
        raise BadRowError(f"{str(place)!r} has {count}, so none numbered {step} (from 0)")
    return value[int(step)]
