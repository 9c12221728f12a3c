"""Finds, among a table's names, the columns and nested fields that flags and templates ask for."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from meshrun.data.readers.columns.column_names import is_bookkeeping, usual_column
from meshrun.data.readers.columns.templates import Template
from meshrun.data.readers.read_options import SIDES, ReadOptions
from meshrun.errors import UsageError, suggest
from meshrun.io import console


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
    if asked.isdecimal() and asked not in names:
        return int(asked) - 1 if 0 < int(asked) <= len(names) else None
    for spelling in (str, str.lower):
        matches = [index for index, name in enumerate(names) if spelling(name) == spelling(asked)]
        if len(matches) == 1:
            return matches[0]
    return None


def find_field(names: Sequence[str], asked: str) -> Field | None:
    """A column whose own name has dots comes before a field inside another."""
    parts = asked.split(".")
    for end in range(len(parts), 0, -1):
        index = find(names, ".".join(parts[:end]))
        if index is not None:
            return Field(names[index], tuple(parts[end:]))
    return None


def templates_for(
    options: ReadOptions, needs_target: bool, names: Sequence[str] = ()
) -> dict[str, Template]:
    """By side. A column flag that reaches inside one of `names` is a template of that field."""
    found = {}
    for side in SIDES[: 1 + needs_target]:
        column = options.column(side)
        if template := options.template(side):
            found[side] = template
        elif column and (field := find_field(names, column)) and field.steps:
            found[side] = Template.of_field(column)
    return found


def header_names(templates: Mapping[str, Template]) -> list[tuple[str, str]]:
    """The fields that only a header can supply, each after its side."""
    fields = ((side, name) for side, one in templates.items() for name in one.required_fields)
    return [(side, name) for side, name in fields if not (name.isdecimal() or name in SIDES)]


def templated_sides(
    source: str,
    names: Sequence[str],
    options: ReadOptions,
    needs_target: bool,
    plain: Sequence[int | None] = (None, None),
) -> list[Side]:
    """`plain` has the columns that would be input and target without templates, if known."""

    def field(side: str, template: Template, name: str) -> Field:
        found = find_field(names, name)
        if found is None and name not in template.required_fields:
            return (find_field(names, name[:-1]) or Field(name[:-1]))._replace(is_optional=True)
        if found is None and name in SIDES:
            index = plain[SIDES.index(name)]
            index = usual_column(names, name) if index is None else index
            found = None if index is None else Field(names[index])
        if found is None:
            raise missing_field(source, names, side, name)
        return found

    sides = {
        side: Side(template, {name: field(side, template, name) for name in template.fields})
        for side, template in templates_for(options, needs_target, names).items()
    }
    used = {field.column for side in sides.values() for field in side.fields.values()}
    return [
        sides.get(side) or Side.of_column(_other_column(source, names, used, options, side))
        for side in SIDES[: 1 + needs_target]
    ]


def missing_field(source: str, names: Sequence[str], side: str, name: str) -> ColumnError:
    return ColumnError(
        f"{source} has no column {name!r}, which the {side} template needs."
        f"{suggest(name, names)} Its columns are {listed(names)}. Give --{side}_template with "
        f"those names, or with numbers such as {{1}}; --{side}_template='' uses none."
    )


def missing_column(source: str, names: Sequence[str], side: str, name: str) -> ColumnError:
    return ColumnError(
        f"{source} has no column {name!r}.{suggest(name, names)} Its columns are {listed(names)}. "
        f"Give --{side}_column one of those, or a number from 1 to {len(names)}."
    )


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


def likely_column(names: Sequence[str], side: str) -> str | None:
    """Returns the column that has a usual name for this side, or the only one that is no id."""
    if (index := usual_column(names, side)) is not None:
        return names[index]
    usable = [name for name in names if not is_bookkeeping(name)]
    return usable[0] if len(usable) == 1 else None


def _other_column(
    source: str, names: Sequence[str], used: set[str], options: ReadOptions, side: str
) -> str:
    """For the side that has no template. Unless it is named, it is none of the template's."""
    asked = options.column(side)
    if asked:
        if (index := find(names, asked)) is None:
            raise missing_column(source, names, side, asked)
        return names[index]
    among = [name for name in names if name not in used]
    if found := among[0] if (len(names), len(among)) == (2, 1) else likely_column(among, side):
        return found
    raise ColumnError(
        f"{source}: cannot tell which of its {len(names)} columns ({listed(names)}) is the {side}."
        f" Give --{side}_column or --{side}_template."
    )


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
