"""Packs several examples into each row, in the layout that Mesh-TF's models expect."""

from collections.abc import Mapping

import numpy as np

from meshrun.data.batches.tight_packing import tight_fit
from meshrun.data.examples import Examples
from meshrun.data.tokenizers import EOS

# Rows that stay open to a later, shorter example. More packs little tighter, and is slower.
_OPEN_ROWS = 16

Features = dict[str, np.ndarray]


class PackedRows:
    """Examples assigned to rows. Tokens are copied only for the rows that are asked for."""

    def __init__(
        self, examples: Examples, order: np.ndarray, lengths: Mapping[str, int], tight: bool = False
    ) -> None:
        """Packs the examples. `tight` pays off in rows whose lengths `row_shapes` chose."""
        self._tokens, self._starts, self._lengths = examples.tokens, examples.starts, lengths
        limits = list(lengths.values())
        self.sizes = sizes_in_rows(examples, limits)
        fit = tight_fit if tight else first_fit
        self.rows = [order[row] for row in fit(self.sizes[order], limits)]

    def features(self, start: int, stop: int) -> Features:
        rows = self.rows[start:stop]
        counts = np.array([len(row) for row in rows])
        chosen = np.concatenate(rows)
        row_of = np.repeat(np.arange(len(rows)), counts)
        segment = _counting_up(counts) + 1
        features = {}
        for index, (name, length) in enumerate(self._lengths.items()):
            sizes = self.sizes[chosen, index]
            position = _counting_up(sizes)
            is_text = position < np.repeat(sizes - 1, sizes)
            source = np.repeat(self._starts[chosen, index], sizes) + position
            ids = np.full(len(position), EOS, np.int32)
            ids[is_text] = self._tokens[source[is_text]]
            filled = np.arange(length) < np.bincount(row_of, sizes)[:, None]
            parts = {"": ids, "_segmentation": np.repeat(segment, sizes), "_position": position}
            for suffix, values in parts.items():
                features[name + suffix] = np.zeros(filled.shape, np.int32)
                features[name + suffix][filled] = values
        return features


def sizes_in_rows(examples: Examples, limits: list[int]) -> np.ndarray:
    """Returns each example's tokens with their EOS, which an example that is cut keeps."""
    return np.asarray(np.minimum(examples.lengths + 1, limits))


def first_fit(sizes: np.ndarray, limits: list[int]) -> list[list[int]]:
    """Puts each example, of one or two features, into the oldest open row that has room."""
    rows: list[list[int]] = []
    open_rows: list[tuple[list[int], list[int]]] = []
    for example, (first, last) in enumerate(sizes[:, [0, -1]].tolist()):
        for members, room in open_rows:
            if first <= room[0] and last <= room[1]:
                members.append(example)
                room[0] -= first
                room[1] -= last
                break
        else:
            rows.append([example])
            open_rows.append((rows[-1], [limits[0] - first, limits[-1] - last]))
            if len(open_rows) > _OPEN_ROWS:
                del open_rows[0]
    return rows


def feature_names(lengths: Mapping[str, int]) -> frozenset[str]:
    return frozenset(name + end for name in lengths for end in ("", "_segmentation", "_position"))


def pad_rows(features: Features, count: int) -> Features:
    """Fills a batch up with empty rows, which add nothing to the loss."""
    return {k: np.pad(v, [(0, count - len(v)), (0, 0)]) for k, v in features.items()}


def _counting_up(counts: np.ndarray) -> np.ndarray:
    """Returns 0, 1, ..., n - 1 for each n, joined together."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
