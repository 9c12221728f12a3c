"""Measures the rows of Arrow arrays without making them.

Dictionaries, runs and views store a repeated value once, so a small array can stand for gigabytes.
"""

import re
from typing import Any

import numpy as np

_VALUE_BYTES = 8  # For whatever is not text, and for each item of a list.


def can_repeat(kind: Any) -> bool:
    """Whether a type has a dictionary, runs or views, at any depth."""
    return bool(re.search(r"dictionary<|run_end_encoded<|_view\b", str(kind)))


def row_bytes(array: Any) -> np.ndarray:
    """Returns about how many bytes each row has once it is written out."""
    import pyarrow as pa

    kind, count, start = array.type, len(array), array.offset
    if isinstance(array, pa.ExtensionArray):
        return row_bytes(array.storage)
    if isinstance(array, pa.DictionaryArray):
        sizes = np.append(row_bytes(array.dictionary), 0)  # The last is that of a null.
        indices = np.nan_to_num(array.indices.to_numpy(zero_copy_only=False), nan=-1)
        return np.asarray(sizes[indices.astype(np.int64)])
    if isinstance(array, pa.RunEndEncodedArray):
        runs = np.searchsorted(array.run_ends.to_numpy(), start + np.arange(count), "right")
        return np.asarray(row_bytes(array.values)[runs])
    if isinstance(array, pa.StructArray):
        return sum(map(row_bytes, map(array.field, range(kind.num_fields))), np.zeros(count))
    if isinstance(array, pa.FixedSizeListArray):
        starts = (start + np.arange(count)) * kind.list_size
        return _of_lists(array.values, starts, starts + kind.list_size)
    if isinstance(array, pa.ListViewArray | pa.LargeListViewArray):
        starts, lengths = (_buffer(array, number, array.offsets.type) for number in (1, 2))
        return _of_lists(array.values, starts[:count], (starts + lengths)[:count])
    if isinstance(array, pa.ListArray | pa.LargeListArray) and count:  # Maps are among these.
        offsets = _buffer(array, 1, array.offsets.type)[: count + 1]
        return _of_lists(array.values, offsets[:-1], offsets[1:])
    if count and kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        width = pa.int64() if kind in (pa.large_string(), pa.large_binary()) else pa.int32()
        return np.diff(_buffer(array, 1, width)[: count + 1]).astype(float)
    if count and kind in (pa.string_view(), pa.binary_view()):  # A view begins with its length.
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * (start + count))
        return views[4 * start :: 4].astype(float)
    return np.full(count, float(getattr(kind, "byte_width", 0) if "binary" in str(kind) else 1))


def longest_in_dictionaries(array: Any) -> float:
    """Returns the bytes of the longest value that any of the array's dictionaries offers."""
    import pyarrow as pa

    if isinstance(array, pa.DictionaryArray):
        return float(row_bytes(array.dictionary).max(initial=0))
    if isinstance(array, pa.StructArray):
        return max(map(longest_in_dictionaries, array.flatten()), default=0)
    return longest_in_dictionaries(array.values) if hasattr(array, "values") else 0


def _of_lists(items: Any, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    if not len(starts):
        return np.zeros(0)
    first = starts.min()
    sizes = row_bytes(items.slice(first, ends.max() - first)) + _VALUE_BYTES
    before = np.append(0, np.cumsum(sizes))
    return np.asarray(before[ends - first] - before[starts - first])


def _buffer(array: Any, number: int, kind: Any) -> np.ndarray:
    """Returns one of the array's buffers of offsets or lengths, from its first row on."""
    buffer, width = array.buffers()[number], kind.byte_width
    return np.frombuffer(buffer, f"<i{width}", buffer.size // width)[array.offset :]
