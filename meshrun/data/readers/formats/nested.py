"""Flattens rows that hold lists of examples, as SQuAD's articles hold paragraphs of questions."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from meshrun.data.readers.columns import column_names, columns
from meshrun.data.readers.columns.columns import BadRowError, Sample
from meshrun.data.readers.formats.table import Place, Rows, Table
from meshrun.data.readers.read_options import ReadOptions

_DEEPEST, _SAMPLE_ITEMS = 4, 200


def flatten(table: Table, options: ReadOptions, needs_target: bool) -> Table | None:
    """Returns a row for each inner example, with the fields of all that it lies in.

    A table whose own rows have the columns that are wanted is returned as it is.
    """
    asked = columns.names_asked_for(options, needs_target)
    is_named = options.says_what_is("input") or _has_usual(table.every_name, "input")
    if is_named and _has_all(table.every_name, asked):
        return table
    lists = _lists_to_examples(table.sample, table.every_name, asked, bool(is_named))
    if not lists:
        return table
    rows = (one for place, row in table.rows(table.names) for one in _inner(place, row, lists))
    flat = Table.of(f"{table.form}, with an example for each of {'.'.join(lists)}", rows)
    classes = {_without(lists, field): names for field, names in table.classes.items()}
    return flat and flat._replace(names=flat.every_name, classes=classes)


def _lists_to_examples(
    sample: Sample, outer: Sequence[str], asked: Sequence[str], is_named: bool, depth: int = 0
) -> list[str]:
    """Returns the names of the lists that lead to the examples, from the outside in."""
    for name in dict.fromkeys(itertools.chain(*sample)) if depth < _DEEPEST else ():
        lists = (row[name] for row in sample if isinstance(row.get(name), list))
        items = list(itertools.islice(itertools.chain.from_iterable(lists), _SAMPLE_ITEMS))
        if not (items and all(isinstance(item, dict) for item in items)):
            continue
        own = list(dict.fromkeys(itertools.chain(*items)))
        is_example = "question" in own or (_has_usual(own, "input") and _has_usual(own, "target"))
        if _has_all([*outer, *own], asked) and (is_named or is_example):
            return [name]
        if deeper := _lists_to_examples(items, [*outer, *own], asked, is_named, depth + 1):
            return [name, *deeper]
    return []


def _has_all(names: Sequence[str], asked: Sequence[str]) -> bool:
    return all(columns.find_field(list(dict.fromkeys(names)), one) for one in asked)


def _has_usual(names: Sequence[str], side: str) -> bool:
    return any(column_names.usual_column([name], side, further=False) == 0 for name in names)


def _inner(place: Place, row: Mapping[str, Any] | BadRowError, lists: Sequence[str]) -> Rows:
    if isinstance(row, BadRowError) or not lists:
        yield place, row if isinstance(row, BadRowError) else dict(row)
        return
    name, outer = lists[0], {key: value for key, value in row.items() if key != lists[0]}
    if not isinstance(row.get(name), list):
        yield place, BadRowError(f"{name!r} is missing or is not a list")
        return
    for number, item in enumerate(row[name], 1):
        where = f"{'line ' * isinstance(place, int)}{place}, {name} {number}"
        if not isinstance(item, dict):
            yield where, BadRowError("not a JSON object")
            continue
        own = {f"{name}_{key}" if key in outer else key: value for key, value in item.items()}
        yield from _inner(where, outer | own, lists[1:])


def _without(lists: Sequence[str], field: tuple[str, ...]) -> tuple[str, ...]:
    """Returns a field's path in the flattened row."""
    shared: Iterator[bool] = (outer == own for outer, own in zip(lists, field[:-1], strict=False))
    return field[len(list(itertools.takewhile(bool, shared))) :]
