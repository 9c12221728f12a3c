"""Reads from an Arrow file's headers how large its compressed batches will be once expanded.

The numbers of the fields are those of Arrow's Message.fbs and File.fbs.
"""

import os
import struct
from collections.abc import Iterator
from typing import Any

import flatbuffers.table

FILE_MAGIC = b"ARROW1"
_CONTINUATION = -1
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3


class _Table:
    """A flatbuffer's table, which the offset at `place` points to."""

    def __init__(self, content: bytes, place: int = 0) -> None:
        self._content = content
        start = place + struct.unpack_from("<I", content, place)[0]
        self._table = flatbuffers.table.Table(content, start)

    def has(self, field: int) -> bool:
        return bool(self._offset(field))

    def number(self, field: int, form: str) -> int:
        place = self._table.Pos + self._offset(field)
        return int(struct.unpack_from(form, self._content, place)[0]) if self.has(field) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._content, self._table.Pos + self._offset(field))

    def structs(self, field: int, form: str) -> Iterator[tuple[int, ...]]:
        if offset := self._offset(field):
            start, size = self._table.Vector(offset), struct.calcsize(form)
            end = start + size * self._table.VectorLen(offset)
            yield from struct.iter_unpack(form, self._content[start:end])

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))


def compressed_batches(file: Any) -> Iterator[tuple[int, int]]:
    """Yields each batch's stored and expanded bytes. An uncompressed file yields nothing."""
    for message, body in _messages(file):
        kind = message.number(1, "<B")
        if kind not in (_DICTIONARY_BATCH, _RECORD_BATCH):
            continue
        batch = message.table(2).table(1) if kind == _DICTIONARY_BATCH else message.table(2)
        if not batch.has(3):  # A writer compresses all of its batches, or none.
            return
        # Each buffer begins with its expanded size, or with -1 if it is stored as it is.
        buffers = ((body + start, size) for start, size in batch.structs(2, "<qq") if size)
        expanded = sum(max(size, _number_at(file, start, "<q")) for start, size in buffers)
        yield message.number(3, "<q"), expanded


def _messages(file: Any) -> Iterator[tuple[_Table, int]]:
    """Yields each message's header, and where its body starts."""
    end = file.seek(0, os.SEEK_END)
    if _bytes_at(file, 0, len(FILE_MAGIC)) == FILE_MAGIC:
        footer_end = end - len(FILE_MAGIC) - 4
        size = _number_at(file, footer_end, "<i")
        footer = _Table(_bytes_at(file, footer_end - size, size))
        for start, _, _ in (*footer.structs(2, "<qi4xq"), *footer.structs(3, "<qi4xq")):
            yield from filter(None, [_message_at(file, start)])
        return
    start = 0
    while start < end and (found := _message_at(file, start)):
        yield found
        start = found[1] + max(0, found[0].number(3, "<q"))


def _message_at(file: Any, start: int) -> tuple[_Table, int] | None:
    """Returns a message's header and its body's start, or None at the end of a stream."""
    start += 4 * (_number_at(file, start, "<i") == _CONTINUATION)
    size = _number_at(file, start, "<i")
    return (_Table(_bytes_at(file, start + 4, size)), start + 4 + size) if size > 0 else None


def _number_at(file: Any, start: int, form: str) -> int:
    return int(struct.unpack(form, _bytes_at(file, start, struct.calcsize(form)))[0])


def _bytes_at(file: Any, start: int, size: int) -> bytes:
    file.seek(start)
    return bytes(file.read(size))
