"""Streams the rows of a JSON document, in any of the layouts that pandas writes."""

import itertools
import pickle
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from meshrun.data.readers import limits
from meshrun.data.readers.columns import cells, column_names
from meshrun.errors import UsageError, summarize
from meshrun.io import console

_WRAPPERS = ("data", "rows", "records", "examples", "instances", "items")
_OPENING = {"start_map": dict, "start_array": list}
_CLOSING = ("end_map", "end_array")
_BATCH_CHARACTERS = 2**16


def is_one_row(value: Any) -> bool:
    """Whether a whole document is an example, and not a table of them."""
    if not isinstance(value, dict) or any(isinstance(value.get(k), list) for k in _WRAPPERS):
        return False
    return not all(isinstance(member, dict | list) for member in value.values())


def rows(path: str, chunks: Iterator[str], is_sequence: bool) -> Iterator[Any]:
    """Yields the document's rows. With `is_sequence`, each value at the top is one."""
    import ijson

    parser = _Parser(path, chunks)
    try:
        for kind, scalar in parser.events:
            if is_sequence:
                yield parser.value(kind, scalar)
            elif kind == "start_array":
                yield from (parser.value(*event) for _, event in parser.members())
            else:
                yield from _rows_of_object(path, parser)
    except (ijson.JSONError, UnicodeDecodeError) as error:
        reason = summarize(error).partition(".")[0][:80]
        raise UsageError(
            f"{path} is not valid JSON after {console.counted(parser.values, 'value')} ({reason}). "
            "Check that the file is whole, and name its --encoding if it is not UTF-8."
        ) from error


class _Parser:
    """Builds one small value at a time from ijson's events."""

    def __init__(self, path: str, chunks: Iterator[str]) -> None:
        import ijson

        self._path = path
        self.values = self.characters = self._value_began = self._parts = 0
        self.events = ijson.basic_parse(ijson.from_iter(self._utf8(chunks)), multiple_values=True)

    def members(self) -> Iterator[tuple[str | None, tuple[str, Any]]]:
        """Yields each member's key and first event. The caller must read the rest of the member."""
        for kind, scalar in self.events:
            if kind in _CLOSING:
                return
            yield (scalar, next(self.events)) if kind == "map_key" else (None, (kind, scalar))

    def value(self, kind: str, scalar: Any) -> Any:
        self._parts = 0
        value = self._build(kind, scalar, 1)
        self.values, self._value_began = self.values + 1, self.characters
        return value

    def _build(self, kind: str, scalar: Any, depth: int) -> Any:
        self._parts += 1
        if self._parts > limits.ROW_VALUES:
            raise limits.too_many_values(self._path)
        if kind not in _OPENING:
            return cells.from_python(scalar)
        if depth > limits.NESTING:
            raise limits.too_deep(self._path)
        found = [(key, self._build(*event, depth + 1)) for key, event in self.members()]
        return dict(found) if kind == "start_map" else [value for _, value in found]

    def _utf8(self, chunks: Iterator[str]) -> Iterator[bytes]:
        """Yields the text as UTF-8 with no byte order mark, which is all that ijson reads."""
        for chunk in chunks:
            if self.characters - self._value_began > limits.ROW_CHARACTERS:
                raise limits.too_long(self._path, "a row")
            text = chunk if self.characters else chunk.removeprefix("\ufeff")
            self.characters += len(chunk)
            yield text.encode(errors="surrogateescape")


class _Spooled:
    """A long list or object that is kept on disk, since a row needs a value from each of them."""

    def __init__(self, members: Iterator[Any], parser: _Parser, file: IO[bytes]) -> None:
        self.file, self.start, self.count = file, file.tell(), 0
        self.first: Any = None
        batch, began = [], parser.characters
        for key, value in members:
            self.first = self.first if self.count else value
            self.count += 1
            batch.append((key, value))
            if len(batch) == 256 or parser.characters - began > _BATCH_CHARACTERS:
                pickle.dump(batch, file)
                batch, began = [], parser.characters
        pickle.dump(batch, file)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        position, left = self.start, self.count
        while left:
            self.file.seek(position)
            batch = pickle.load(self.file)
            position, left = self.file.tell(), left - len(batch)
            yield from batch


def _rows_of_object(path: str, parser: _Parser) -> Iterator[Any]:
    parts: dict[str, _Spooled] = {}
    with tempfile.TemporaryFile() as file:
        outer = parser.members()
        for name, (kind, scalar) in outer:
            if kind not in _OPENING:
                parser.value(kind, scalar)  # Such as a version.
                continue
            members = ((key, parser.value(*event)) for key, event in parser.members())
            first = list(itertools.islice(members, 1))
            members = itertools.chain(first, members)  # type: ignore[assignment]
            if not parts and first and _is_row(str(name), first[0][0]):
                yield dict(members)
                yield from (parser.value(*event) for _, event in outer)
                return
            if name in _WRAPPERS and first and first[0][0] is None and type(first[0][1]) is dict:
                yield from (row for _, row in members)
                for _, event in outer:
                    parser.value(*event)
                return
            parts[str(name)] = _Spooled(members, parser, file)
            limits.check_columns(path, len(parts))
        yield from _rows_of_parts(path, parts)


def _is_row(name: str, first_key: str | None) -> bool:
    """Whether an object's first member is a row under its id, and not a column of values."""
    if first_key is None or first_key.isdecimal() or name in ("schema", "meta", "metadata", "info"):
        return False
    return not column_names.suggests(name, "input") and not column_names.suggests(name, "target")


def _rows_of_parts(path: str, parts: dict[str, _Spooled]) -> Iterator[Any]:
    if {"columns", "data"} <= parts.keys() and type(parts["data"].first) is list:
        limits.check_columns(path, parts["columns"].count)
        names = [str(name) for _, name in parts["columns"]]
        yield from (dict(zip(names, row, strict=False)) for _, row in parts["data"])
        return
    if len(parts) == 1 and isinstance((only := next(iter(parts.values()))).first, dict | list):
        yield from (row for _, row in only)
        return
    has_splits = all(type(part.first) is dict for part in parts.values())
    if has_splits or len({part.count for part in parts.values()}) != 1:
        raise UsageError(
            f"{path} is JSON, but not one table. Save one object for each example: one on each "
            "line, or all in one [...]."
        )
    for members in zip(*parts.values(), strict=True):
        if len({key for key, _ in members}) > 1:
            raise UsageError(
                f"The columns of {path} do not have the same rows in the same order. Save one "
                "object for each example."
            )
        yield dict(zip(parts, (value for _, value in members), strict=True))
