"""The inputs that wait for a slot, longest first. They are encoded shortly before their turn."""

import bisect
import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshrun.job.spec import PACKED_INPUTS
from meshrun.runtime.xla.programs import InferenceProgram, Tensors


class Input(NamedTuple):
    number: int
    ids: Sequence[int]
    is_prompt: bool  # For a language model, whose own sequence starts with the input.
    forced: Sequence[int]  # The tokens that its prediction starts with.
    limit: int  # The most tokens to decode after those.
    expected: int  # The tokens that its beams are expected to have, at most.
    key: tuple[int, int]  # For its samples.

    @property
    def first_tokens(self) -> list[int]:
        """What comes before the prediction in the decoder's sequence."""
        return [0, *self.ids] if self.is_prompt else [0]

    @property
    def encoded_length(self) -> int:
        return len(self.ids) + self.is_prompt

    def room_after(self, written: int) -> int:
        """Returns the positions of output that a cache needs, to go on after `written` tokens."""
        return min(len(self.forced) + self.limit, max(written, len(self.forced)) + 2)


class Staged(NamedTuple):
    one: Input
    start: int  # Of its tokens in the encoder's output.


class InputQueue:
    """Slots then hold inputs of like lengths, and the last to start are the soonest to end."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._waiting = sorted(inputs, key=lambda one: (one.encoded_length, -one.number))
        self._staged: collections.deque[Staged] = collections.deque()
        self._encoded: Tensors = {}
        self.median = len(self._waiting[len(inputs) // 2].ids)
        self.least_room = max(one.room_after(0) for one in inputs)

    def __len__(self) -> int:
        return len(self._waiting) + len(self._staged)

    @property
    def longest(self) -> int:
        heads = [*self._waiting[-1:], *([self._staged[0].one] if self._staged else [])]
        return max((len(one.ids) for one in heads), default=0)

    def take(
        self, most: int, encoder: InferenceProgram, weights: Tensors
    ) -> tuple[list[Staged], Tensors]:
        """Returns at least one input, and the keys and values that they were encoded to."""
        if not self._staged:
            self._encoded = {}  # So that the old and the new are not held at once.
            self._encoded = encoder(weights, self._pack(*encoder.portable.inputs["inputs"].shape))
        return [self._staged.popleft() for _ in range(min(most, len(self._staged)))], self._encoded

    def _pack(self, rows: int, length: int) -> dict[str, np.ndarray]:
        ids, segments, positions = packed = np.zeros((3, rows, length), np.int32)
        staged: list[Staged] = []
        for row in range(rows):
            used = 0
            while one := self._pop_to_fill(length - used, starts_row=not used):
                span = row, slice(used, used + one.encoded_length)
                staged.append(Staged(one, row * length + used))
                ids[span] = one.first_tokens if one.is_prompt else one.ids
                segments[span] = len(staged)
                positions[span] = np.arange(one.encoded_length)
                used += one.encoded_length
        self._staged.extend(sorted(staged, key=lambda each: -each.one.encoded_length))
        return dict(zip(PACKED_INPUTS, packed, strict=True))

    def _pop_to_fill(self, gap: int, starts_row: bool) -> Input | None:
        """Removes the longest input that fits, unless it would leave a gap that nothing fills."""

        def longest_within(length: int) -> int:
            return bisect.bisect(self._waiting, length, key=lambda one: one.encoded_length) - 1

        if (index := longest_within(gap)) < 0:
            return None
        shortest, left = self._waiting[0].encoded_length, gap - self._waiting[index].encoded_length
        if not starts_row and 0 < left < shortest and longest_within(gap - shortest) > 0:
            index = longest_within(gap - shortest)
        return self._waiting.pop(index)
