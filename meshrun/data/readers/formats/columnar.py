"""Streams the rows of Parquet and Arrow files."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from meshrun.data.readers import compression, limits
from meshrun.data.readers.columns import cells, class_names
from meshrun.data.readers.formats.columnar_batches import Arrow, Parquet
from meshrun.data.readers.formats.table import Rows, Source, Table
from meshrun.errors import UsageError, summarize
from meshrun.io import storage


def open_parquet(source: Source) -> Table:
    return source.files.enter_context(_open(source, is_parquet=True))


def open_arrow(source: Source) -> Table:
    """Opens Arrow's file or stream, or Parquet that was saved under such a name."""
    return source.files.enter_context(_open(source, is_parquet=False))


def info_beside(path: str) -> str | None:
    """Returns the file in which `datasets` describes this one's features, if there is one."""
    info = os.path.join(os.path.dirname(path), "dataset_info.json")
    return info if storage.is_file(info) else None


@contextlib.contextmanager
def _open(source: Source, is_parquet: bool) -> Iterator[Table]:
    """Opens the table, and turns pyarrow's errors, now or while rows are read, into one message."""
    path = source.path
    try:
        import pyarrow  # Slow to import, and only these formats need it.
    except ImportError as error:
        raise UsageError(f"Reading {path} needs pyarrow. Run: pip install pyarrow") from error

    with compression.open_seekable(path) as file, storage.reading(path):
        try:
            reader = Parquet if file.read(4) == b"PAR1" or is_parquet else Arrow
            yield _table(source, reader(path, file))
        except UsageError:
            raise
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            file.seek(0)
            is_pointer = file.read(64).startswith(b"version https://git-lfs")
            fix = "It is a Git LFS pointer: run `git lfs pull`." if is_pointer else ""
            raise UsageError(
                f"Cannot read {path} as Parquet or Arrow: {summarize(error).rstrip('.')}. "
                + (fix or "Check that the file is whole, and is what its name says.")
            ) from error


def _table(source: Source, stored: Parquet | Arrow) -> Table:
    schema, names = stored.schema, stored.schema.names
    limits.check_columns(source.path, len(names))
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{source.path} has two columns named {repeated[0]!r}. Rename one.")

    def rows(needed: Sequence[str]) -> Rows:
        wanted, numbers = names if source.whole_rows else needed, itertools.count(1)
        converters = {name: _converter(schema.field(name).type) for name in wanted}
        for batch in stored.batches(wanted):
            columns = [map(converters[name], batch.column(name).to_pylist()) for name in wanted]
            for values in zip(*columns, strict=True):
                yield f"row {next(numbers)}", dict(zip(wanted, values, strict=True))

    recorded = (schema.metadata or {}).get(b"huggingface")
    features = json.loads(recorded).get("info", {}).get("features") if recorded else None
    if features is None and (info := info_beside(source.path)):
        features = storage.read_json(info).get("features")
    sample = {field.name: _stand_in(field.type) for field in schema}
    return Table(stored.form, names, [sample], rows, class_names.in_features(features))


def _stand_in(kind: Any) -> Any:
    """Returns a value of this type, so that a sample row needs no unused column to be read."""
    from pyarrow import types

    if types.is_struct(kind):
        return {field.name: _stand_in(field.type) for field in kind}
    if types.is_list(kind) or types.is_large_list(kind):
        return [_stand_in(kind.value_type)]
    return "text" if "string" in str(kind) else None


def _converter(kind: Any) -> Callable[[Any], Any]:
    """Returns a function that turns pyarrow's Python values of this type into cells."""
    from pyarrow import types

    convert: Callable[[Any], Any]
    if types.is_float32(kind):  # As a Python float, 3.8 would read 3.799999952316284.
        convert = lambda value: cells.from_python(np.float32(value))  # noqa: E731
    elif types.is_map(kind):
        item = _converter(kind.item_type)
        convert = lambda pairs: {str(key): item(value) for key, value in pairs}  # noqa: E731
    elif types.is_struct(kind):
        inner = {field.name: _converter(field.type) for field in kind}
        convert = lambda value: {n: of(value[n]) for n, of in inner.items()}  # noqa: E731
    elif types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        item = _converter(kind.value_type)
        convert = lambda values: list(map(item, values))  # noqa: E731
    else:
        return cells.from_python
    return lambda value: None if value is None else convert(value)
