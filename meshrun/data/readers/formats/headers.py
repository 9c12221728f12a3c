"""Finds the header among a table's first rows, or stops where it cannot tell."""

import collections
import re
from collections.abc import Sequence

from meshrun.data.readers.columns import column_names, columns
from meshrun.data.readers.formats.dialects import Row
from meshrun.data.readers.formats.table import Source
from meshrun.data.readers.read_options import SIDES
from meshrun.errors import UsageError

_WITHIN_ROWS = 10
_ENOUGH_ROWS = 10  # To tell that a column holds classes.
_NAME = re.compile(r"(Unnamed: \d+|([^\W\d]|#)[\w /#%().-]{0,39}(?<!\.))?")
_NAME_WORDS = 3
_NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*([eE][-+]?\d+)?%?|true|false", re.IGNORECASE)


def find(source: Source, sample: Sequence[Row], width: int) -> tuple[int, list[str]] | None:
    """Returns the header, or None if there is none. `width` is the number of cells in most rows."""
    path, options, needs_target = source.path, source.options, source.needs_target
    needed = columns.names_asked_for(options, needs_target)
    if options.header == "no":
        if needed:
            raise columns.ColumnError(
                f"A column named {needed[0]!r} is asked for, and --header=no leaves {path} "
                "without names. Leave it out, or name columns by number, from 1."
            )
        return None
    top = [_names_in(row, sample[at + 1 :], width) for at, row in enumerate(sample[:_WITHIN_ROWS])]
    # A header may lack the name above row numbers, and a title is emptier still.
    full = next((at for at, names in enumerate(top) if _is_full(names, sample[at:], width)), None)
    named: int | None
    if needed:
        lacks = [sum(not columns.find_field(names, name) for name in needed) for names in top]
        named = min(range(len(top)), key=lambda at: (lacks[at], at != (full or 0)))
    else:
        marked = (at for at in range(len(top)) if _has_usual_names(sample, at, width, needs_target))
        named = next(marked, None)
    if named is not None and full is not None and full < named and options.header == "auto":
        raise UsageError(
            f"{path}:{sample[named].number} looks like a header, but line {sample[full].number} "
            "above it looks like an example. Use --header=yes if all above it is a title, or "
            "--header=no to read every row."
        )
    if named is None and options.header == "yes":
        named = full or 0
    if named is not None:
        return named, top[named]
    if full is None:
        return None
    expects_one = full > 0 or source.has_suffix(".csv", ".xlsx", ".xlsm")
    verdict = _is_header(top[full], sample[full + 1 :], expects_one)
    if verdict:
        return full, top[full]
    if full and sample[0].width == 1 < min(width, len(sample[0].cells)):
        raise UsageError(
            f"{path}:{sample[0].number} is either a title or an example with no target. Use "
            "--header=yes if a header follows it, or --header=no if it is an example."
        )
    if verdict is None:
        options.doubt(
            f"{path}:{sample[full].number} ({columns.listed(top[full])}) could be a header or an "
            "example. Give --header=yes if it names the columns, or --header=no."
        )
    return None


def _names_in(row: Row, below: Sequence[Row], width: int) -> list[str]:
    """Returns a row's cells as names, adding the empty one that R omits above its row names."""
    names = row.cells[: row.width]
    firsts = [other.cells[0] for other in below if other.cells]
    has_row_names = 2 <= len(row.cells) == width - 1 and len(set(firsts)) == len(firsts)
    return ["", *names] if has_row_names else names


def _is_full(names: Sequence[str], rows: Sequence[Row], width: int) -> bool:
    """Whether the names cover every column that has values, or all but a first of row numbers."""
    filled = [index for index in range(width) if any(any(r.cells[index : index + 1]) for r in rows)]
    lacking = [index for index in filled if not any(names[index : index + 1])]
    return not lacking or (lacking == filled[:1] and len(filled) > 2)


def _has_usual_names(sample: Sequence[Row], at: int, width: int, needs_target: bool) -> bool:
    cells = sample[at].cells
    first, second = (column_names.usual_column(cells, side, further=False) for side in SIDES)
    if first is None or sum(map(bool, cells)) < min(width, 2):
        return False
    # Alone, "question" may be a label. Then other rows have it too.
    others = (row.cells[first : first + 1] for row in sample if row.cells != cells)
    return second is not None or not (needs_target or [cells[first]] in others)


def _is_header(names: list[str], rows: Sequence[Row], expects_one: bool) -> bool | None:
    """Whether a row is a header, or None if unsure. A CSV file, or a title, makes one expected."""
    below = [row.cells for row in rows if row.cells[: len(names)] != names]
    if names[:1] == [""] and columns.are_row_numbers(below):
        return True  # pandas leaves the cell above its index empty.
    named = [
        (name, [cells[index] for cells in below if any(cells[index : index + 1])])
        for index, name in enumerate(names)
        if name
    ]
    are_known = all(column_names.is_known(name) for name, _ in named)
    if not below:
        if len(names) < 2 or any(len(name) <= 2 for name in names):
            return False
        return are_known or (None if expects_one and all(map(_NAME.fullmatch, names)) else False)
    if [name for name, _ in named] == list(map(str, range(len(named)))):  # pandas' own names.
        return not all(_are_numbers(values) for _, values in named)
    if any(name in values for name, values in named):
        return False
    heads_numbers = any(_are_numbers(v) and not _NUMBER.fullmatch(name) for name, v in named)
    if not all(map(_NAME.fullmatch, names)):
        heads_classes = any(_are_classes(v) and not _are_numbers(v) for _, v in named)
        return None if (heads_numbers or heads_classes) and len(below) == len(rows) else False
    words = max(len(name.split()) for name in names)
    if are_known or (heads_numbers and len(below) > 2) or (expects_one and words <= _NAME_WORDS):
        return True
    is_odd = heads_numbers or any(_are_classes(values) for _, values in named)
    return None if is_odd or words <= _NAME_WORDS + expects_one else False


def _are_numbers(values: Sequence[str]) -> bool:
    return bool(values) and all(map(_NUMBER.fullmatch, values))


def _are_classes(values: Sequence[str]) -> bool:
    """Whether the values repeat so much that a new one is unlikely to be data (Good-Turing)."""
    once = sum(count == 1 for count in collections.Counter(values).values())
    return len(values) >= _ENOUGH_ROWS and once <= len(values) / 20
