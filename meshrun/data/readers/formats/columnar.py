"""Streams the rows of Parquet and Arrow files."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from meshrun.data.readers import limits
from meshrun.data.readers.columns import cells, class_names
from meshrun.data.readers.columns.class_names import ClassNames
from meshrun.data.readers.formats import columnar_batches
from meshrun.data.readers.formats.table import Rows, Table
from meshrun.errors import UsageError, summarize
from meshrun.io import storage

_PARQUET_ENDINGS = (".parquet", ".pq", ".parquet.gzip")
ENDINGS = (*_PARQUET_ENDINGS, ".arrow", ".arrows", ".feather")
_INFO = "dataset_info.json"


def is_columnar(path: str) -> bool:
    return path.lower().endswith(ENDINGS)


def info_beside(path: str) -> str | None:
    """The file in which `datasets` describes the features of this one."""
    info = os.path.join(os.path.dirname(path), _INFO)
    return info if is_columnar(path) and storage.is_file(info) else None


class ColumnarFile:
    def __init__(self, path: str, file: Any) -> None:
        self._path = path
        is_parquet = file.read(4) == b"PAR1" or path.lower().endswith(_PARQUET_ENDINGS)
        self._stored: columnar_batches.Parquet | columnar_batches.Arrow
        self._stored = (columnar_batches.Parquet if is_parquet else columnar_batches.Arrow)(
            path, file
        )
        self._schema = self._stored.schema
        self.names: list[str] = self._schema.names
        limits.check_columns(path, len(self.names))
        if repeated := [name for name in self.names if self.names.count(name) > 1]:
            raise UsageError(f"{path} has two columns named {repeated[0]!r}. Rename one.")

    def table(self, whole_rows: bool) -> Table:
        from pyarrow import types

        def numbered(needed: Sequence[str]) -> Rows:
            places = (f"row {number}" for number in itertools.count(1))
            return zip(places, self.rows(self.names if whole_rows else needed), strict=False)

        def stand_in(kind: Any) -> Any:
            """The schema tells what a sample of rows would, without reading unused columns."""
            if types.is_struct(kind):
                return {field.name: stand_in(field.type) for field in kind}
            if types.is_list(kind) or types.is_large_list(kind):
                return [stand_in(kind.value_type)]
            return "text" if "string" in str(kind) else None

        sample = {field.name: stand_in(field.type) for field in self._schema}
        return Table(self._stored.form, self.names, [sample], numbered, self.class_names())

    def class_names(self) -> ClassNames:
        recorded = (self._schema.metadata or {}).get(b"huggingface")
        features = json.loads(recorded).get("info", {}).get("features") if recorded else None
        if features is None and (info := info_beside(self._path)):
            features = storage.read_json(info).get("features")
        return class_names.in_features(features)

    def rows(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        """With these columns alone."""
        converters = [_converter(self._schema.field(name).type) for name in names]
        for batch in self._stored.batches(names):
            columns = [
                map(convert, batch.column(name).to_pylist())
                for name, convert in zip(names, converters, strict=True)
            ]
            for values in zip(*columns, strict=True):
                yield dict(zip(names, values, strict=True))


@contextlib.contextmanager
def opened(path: str) -> Iterator[ColumnarFile]:
    """A failure of the format, now or while rows are read, becomes one message."""
    try:
        import pyarrow  # Slow to import, and only these formats need it.
    except ImportError as error:
        raise UsageError(f"Reading {path} needs pyarrow. Run: pip install pyarrow") from error

    with storage.open_binary(path) as file, storage.reading(path):
        try:
            yield ColumnarFile(path, file)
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


def _converter(kind: Any) -> Callable[[Any], Any]:
    """From pyarrow's Python values to cells, where the value alone does not say enough."""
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
