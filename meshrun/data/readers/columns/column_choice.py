"""Chooses a table's input and target, and says what else it holds."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from meshrun.data.readers.columns import column_names, columns
from meshrun.data.readers.columns.column_names import suggests, usual_column
from meshrun.data.readers.columns.columns import ColumnError
from meshrun.data.readers.read_options import SIDES, ReadOptions
from meshrun.io import console

_WORD = re.compile(r"[^\W\d_]{2}")
_NO_WORDS = ("true", "false", "null", "none", "nan", "na")
_RESULTS = ("prediction", "candidates")  # A model's output, which would give the target away.


class Chosen(NamedTuple):
    input: int
    target: int | None


def by_name(source: str, names: Sequence[str], options: ReadOptions, needs_target: bool) -> Chosen:
    usable = [index for index, name in enumerate(names) if not column_names.is_bookkeeping(name)]
    usable = usable or list(range(len(names)))
    found = _asked(source, names, options, needs_target)
    if found == [None, None] and len(usable) == 2:
        return _of_two(source, names, usable[0], usable[1], options)
    for number, side in enumerate(SIDES):
        if found[number] is None:
            free = ["" if index in found else name for index, name in enumerate(names)]
            found[number] = usual_column(free, side)
    if len(usable) == 1 and found[0] is None and not needs_target:
        return Chosen(usable[0], None)
    return _completed(source, names, found, usable, needs_target)


def by_position(
    source: str,
    sample: Sequence[Sequence[str]],
    width: int,
    options: ReadOptions,
    needs_target: bool,
) -> Chosen:
    """For a table with no header."""
    fullest = max(sample[:10], key=lambda cells: sum(map(bool, cells)))
    shown = [*fullest, *[""] * width][:width]
    found = _asked(source, shown, options, needs_target, is_named=False)
    used = [index for index in range(width) if any(any(row[index : index + 1]) for row in sample)]
    if len(used) == 3 and len(sample) > 2 and columns.are_row_numbers(sample):
        used = used[1:]
    return _completed(source, shown, found, [0, 1] if width == 2 else used, needs_target)


def _asked(
    source: str,
    names: Sequence[str],
    options: ReadOptions,
    needs_target: bool,
    is_named: bool = True,
) -> list[int | None]:
    found = []
    for side in SIDES:
        asked = options.column(side)
        index = columns.find(names if is_named else [""] * len(names), asked) if asked else None
        if asked and index is None and (needs_target or side == "input"):
            raise columns.missing_column(source, names, side, asked)
        found.append(index)
    if needs_target and found[0] is not None and found[0] == found[1]:
        raise ColumnError(
            f"--input_column and --target_column name the same column of {source}. Change one."
        )
    return found


def _of_two(
    source: str, names: Sequence[str], first: int, second: int, options: ReadOptions
) -> Chosen:
    """They are input and target in their order, unless their names say the opposite."""
    left, right = names[first], names[second]
    is_label = column_names.plain(left) in column_names.LABELS and not suggests(right, "target")
    if is_label or (suggests(left, "target") and suggests(right, "input")):
        return Chosen(second, first)
    leanings = (_leaning(left, right), _leaning(right, left))
    if leanings[0] >= leanings[1] or options.lenient_reading:
        return Chosen(first, second)
    if leanings == (-1, 1):
        return Chosen(second, first)
    raise ColumnError(
        f"{source}: cannot tell whether {left!r} or {right!r} is the input. Give "
        f"--input_column {shlex.quote(left)} or --input_column {shlex.quote(right)}."
    )


def _leaning(name: str, other: str) -> int:
    """Returns 1 if the words that set a name apart are an input's, and -1 if a target's."""
    words = column_names.words_in(name) - column_names.words_in(other)
    is_input, is_target = (any(suggests(word, side) for word in words) for side in SIDES)
    return -1 if is_target else int(is_input)


def _completed(
    source: str,
    names: Sequence[str],
    found: list[int | None],
    usable: Sequence[int],
    needs_target: bool,
) -> Chosen:
    """The sides that are still open take the columns that are left, if there are just as many."""
    rest = [index for index in usable if index not in found]
    if len(rest) == found.count(None) or (len(rest) == 1 and found[0] is None):
        found = [rest.pop(0) if index is None and rest else index for index in found]
    if found[0] is not None and (found[1] is not None or not needs_target):
        return Chosen(found[0], found[1])
    if len(names) == 1:
        raise ColumnError(
            f"{source} has only one column ({columns.listed(names)}), and needs an input and a "
            "target. Check the file, and --delimiter."
        )
    sides = [
        side for side, index in zip(SIDES[: 1 + needs_target], found, strict=False) if index is None
    ]
    wanted = "are the input and the target" if len(sides) == 2 else f"is the {sides[0]}"
    flags = " and ".join(f"--{side}_column" for side in sides)
    raise ColumnError(
        f"{source}: cannot tell which of its {console.counted(len(names), 'column')} "
        f"({columns.listed(names)}) {wanted}. Give {flags}, by name or by number, or "
        "--input_template to join several."
    )


def nested_hint(row: Mapping[str, Any]) -> str:
    inner = (f"{name}.{key}" for name, value in row.items() if type(value) is dict for key in value)
    listed = columns.listed(list(inner))
    return f" Fields inside a column have names like {listed}." if listed else ""


def unused_text(
    names: Sequence[str], sample: Sequence[Mapping[str, Any]], used: Sequence[str]
) -> list[str]:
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
