"""Chooses a table's input and target, and says what else it holds."""

import contextlib
import dataclasses
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from meshrun.data.readers.columns import column_names, columns
from meshrun.data.readers.columns.column_names import likely_column, suggests, usual_column
from meshrun.data.readers.columns.columns import (
    ColumnError,
    Field,
    Sample,
    Side,
    find_field,
    listed,
)
from meshrun.data.readers.columns.templates import Template
from meshrun.data.readers.read_options import SIDES, ReadOptions
from meshrun.errors import suggest
from meshrun.io import console

_WORD = re.compile(r"[^\W\d_]{2}")
_NO_WORDS = ("true", "false", "null", "none", "nan", "na")
_RESULTS = ("prediction", "candidates")  # A model's output, which would give the target away.
Indices = list[int | None]  # Of the input's column and of the target's.


@dataclasses.dataclass(frozen=True)
class Chooser:
    """Decides which of a table's columns make the input, and which the target."""

    source: str  # The table's name in messages.
    names: Sequence[str]
    options: ReadOptions
    needs_target: bool

    def sides(self) -> tuple[list[Side], list[str]]:
        """Returns how each side is made, and the columns of a target that is not needed."""
        if columns.templates_for(self.options, self.needs_target, self.names):
            return self._by_templates(), []
        roles = [self.names[index] for index in self._by_name() if index is not None]
        spare = [*roles[1:], *columns.named_for(self.names, self.options, "target")]
        return list(map(Side.of_column, roles[: 1 + self.needs_target])), spare

    def by_position(self, sample: Sequence[Sequence[str]]) -> Indices:
        """Chooses in a table with no header. Its `names` are a row's cells, only for messages."""
        width = len(self.names)
        used = [at for at in range(width) if any(any(row[at : at + 1]) for row in sample)]
        if len(used) == 3 and len(sample) > 2 and columns.are_row_numbers(sample):
            used = used[1:]
        return self._fill_in(self._by_flags([""] * width), [0, 1] if width == 2 else used)

    def _by_name(self) -> Indices:
        names = self.names
        usable = [at for at, name in enumerate(names) if not column_names.is_bookkeeping(name)]
        usable = usable or list(range(len(names)))
        found = self._by_flags(names)
        if found == [None, None] and len(usable) == 2:
            first, second = usable
            is_reversed = self._is_target_first(names[first], names[second])
            return [second, first] if is_reversed else [first, second]
        for number, side in enumerate(SIDES):
            if found[number] is None:
                free = ["" if index in found else name for index, name in enumerate(names)]
                found[number] = usual_column(free, side)
        if len(usable) == 1 and found[0] is None and not self.needs_target:
            return [usable[0], None]
        return self._fill_in(found, usable)

    def _by_flags(self, names: Sequence[str]) -> Indices:
        found = []
        for side in SIDES:
            asked = self.options.column(side)
            found.append(columns.find(names, asked) if asked else None)
            if asked and found[-1] is None and (self.needs_target or side == "input"):
                raise self._missing_column(side, asked)
        if self.needs_target and found[0] is not None and found[0] == found[1]:
            raise ColumnError(
                f"--input_column and --target_column name the same column of {self.source}. "
                "Change one."
            )
        return found

    def _is_target_first(self, left: str, right: str) -> bool:
        """Whether the names of a table's two columns say that the target comes first."""
        is_label = column_names.plain(left) in column_names.LABELS and not suggests(right, "target")
        if is_label or (suggests(left, "target") and suggests(right, "input")):
            return True
        leanings = (_leaning(left, right), _leaning(right, left))
        if leanings[0] >= leanings[1] or self.options.lenient_reading:
            return False
        if leanings == (-1, 1):
            return True
        raise ColumnError(
            f"{self.source}: cannot tell whether {left!r} or {right!r} is the input. Give "
            f"--input_column {shlex.quote(left)} or --input_column {shlex.quote(right)}."
        )

    def _fill_in(self, found: Indices, usable: Sequence[int]) -> Indices:
        """Gives the sides that have no column those that are left, if there are just as many."""
        rest, names = [index for index in usable if index not in found], self.names
        if len(rest) == found.count(None) or (len(rest) == 1 and found[0] is None):
            found = [rest.pop(0) if index is None and rest else index for index in found]
        sides = [SIDES[at] for at in range(1 + self.needs_target) if found[at] is None]
        if not sides:
            return found
        if len(names) == 1:
            raise ColumnError(
                f"{self.source} has only one column ({listed(names)}), and needs an input and a "
                "target. Check the file, and --delimiter."
            )
        wanted = "are the input and the target" if len(sides) == 2 else f"is the {sides[0]}"
        flags = " and ".join(f"--{side}_column" for side in sides)
        raise ColumnError(
            f"{self.source}: cannot tell which of its {console.counted(len(names), 'column')} "
            f"({listed(names)}) {wanted}. Give {flags}, by name or by number, or "
            "--input_template to join several."
        )

    def _by_templates(self) -> list[Side]:
        templates = columns.templates_for(self.options, self.needs_target, self.names)
        sides = {
            side: Side(one, {name: self._field(side, one, name) for name in one.fields})
            for side, one in templates.items()
        }
        used = {field.column for side in sides.values() for field in side.fields.values()}
        wanted = SIDES[: 1 + self.needs_target]
        return [sides.get(one) or Side.of_column(self._other_column(one, used)) for one in wanted]

    def _field(self, side: str, template: Template, name: str) -> Field:
        """Returns the field that fills a template's slot."""
        names = self.names
        if found := find_field(names, name):
            return found
        if name not in template.required_fields:
            return (find_field(names, name[:-1]) or Field(name[:-1]))._replace(is_optional=True)
        if name in SIDES:  # It stands for the column that would be chosen without a template.
            index = None
            with contextlib.suppress(ColumnError):
                index = self._by_name()[SIDES.index(name)]
            if index is not None or (index := usual_column(names, name)) is not None:
                return Field(names[index])
        raise ColumnError(
            f"{self.source} has no column {name!r}, which the {side} template needs."
            f"{suggest(name, names)} Its columns are {listed(names)}. Give --{side}_template with "
            f"those names, or with numbers such as {{1}}; --{side}_template='' uses none."
        )

    def _other_column(self, side: str, used: set[str]) -> str:
        """Returns the column of the side with no template. Only a flag can name a `used` one."""
        names = self.names
        if asked := self.options.column(side):
            if (index := columns.find(names, asked)) is None:
                raise self._missing_column(side, asked)
            return names[index]
        rest = [name for name in names if name not in used]
        if found := rest[0] if (len(names), len(rest)) == (2, 1) else likely_column(rest, side):
            return found
        raise ColumnError(
            f"{self.source}: cannot tell which of its {len(names)} columns ({listed(names)}) is "
            f"the {side}. Give --{side}_column or --{side}_template."
        )

    def _missing_column(self, side: str, name: str) -> ColumnError:
        return ColumnError(
            f"{self.source} has no column {name!r}.{suggest(name, self.names)} Its columns are "
            f"{listed(self.names)}. Give --{side}_column one of those, or a number from 1 to "
            f"{len(self.names)}."
        )


def _leaning(name: str, other: str) -> int:
    """Returns 1 if the words that set a name apart are an input's, and -1 if a target's."""
    words = column_names.words_in(name) - column_names.words_in(other)
    is_input, is_target = (any(suggests(word, side) for word in words) for side in SIDES)
    return -1 if is_target else int(is_input)


def nested_hint(row: Mapping[str, Any]) -> str:
    inner = (f"{name}.{key}" for name, value in row.items() if type(value) is dict for key in value)
    names = listed(list(inner))
    return f" Fields inside a column have names like {names}." if names else ""


def unused_text(names: Sequence[str], sample: Sample, used: Sequence[str]) -> list[str]:
    """Returns the columns with words that the model might have been meant to read."""
    return [
        name
        for name in names
        if name not in (*used, *_RESULTS)
        and not column_names.is_bookkeeping(name)
        and any(_has_words(row.get(name)) for row in sample)
    ]


def _has_words(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_words, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value.lower() not in _NO_WORDS and bool(_WORD.search(value))


def template_with(names: Sequence[str], wanted: Sequence[str]) -> str:
    """Returns a template of these columns. One whose name it cannot spell goes by its number."""
    slots = [
        f"{name}: {{{name}}}" if re.fullmatch(r"\w[\w -]*", name) else f"{{{number}}}"
        for number, name in enumerate(names, 1)
        if name in wanted
    ]
    return " ".join(slots)
