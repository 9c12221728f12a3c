"""The inputs that wait for a slot. They are encoded in packed rows, shortly before their turn."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshrun.job.spec import PACKED_INPUTS
from meshrun.runtime.xla.programs import InferenceProgram, Tensors

_LOOK_AHEAD = 16  # Inputs that may be passed over in search of one that fills a row.


class Input(NamedTuple):
    number: int
    ids: Sequence[int]
    is_prefix: bool  # For a language model, whose own sequence starts with the input.
    limit: int  # The most tokens to decode.
    expected: int  # The tokens that its beams are expected to have, at most.
    key: tuple[int, int]  # For its samples.

    @property
    def first_tokens(self) -> list[int]:
        """What the decoder's sequence starts with."""
        return [0, *self.ids] if self.is_prefix else [0]


class Staged(NamedTuple):
    one: Input
    start: int  # Of its tokens in the encoder's output.


class InputQueue:
    def __init__(
        self, encoder: InferenceProgram, weights: Tensors, inputs: Sequence[Input], slots: int
    ) -> None:
        self._encoder = encoder
        self._weights = weights
        self._waiting = collections.deque(_longest_of_the_last_first(inputs, slots))
        self._staged: collections.deque[Staged] = collections.deque()
        self._encoded: Tensors = {}

    def __len__(self) -> int:
        return len(self._waiting) + len(self._staged)

    def take(self, most: int) -> tuple[list[Staged], Tensors]:
        """Returns at least one input, and the keys and values that they were encoded to."""
        if not self._staged:
            self._encoded = {}  # So that the old and the new are not held at once.
            self._encoded = self._encoder(self._weights, self._pack(), 0, 0)
        return [self._staged.popleft() for _ in range(min(most, len(self._staged)))], self._encoded

    def clear(self) -> None:
        self._staged.clear()
        self._waiting.clear()

    def _pack(self) -> dict[str, np.ndarray]:
        rows, length = self._encoder.portable.inputs["inputs"].shape
        ids, segments, positions = packed = np.zeros((3, rows, length), np.int32)
        used = [0] * rows
        passed_over: list[Input] = []
        while self._waiting and len(passed_over) < _LOOK_AHEAD:
            one = self._waiting.popleft()
            tokens = one.first_tokens if one.is_prefix else one.ids
            row = next((row for row in range(rows) if used[row] + len(tokens) <= length), None)
            if row is None:
                passed_over.append(one)
                continue
            span = row, slice(used[row], used[row] + len(tokens))
            self._staged.append(Staged(one, row * length + used[row]))
            ids[span] = tokens
            segments[span] = len(self._staged)
            positions[span] = np.arange(len(tokens))
            used[row] += len(tokens)
        self._waiting.extendleft(reversed(passed_over))
        return dict(zip(PACKED_INPUTS, packed, strict=True))


def _longest_of_the_last_first(inputs: Sequence[Input], slots: int) -> list[Input]:
    """Sorts the last inputs longest first, so that few slots idle at the end."""
    cut = max(0, len(inputs) - 4 * slots)
    return [*inputs[:cut], *sorted(inputs[cut:], key=lambda one: -len(one.ids))]
