"""Tokenized examples, held as two flat arrays."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class Examples:
    """Token ids without EOS, example after example and feature after feature."""

    lengths: np.ndarray  # [examples, features]
    tokens: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        flat = self.lengths.ravel()
        return (np.cumsum(flat) - flat).reshape(self.lengths.shape)

    @classmethod
    def of(cls, examples: Sequence[Sequence[Sequence[int] | np.ndarray]]) -> "Examples":
        lengths = np.array([[len(ids) for ids in example] for example in examples], np.int32)
        ids = itertools.chain.from_iterable(itertools.chain.from_iterable(examples))
        return cls(lengths, np.fromiter(ids, np.int32, int(lengths.sum())))

    @classmethod
    def joined(cls, parts: Sequence["Examples"]) -> "Examples":
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(lengths, np.concatenate([part.tokens for part in parts]))

    def documents(self, order: np.ndarray) -> list[np.ndarray]:
        """Returns the ids of examples that have one feature, in this order."""
        each = np.split(self.tokens, self.starts[1:, 0])
        return [each[index] for index in order]

    def between(self, start: int, stop: int) -> "Examples":
        first, last = self.lengths[:start].sum(), self.lengths[:stop].sum()
        return Examples(self.lengths[start:stop], self.tokens[first:last])
