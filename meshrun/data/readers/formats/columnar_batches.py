"""Reads Parquet and Arrow in batches of bounded memory, and refuses what expands past the limit."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

from meshrun.data.readers import limits
from meshrun.data.readers.formats import arrow_headers, arrow_sizes
from meshrun.io import storage

_BATCH_ROWS, _BATCH_BYTES = 256, 2**25
_MEASURED_ROWS = 2**16  # At a time.
_BUFFER_BYTES = 2**20  # Without a buffer, pyarrow reads a column's whole row group at once.
_TRIED_BYTES = 2**26


class Parquet:
    form = "Parquet"

    def __init__(self, path: str, file: Any) -> None:
        self._path, self._file, self._size = path, file, storage.size_of(path)
        self._whole = self._open()
        self.schema = self._whole.schema_arrow
        self._groups = list(map(self._whole.metadata.row_group, range(self._whole.num_row_groups)))
        self._stated_bytes = sum(group.total_byte_size for group in self._groups)
        limits.check_expansion(path, self._size, self._stated_bytes)

    def batches(self, names: Sequence[str]) -> Iterator[Any]:
        expanded: float = self._stated_bytes
        for number, group in enumerate(self._groups):
            row = 1.0
            for name in names if group.num_rows else ():
                longest, repeated = self._measure(number, name)
                row, expanded = row + longest, expanded + repeated
                limits.check_expansion(self._path, self._size, expanded)
            yield from self._whole.iter_batches(_rows_for(row), [number], names, use_threads=False)

    def _measure(self, number: int, name: str) -> tuple[float, float]:
        """Returns the bytes that a column's row may need, and those that its repeats add.

        The metadata counts a dictionary's value once, however often it is used.
        """
        group = self._groups[number]
        chunks = [
            group.column(index)
            for index, path in enumerate(self._whole.reader.column_paths)
            if path[0] == name
        ]
        stated = sum(chunk.total_uncompressed_size for chunk in chunks)
        values = sum(chunk.num_values for chunk in chunks)
        if values > limits.ROW_VALUES * group.num_rows:
            raise limits.too_many_values(self._path)
        if any("DELTA_BYTE_ARRAY" in chunk.encodings for chunk in chunks):
            return stated, 0  # Each value may repeat the one before, and no reader can tell.
        row = (stated + values) / group.num_rows
        coded = [c.path_in_schema for c in chunks if c.physical_type == "BYTE_ARRAY"]
        if not (coded and any(chunk.has_dictionary_page for chunk in chunks)):
            return row, 0
        as_stored = self._open(metadata=self._whole.metadata, read_dictionary=coded)

        def arrays(rows: int) -> Iterator[Any]:
            batches = as_stored.iter_batches(rows, [number], [name], use_threads=False)
            return (batch.column(name) for batch in batches)

        longest = arrow_sizes.longest_in_dictionaries(next(arrays(_rows_for(row))))
        if longest * values <= limits.EXPANSION * sum(c.total_compressed_size for c in chunks):
            return max(row, longest * values / group.num_rows), 0
        total = 0.0
        for sizes in map(arrow_sizes.row_bytes, arrays(_MEASURED_ROWS)):
            row, total = max(row, sizes.max(initial=0)), total + sizes.sum()
            limits.check_expansion(self._path, self._size, total)
        return row, max(0, total - stated)

    def _open(self, **options: Any) -> Any:
        import pyarrow.parquet

        return pyarrow.parquet.ParquetFile(
            self._file, buffer_size=_BUFFER_BYTES, pre_buffer=False, **options
        )


class Arrow:
    form = "Arrow"

    def __init__(self, path: str, file: Any) -> None:
        self._path, self._file, self._size = path, file, storage.size_of(path)
        self.schema = self._open().schema
        expanded = 0
        try:
            for stored, batch in arrow_headers.compressed_batches(file):
                expanded += batch
                limits.check_expansion(path, self._size, expanded)
                limits.check_batch(path, stored, batch)
        except (struct.error, TypeError) as error:
            raise ValueError("a batch's header is damaged or missing") from error

    def batches(self, names: Sequence[str]) -> Iterator[Any]:
        repeating = [name for name in names if arrow_sizes.can_repeat(self.schema.field(name).type)]
        # Using all that the limit allows would take minutes, and merely measuring it does not.
        for _ in self._measure_parts(repeating) if repeating else ():
            if self._file.tell() > _TRIED_BYTES:
                break
        for part, rows in self._measure_parts(repeating):
            yield from _slices(part, rows)

    def _measure_parts(self, names: Sequence[str]) -> Iterator[tuple[Any, int]]:
        """Yields parts of the stored batches, each with how many of its rows fit in memory."""
        reader, expanded = self._open(), 0.0
        is_file = hasattr(reader, "num_record_batches")
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            for part in _slices(batch, _MEASURED_ROWS):
                columns = [arrow_sizes.row_bytes(part.column(name)) for name in names]
                expanded += sum(sizes.sum() for sizes in columns)
                limits.check_expansion(self._path, self._size, expanded)
                yield part, _rows_for(1 + sum(sizes.max() for sizes in columns))

    def _open(self) -> Any:
        import pyarrow.ipc

        self._file.seek(0)
        is_file = self._file.read(len(arrow_headers.FILE_MAGIC)) == arrow_headers.FILE_MAGIC
        self._file.seek(0)
        return (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(self._file)


def _rows_for(row_bytes: float) -> int:
    return max(1, min(_BATCH_ROWS, int(_BATCH_BYTES / max(1, row_bytes))))


def _slices(batch: Any, rows: int) -> Iterator[Any]:
    return (batch.slice(start, rows) for start in range(0, batch.num_rows, rows))
