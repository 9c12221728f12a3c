"""Opens JSON Lines, or a JSON document, as a table."""

import json
from collections.abc import Iterator
from typing import Any

from meshrun.data.readers import charsets, limits
from meshrun.data.readers.columns.cells import JsonNumber
from meshrun.data.readers.columns.columns import BadRowError
from meshrun.data.readers.formats import json_documents
from meshrun.data.readers.formats.table import Place, Rows, Source, Table, distinct_names
from meshrun.data.readers.lines import Line

_HEAD_CHARACTERS = 2**20
_DECODER = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber)


def looks_like_json_lines(first: str) -> bool:
    """Whether a file's first line is a JSON object."""
    try:
        return first.lstrip().startswith("{") and "\t" not in first and bool(json.loads(first))
    except (ValueError, RecursionError):
        return False


def open_table(source: Source) -> Table | None:
    path, encoding, form = source.path, source.options.encoding, "JSON Lines"
    values: Iterator[tuple[Place, Any]] = _values_of_lines(path, source.lines())
    head = _head(path, encoding)
    first, rest = _first_value(path, head)
    if _is_document(source, head, first, rest):
        chunks = charsets.text_chunks(path, encoding, source.remarks.note)
        is_sequence = isinstance(first, dict) and (bool(rest) or json_documents.is_one_row(first))
        form, items = "JSON", json_documents.rows(path, chunks, is_sequence)
        values = ((f"item {number}", item) for number, item in enumerate(items, 1))
    return Table.of(form, _rows(path, values))


def _head(path: str, encoding: str | None) -> str:
    head = ""
    for chunk in charsets.text_chunks(path, encoding, lambda _: None):
        head = (head + chunk).lstrip("\ufeff \t\r\n")
        if len(head) >= _HEAD_CHARACTERS:
            break
    return head


def _first_value(path: str, head: str) -> tuple[Any, str]:
    """Returns the first value and the text after it, or None if `head` holds no whole value."""
    try:
        value, end = _DECODER.raw_decode(head)
    except RecursionError:
        raise limits.too_deep(path) from None
    except ValueError:
        return None, ""
    return value, head[end:].strip()


def _is_document(source: Source, head: str, first: Any, rest: str) -> bool:
    top, *below = head.rstrip().replace("\r", "\n").split("\n", 1)
    if first is None:
        is_long = not below and source.has_suffix(".json")
        is_open = bool(below) and top.rstrip().endswith(("{", "[", ","))
        return head.startswith("[") or (head.startswith("{") and (is_long or is_open))
    if isinstance(first, list) and not all(isinstance(item, str) for item in first[:1] or [0]):
        return True
    if rest:
        return _first_value(source.path, top)[0] is None  # jq prints each over several lines.
    return bool(below) or (source.has_suffix(".json") and not json_documents.is_one_row(first))


def _values_of_lines(path: str, lines: Iterator[Line]) -> Iterator[tuple[int, Any]]:
    for number, text in lines:
        if not text.strip():
            continue
        if text.count(",") > limits.ROW_VALUES:  # Parsing them is what takes the memory.
            raise limits.too_many_values(f"{path}:{number}")
        try:
            value = _DECODER.decode(text)
        except RecursionError:
            raise limits.too_deep(f"{path}:{number}") from None
        except json.JSONDecodeError as error:
            value = BadRowError(f"not valid JSON ({error.msg})")
        is_nested = isinstance(value, dict | list) and sum(map(text.count, "[{")) > limits.NESTING
        if is_nested and _is_too_deep(value):
            raise limits.too_deep(f"{path}:{number}")
        yield number, value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.NESTING):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [one for items in inner for one in items if isinstance(one, dict | list)]
    return bool(level)


def _rows(path: str, values: Iterator[tuple[Place, Any]]) -> Rows:
    for place, value in values:
        if isinstance(value, dict | list) and len(value) > limits.COLUMNS:
            limits.check_columns(path, len(value))
        if isinstance(value, list):
            names = ["input", "target"] if len(value) == 2 else distinct_names([""] * len(value))
            value = dict(zip(names, value, strict=True))
        elif type(value) is str:
            value = {"input": value}
        is_row = isinstance(value, dict | BadRowError)
        yield place, value if is_row else BadRowError("not a JSON object")
