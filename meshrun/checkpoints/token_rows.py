"""The rows of new tokens, in the embedding and the output layer."""

import zlib
from collections.abc import Sequence

import numpy as np

_SPREAD = 0.5  # Times the stored rows' deviation, so a new token is no likelier than a rare one.


def pad_rows(table: np.ndarray, size: int) -> np.ndarray:
    """Returns a float32 copy padded to `size` rows with the mean row, which gets the mean logit."""
    widths = [(0, size - len(table)), *[(0, 0)] * (table.ndim - 1)]
    return np.pad(np.asarray(table, np.float32), widths, mode="mean")


def first_values(name: str, table: np.ndarray, ids: Sequence[int]) -> np.ndarray:
    """Draws a row for each id, around the mean of the rows before them.

    A table's spare rows will not do. Training has pushed them all the same way, so they are nearly
    equal, and a quantized model would take one new token for another.
    """
    table = np.asarray(table[: min(ids)], np.float32)
    seeds = ([zlib.crc32(name.encode()), number] for number in ids)
    noise = np.array([np.random.default_rng(s).standard_normal(table.shape[1:]) for s in seeds])
    return np.asarray(table.mean(0) + _SPREAD * table.std(0) * noise, np.float32)
