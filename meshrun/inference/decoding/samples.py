"""Which random numbers a sample draws. They follow from its input, and not from its place."""

import functools
import hashlib
import sqlite3
import struct
import weakref
from collections.abc import Sequence

import numpy as np


def key(seed: int, sample: int, ids: Sequence[int]) -> tuple[int, int]:
    """Returns the random key of an input's nth sample."""
    content = np.array([seed, sample, *ids], "<i8").tobytes()
    return struct.unpack("<2I", hashlib.blake2b(content, digest_size=8).digest())


class SampleNumbers:
    """Counts the samples drawn for each input, in a temporary file so that memory stays flat."""

    @functools.cached_property
    def _drawn(self) -> sqlite3.Connection:
        table = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, table.close)
        table.execute("CREATE TABLE drawn (input BLOB PRIMARY KEY, count INTEGER) WITHOUT ROWID")
        return table

    def take(self, ids: Sequence[int], count: int) -> range:
        """Returns the numbers of this input's next `count` samples."""
        digest = hashlib.blake2b(np.array(ids, "<i8").tobytes(), digest_size=16).digest()
        row = self._drawn.execute("SELECT count FROM drawn WHERE input = ?", [digest]).fetchone()
        first = row[0] if row else 0
        self._drawn.execute("REPLACE INTO drawn VALUES (?, ?)", [digest, first + count])
        return range(first, first + count)
