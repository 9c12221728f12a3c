"""Reads a bundle's .index file: a LevelDB table of protocol buffers, one for each tensor."""

import dataclasses
import struct
from collections.abc import Iterator
from typing import Any

import cramjam
import google_crc32c

_FOOTER_BYTES, _MAGIC = 48, struct.pack("<Q", 0xDB4775248B80FB57)
_SNAPPY = 1
_NESTED, _FOUR_BYTES = 2, 5  # Wire types. The entries' other fields are varints.
# By their numbers in TensorFlow's types.proto.
_DTYPES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    9: "int64",
    10: "bool",
    14: "bfloat16",
    19: "float16",
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """TensorFlow's BundleEntryProto."""

    dtype: str | None  # None for a type that no weight has, such as text.
    shape: tuple[int, ...]
    shard: int
    offset: int
    size: int
    checksum: int
    is_partitioned: bool


def parse(index: bytes) -> tuple[int, dict[str, Entry]]:
    """Returns the number of data files, and each tensor's entry."""
    if len(index) < _FOOTER_BYTES or not index.endswith(_MAGIC):
        raise ValueError("its index is cut short")
    _, _, *index_block = _varints(index[-_FOOTER_BYTES:], 0, 4)[0]
    table = {
        key: value
        for _, handle in _pairs(_block(index, *index_block))
        for key, value in _pairs(_block(index, *_varints(handle, 0, 2)[0]))
    }
    header = dict(_fields(table.pop(b"")))
    # The slices of a partitioned variable have binary keys, which begin with a zero.
    return header[1], {key.decode(): _entry(value) for key, value in table.items() if key[0]}


def masked_checksum(content: bytes) -> int:
    """Returns the CRC-32C, rotated and offset as LevelDB stores it."""
    crc = google_crc32c.value(content)
    return int((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _entry(message: bytes) -> Entry:
    fields = dict(_fields(message))
    dims = (dict(_fields(dim)) for number, dim in _fields(fields.get(2, b"")) if number == 2)
    return Entry(
        dtype=_DTYPES.get(fields.get(1, 0)),
        shape=tuple(dim.get(1, 0) for dim in dims),
        shard=fields.get(3, 0),
        offset=fields.get(4, 0),
        size=fields.get(5, 0),
        checksum=fields.get(6, 0),
        is_partitioned=7 in fields,
    )


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Yields a protocol buffer's fields by number, since only TensorFlow has the schema."""
    position = 0
    while position < len(message):
        (tag,), position = _varints(message, position, 1)
        number, wire_type = divmod(tag, 8)
        if wire_type == _FOUR_BYTES:
            yield number, struct.unpack_from("<I", message, position)[0]
            position += 4
            continue
        (value,), position = _varints(message, position, 1)
        if wire_type == _NESTED:
            yield number, message[position : position + value]
            position += value
        else:
            yield number, value


def _block(table: bytes, offset: int, size: int) -> bytes:
    """Returns a block's content. A byte for its compression follows it, and then a checksum."""
    content = table[offset : offset + size + 1]
    if masked_checksum(content) != struct.unpack_from("<I", table, offset + size + 1)[0]:
        raise ValueError("its index does not match its checksum")
    if content[-1] == _SNAPPY:
        return bytes(cramjam.snappy.decompress_raw(content[:-1]))
    return content[:-1]


def _pairs(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields a block's keys and values. A key omits the prefix that it shares with the last."""
    (restarts,) = struct.unpack("<I", block[-4:])
    key, position = b"", 0
    while position < len(block) - 4 * (restarts + 1):
        (shared, rest, size), position = _varints(block, position, 3)
        key = key[:shared] + block[position : position + rest]
        position += rest + size
        yield key, block[position - size : position]


def _varints(content: bytes, position: int, count: int) -> tuple[list[int], int]:
    """Returns `count` numbers of seven bits a byte, and the position after them."""
    numbers: list[int] = []
    number = shift = 0
    while len(numbers) < count:
        number |= (content[position] & 0x7F) << shift
        shift += 7
        if content[position] < 0x80:
            numbers.append(number)
            number = shift = 0
        position += 1
    return numbers, position
