"""Writes embeddings as they come: as one array, or beside their rows in Parquet or JSON Lines."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from meshrun.cluster import hosts
from meshrun.data.readers.columns.cells import JsonNumber
from meshrun.data.readers.input_files import SeveralInputs
from meshrun.data.readers.record import Record
from meshrun.data.writers import line_output, overwriting, record_output
from meshrun.errors import UsageError

COLUMN = "embedding"
Write = Callable[[Sequence[Record], Sequence[np.ndarray]], None]
# For each kind of cell, its type in Parquet and how it gets there.
_PARQUET_TYPES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "whole": ("int64", int),
    "number": ("float64", float),
    "bool": ("bool", bool),
    "text": ("string", lambda cell: cell.encode(errors="backslashreplace")),
    "json": ("string", lambda cell: record_output.as_json(cell).encode(errors="backslashreplace")),
}


def check_name(path: str, is_pooled: bool) -> None:
    if _ending(path) not in ("", ".npy", ".parquet", ".jsonl"):
        raise UsageError(f"Embeddings cannot go into {path}. Name a .npy, .parquet or .jsonl file.")
    if _ending(path) == ".npy" and not is_pooled:
        raise UsageError(
            "Texts differ in length, so their tokens' states are not one array. With "
            "--pooling=none, name a .parquet or .jsonl file."
        )


@contextlib.contextmanager
def writer(path: str, files: SeveralInputs) -> Iterator[Write]:
    """Yields a function that writes some rows of `files`. The file appears once it is complete."""
    if not hosts.is_first():
        yield lambda *_: None
    elif _ending(path) in (".npy", ".parquet"):
        line_output.check_destination(path, files.paths)
        with (
            overwriting.output_file(path) as file,
            _npy(file) if _ending(path) == ".npy" else _parquet(file, files) as write,
        ):
            yield write
    else:
        form = record_output.Format.JSON
        with record_output.record_writer(path, form, files.column_names, files.paths) as lines:

            def write_lines(records: Sequence[Record], vectors: Sequence[np.ndarray]) -> None:
                for record, vector in zip(records, vectors, strict=True):
                    lines.write(record, {COLUMN: JsonNumber(_as_json(vector))})

            yield write_lines


def _ending(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _as_json(values: np.ndarray) -> str:
    """Returns nested lists, with no more digits than float32 has."""
    return f"[{', '.join(map(_as_json, values) if values.ndim > 1 else values.astype(str))}]"


@contextlib.contextmanager
def _npy(file: Any) -> Iterator[Write]:
    """Writes the header again as the array grows. NumPy pads it so that its size stays the same."""
    rows = 0

    def write(_: Sequence[Record], vectors: Sequence[np.ndarray]) -> None:
        nonlocal rows
        rows += len(vectors)
        file.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, len(vectors[0]))}
        np.lib.format.write_array_header_1_0(file, header)
        file.seek(0, os.SEEK_END)
        file.write(np.stack(vectors, dtype="<f4").tobytes())

    yield write


@contextlib.contextmanager
def _parquet(file: Any, files: SeveralInputs) -> Iterator[Write]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    kinds = _kinds_of_columns(files)
    names = [*record_output.kept_names(kinds, [COLUMN]), COLUMN]
    opened: list[Any] = []

    def column(records: Sequence[Record], name: str) -> Any:
        arrow_type, convert = _PARQUET_TYPES[kinds[name]]
        cells = (record.columns.get(name) for record in records)
        return pa.array([None if cell is None else convert(cell) for cell in cells], arrow_type)

    def write(records: Sequence[Record], vectors: Sequence[np.ndarray]) -> None:
        flat = np.concatenate(vectors, axis=None)
        nested = pa.FixedSizeListArray.from_arrays(flat, vectors[0].shape[-1])
        if vectors[0].ndim > 1:
            nested = pa.ListArray.from_arrays(np.cumsum([0, *map(len, vectors)]), nested)
        table = pa.table([*(column(records, name) for name in kinds), nested], names)
        if not opened:  # A dictionary of floats that never repeat would only take time.
            opened.append(pq.ParquetWriter(file, table.schema, use_dictionary=names[:-1]))
        opened[0].write_table(table)

    try:
        yield write
    finally:
        for one in opened:
            one.close()


def _kinds_of_columns(files: SeveralInputs) -> dict[str, str]:
    """Returns the kind that holds all of each column's cells, since Parquet must know it first."""
    found: dict[str, set[str]] = {}
    for row in files.rows():
        for name, cell in row.items():
            found.setdefault(name, set()).update([] if cell is None else [_kind_of(cell)])

    def widest(kinds: set[str]) -> str:
        kinds = kinds - {"whole"} if "number" in kinds else kinds
        return "json" if len(kinds) > 1 else min(kinds, default="text")

    return {name: widest(kinds) for name, kinds in found.items()}


def _kind_of(cell: Any) -> str:
    if isinstance(cell, JsonNumber) and re.fullmatch(r"-?\d+", cell):
        return "whole" if len(cell) <= 20 and abs(int(cell)) < 2**63 else "json"
    kinds = {JsonNumber: "number", bool: "bool", list: "json", dict: "json"}
    return kinds.get(type(cell), "text")
