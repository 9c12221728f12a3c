"""Checks Python's lists and tables, and turns them into the text that a model reads."""

import contextlib
import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from reprlib import repr as brief
from typing import Any

from meshrun.data.readers import SIDES, ReadOptions, limits, read_options
from meshrun.data.readers.columns import cells, class_names, columns, known_shapes
from meshrun.data.readers.columns.class_names import ClassNames
from meshrun.data.readers.columns.example_maker import ExampleMaker
from meshrun.data.readers.formats.table import Table
from meshrun.data.readers.pairs import ExampleReader
from meshrun.data.readers.table_reader import as_examples
from meshrun.errors import UsageError

Cell = str | list[str] | None  # None is a bad one that the reader is to skip.
Pair = tuple[Cell, Cell]
_NO_DICT = columns.BadRowError("it is no dict", "Give a dict for each row")


def texts(name: str, values: Any) -> list[str]:
    return list(each_text(name, values))


def each_text(name: str, values: Any) -> Iterator[str]:
    """Returns the strings of an iterable, each of which is checked when it is reached."""
    if isinstance(values, str):
        raise UsageError(f"{name} must be a list of strings. For one, write [{brief(values)}].")
    if _is_frame(values):
        raise UsageError(f"{name} must be a list of strings. Give one column of the table.")
    if not _is_ordered(values):
        raise UsageError(f"{name} must be a list of strings, not {brief(values)}.")

    def checked(index: int, value: Any) -> str:
        if not cells.is_text(value):
            raise UsageError(f"{name}[{index}] is {brief(value)}, which is not text. Mend it.")
        return str(value)

    return map(checked, itertools.count(), values)


def inputs(values: Any, options: ReadOptions) -> Iterable[str]:
    """Returns the model's inputs from strings or, if it has a template, dicts or a DataFrame.

    What has a length is checked whole, and gives a list. Anything else is read as it is needed.
    """
    each = map(_refuse_long, itertools.count(), _each_input(values, options))
    return list(each) if isinstance(values, Sized) else each


def _each_input(values: Any, options: ReadOptions) -> Iterator[str]:
    if not (options.input_template or isinstance(values, Sized)):  # A stream is not read ahead.
        return each_text("inputs", values)
    items, has_columns = _items(values)
    if has_columns:
        items, is_reshaped = _as_examples("inputs", items, options, needs_target=False)
        if is_reshaped and not options.input_template:
            options = dataclasses.replace(options, input_template="{input}")
    template = options.template("input")
    if not template:
        return each_text("inputs", values if _is_frame(values) else items)
    if has_columns:
        rows = _field_texts("inputs", items, _features(values), options, needs_target=False)
        return map(template.fill, rows)

    @functools.cache  # An empty list is no mistake, whatever the template.
    def field() -> str:
        fix = "Give dicts or a DataFrame."
        return str(read_options.field_of_whole_text(options, "input", "a string", fix))

    return (template.fill({field(): text.strip()}) for text in each_text("inputs", items))


def _refuse_long(index: int, text: str) -> str:
    if len(text) > limits.TEXT_CHARACTERS:
        raise limits.text_too_long(f"inputs[{index}]")
    return text


def rows_to_save(name: str, data: Any, options: ReadOptions) -> list[dict[str, Any]]:
    """Returns the data as JSON objects that, read with the run's flags, give the same examples."""
    items, has_columns = _items(data)
    classes = _features(data)
    if has_columns:
        items, is_reshaped = _as_examples(name, items, options, needs_target=True)
        data = None if is_reshaped else data  # No longer a DataFrame's columns.
    if has_columns and not (options.says_what_is("input") or options.lenient_reading):
        sample, items = _sample(items)
        names = list(dict.fromkeys(itertools.chain(*sample)))
        if known := known_shapes.templates_of(names, sample, options):
            return _of_known_shape(name, items, classes, options, known)
        if sample:
            ExampleReader(options).maker_for(name, sample, {})  # It stops at text that is not used.
    is_nested = any("." in (options.column(side) or "") for side in SIDES)
    if has_columns and (classes or is_nested or columns.templates_for(options, True)):
        return list(_field_texts(name, items, classes, options, needs_target=True))
    keys = _keys_of_pairs(options)
    found = pairs(name, data if _is_frame(data) else items, options)
    return [dict(zip(keys, pair, strict=True)) for pair in found]


def rows_for_teacher(name: str, data: Any, options: ReadOptions) -> list[dict[str, Any]]:
    """Does the same for data in which targets may be missing, and inputs may be plain strings."""
    data = list(data) if isinstance(data, Iterator) else data
    with contextlib.suppress(UsageError):  # If that is for another cause, reading will name it.
        return rows_to_save(name, data, options)
    items, rows = _items(data)[0], list[Any]()
    for item in items if _is_ordered(items) and not _is_frame(items) else ():
        row = [item, None] if isinstance(item, str) else cells.from_python(item)
        is_pair = isinstance(row, list) and len(row) == 2
        rows.append(dict(zip(_keys_of_pairs(options), row, strict=True)) if is_pair else row)
    if rows and all(isinstance(row, dict) for row in rows):
        return rows
    return rows_to_save(name, data, options)  # It says what is wrong.


def _keys_of_pairs(options: ReadOptions) -> list[str]:
    keys = _saved_keys(options)
    for index, side in enumerate(SIDES):
        field = read_options.field_of_whole_text(options, side, "a pair", "Give dicts.")
        keys[index] = field or keys[index]
    if keys[0] == keys[1]:
        raise UsageError(f"The input and the target are both {keys[0]!r}. Give dicts, not pairs.")
    return keys


def _of_known_shape(
    name: str,
    items: Iterable[Any],
    classes: ClassNames,
    options: ReadOptions,
    known: Mapping[str, str],
) -> list[dict[str, Any]]:
    """Returns objects with the shape's own columns, in which the run finds the shape again."""
    filled = dataclasses.replace(options, input_template=known["input"])
    if "target" in known:
        filled = dataclasses.replace(filled, target_column=known["target"].strip("{}"))
    keys = {filled.target_column: options.target_column or "target"}
    rows = _field_texts(name, items, classes, filled, needs_target=True)
    return [{keys.get(k, k.removesuffix("?")): value for k, value in r.items()} for r in rows]


def _as_examples(
    name: str, items: Iterable[Any], options: ReadOptions, needs_target: bool
) -> tuple[Iterator[Any], bool]:
    """Returns a row for each example, and whether the items were chats or nested records."""
    rest = iter(items)
    first = list(itertools.islice(rest, 1))  # No more, since the items may come as they are needed.
    every, sample = itertools.chain(first, rest), list(map(cells.from_python, first))
    rows = (
        (f"Row {number}", cells.from_python(one) if isinstance(one, Mapping) else _NO_DICT)
        for number, one in enumerate(every)
    )
    given = Table("", list(sample[0]) if sample else [], sample, lambda _: rows)
    table = as_examples(given, options, needs_target)
    if table is given:
        return every, False

    def examples(table: Table) -> Iterator[dict[str, Any]]:
        for place, row in table.rows(table.names):
            if not isinstance(row, columns.BadRowError):
                yield {key: row.get(key) for key in table.names}
            elif needs_target and options.skip_bad_rows:
                yield dict.fromkeys(table.names)  # The reader skips and counts it.
            else:
                raise UsageError(f"{place} of {name}: {row.problem}. {row.fix}.")

    return examples(table) if table else iter(()), True


def _sample(items: Iterable[Any]) -> tuple[list[dict[str, Any]], Iterator[Any]]:
    """Returns the first rows as a file's would be, and all of the items."""
    rest = iter(items)
    first = limits.sample_of(rest, lambda _: 0)
    rows = [cells.from_python(item) for item in first if isinstance(item, Mapping)]
    return rows, itertools.chain(first, rest)


def pairs(name: str, data: Any, options: ReadOptions) -> list[Pair]:
    """Returns checked pairs from pairs, dicts or a DataFrame. Columns are chosen as for a file."""
    found = []
    for index, row in enumerate(_rows(name, data, options)):
        pair: Pair = (_cell(row[0]), _target_cell(row[1]))
        if None in pair and not options.skip_bad_rows:
            side = pair.index(None)
            raise UsageError(
                f"The {('input', 'target')[side]} in row {index} of {name} is {brief(row[side])}, "
                "which is not text. Mend it, or use skip_bad_rows=True."
            )
        found.append(pair)
    if not found:
        raise UsageError(f"{name} has no examples. Give at least one.")
    return found


def _items(data: Any) -> tuple[Any, bool]:
    """Returns the data's items, and whether they are rows with named columns."""
    if _is_frame(data):
        keys = list(data.columns)
        if keys == [0, 1]:  # A DataFrame that was made from pairs.
            return data, False
        rows = zip(*(data[key] for key in keys), strict=True)
        return (dict(zip(keys, row, strict=True)) for row in rows), True
    if not _is_ordered(data):
        return data, False
    rest = iter(data)
    first = list(itertools.islice(rest, 1))
    return itertools.chain(first, rest), any(isinstance(item, Mapping) for item in first)


def _features(data: Any) -> ClassNames:
    """Returns the class names of a `datasets.Dataset`."""
    features = None if _is_frame(data) else getattr(data, "features", None)
    to_dict = getattr(features, "to_dict", None)
    return class_names.in_features(to_dict()) if to_dict else {}


def _field_texts(
    name: str, items: Iterable[Any], classes: ClassNames, options: ReadOptions, needs_target: bool
) -> Iterator[dict[str, Any]]:
    """Yields for each row the text of each used field, under the name that the flags give it."""
    reader = ExampleReader(options, needs_target=needs_target)
    make = None
    for index, item in enumerate(items):
        if not isinstance(item, Mapping):
            raise UsageError(f"Row {index} of {name} is {brief(item)}. Give a dict for each row.")
        row = {str(key): value for key, value in item.items()}
        if make is None:
            make = reader.maker_for(name, [dict.fromkeys(row)], classes)
            for note in reader.notes:
                note.show()
        row = {column: cells.from_python(row.get(column)) for column in make.columns}
        try:
            make(row)
            fields = _fields(make, row, options)
        except columns.BadRowError as error:
            if not (needs_target and options.skip_bad_rows):
                skip = ", or use skip_bad_rows=True" if needs_target else ""
                raise UsageError(
                    f"Row {index} of {name}: {error.problem}. {error.fix}{skip}."
                ) from error
            # The reader skips and counts it.
            fields = dict.fromkeys(key for key, _, _ in _slots(make, options))
        yield fields
    if needs_target and make is None:
        raise UsageError(f"{name} has no examples. Give at least one.")


def _fields(make: ExampleMaker, row: dict[str, Any], options: ReadOptions) -> dict[str, Any]:
    values = [make.values(side, row) for side in range(len(make.sides))]
    found = {}
    for key, side, name in _slots(make, options):
        value = values[side][name]
        if side and name == make.labelled:  # The reader applies --labels, which must happen once.
            found[key] = make.as_label_keys(value)
        elif isinstance(value, list):
            found[key] = [make.text(side, name, one) for one in value]
        else:
            found[key] = make.text(side, name, value)
    return found


def _slots(make: ExampleMaker, options: ReadOptions) -> Iterator[tuple[str, int, str]]:
    """Yields each field's key in a saved object, its side and its name."""
    for index, side in enumerate(make.sides):
        for name in side.fields:
            key = name if options.template(SIDES[index]) else _saved_keys(options)[index]
            yield key, index, name


def _saved_keys(options: ReadOptions) -> list[str]:
    keys = [options.input_column or "input", options.target_column or "target"]
    if keys[0] == keys[1]:  # One flag has named its column as the other's usual name.
        keys[1 if options.input_column else 0] = "other"
    return keys


def _rows(name: str, data: Any, options: ReadOptions) -> Iterator[tuple[Any, ...]]:
    if _is_frame(data):
        yield from zip(*(data[key] for key in _keys(name, data.columns, options)), strict=True)
        return
    if not _is_ordered(data):
        raise UsageError(f"{name} must be a list of pairs, a DataFrame or a file's path.")
    keys: list[Any] = []
    for index, row in enumerate(data):
        if isinstance(row, Mapping):
            keys = keys or _keys(name, row, options)
            yield tuple(map(row.get, keys))
        elif _is_ordered(row) and len(both := tuple(row)) == 2:
            yield both
        else:
            raise UsageError(
                f"Row {index} of {name} is {brief(row)}. Give (input, target) pairs, or name "
                "several files with a pattern such as 'data/*.tsv'."
            )


def _keys(name: str, names: Iterable[Any], options: ReadOptions) -> list[Any]:
    keys = list(names)
    if keys == [0, 1] and not (options.input_column or options.target_column):
        return keys  # A DataFrame that was made from pairs.
    reader = ExampleReader(dataclasses.replace(options, input_template=None, target_template=None))
    by_name = {str(key): key for key in keys}
    return [by_name[one] for one in reader.maker_for(name, [dict.fromkeys(by_name)], {}).columns]


def _target_cell(value: Any) -> Cell:
    """Returns the target as text, or a list of references as a list of texts."""
    if not _is_ordered(value):
        return _cell(value)
    every = list(map(_cell, value))
    return None if None in every else list(map(str, every))


def _cell(value: Any) -> str | None:
    """Returns text or a number as text, and None for all else, such as a missing label's NaN."""
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return str(value)
    return str(value) if cells.is_text(value) else None


def _is_frame(value: Any) -> bool:
    return hasattr(value, "columns")


def _is_ordered(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Set)
