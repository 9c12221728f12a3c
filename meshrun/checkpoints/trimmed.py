"""Stored weights, read with only some tokens in their embedding and their output layer."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from meshrun.checkpoints import token_rows
from meshrun.checkpoints.weights import Weights, is_slot
from meshrun.data.tokenizers.trimming import MULTIPLE
from meshrun.layout.batching import round_up

_TOKEN_AXES = {"/embedding": -2, "/logits/kernel": -1}  # By the end of a table's name.


def with_tokens(whole: Weights, ids: Sequence[int]) -> Weights:
    """Returns the weights with these tokens' rows, in this order. Without any ids, it keeps all."""
    return _Trimmed(whole, ids) if ids else whole


class _Trimmed:
    def __init__(self, whole: Weights, ids: Sequence[int]) -> None:
        self._whole, self._ids = whole, list(ids)
        self.name, self.folder = whole.name, whole.folder

    @property
    def step(self) -> int:
        return self._whole.step

    @property
    def identity(self) -> str:
        """The whole model's, which is what a run records as its start."""
        return self._whole.identity

    @functools.cached_property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        shapes = {}
        for name, shape in self._whole.shapes.items():
            sizes = list(shape)
            if axis := _token_axis(name):
                sizes[axis] = round_up(len(self._ids), MULTIPLE)
            if not (is_slot(name) and any(table in name for table in _TOKEN_AXES)):
                shapes[name] = tuple(sizes)
        return shapes

    def read(self, variable: str) -> np.ndarray:
        value = self._whole.read(variable)
        if not (axis := _token_axis(variable)):
            return value
        rows = token_rows.pad_rows(
            np.moveaxis(value, axis, 0)[self._ids], self.shapes[variable][axis]
        )
        return np.moveaxis(rows.astype(value.dtype), 0, axis)


def _token_axis(variable: str) -> int | None:
    return next((axis for end, axis in _TOKEN_AXES.items() if variable.endswith(end)), None)
