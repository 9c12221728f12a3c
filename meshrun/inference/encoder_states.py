"""Runs the encoder alone over packed rows, and gives each input its tokens' states."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from meshrun.inference import program_kinds
from meshrun.inference.runner import Example
from meshrun.inference.text_model import TextModel
from meshrun.inference.windows import chunks
from meshrun.job.spec import PACKED_INPUTS
from meshrun.layout.batching import USUAL_LENGTH

# In tokens. A longer row costs more in attention than it saves, and a larger batch is no faster.
_ROW_ON_A_CPU, _BATCH_ON_A_CPU = 64, 1024
Row = list[int]  # The numbers of the inputs that it holds.


def of(model: TextModel, inputs: Sequence[Sequence[int]]) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each input's number and its [tokens, d_model], longest first, a batch at a time."""
    runner, limit = model.runner, model.lengths["inputs"]
    plan, is_cpu = runner.job.plan, runner.job.target.platform == "cpu"
    kind, sizes = program_kinds.states(model.has_own_loop), list(map(len, inputs))
    if kind.rows_are_independent and not runner.job.has_experts:
        packed = _packed(sizes, _ROW_ON_A_CPU if is_cpu else USUAL_LENGTH, limit)
    else:
        packed = ((limit, [number]) for number in range(len(inputs)))
    for length, group in itertools.groupby(packed, key=lambda pair: pair[0]):
        most = max(1, _BATCH_ON_A_CPU // length) * plan.mesh.replicas if is_cpu else None
        for rows in chunks((row for _, row in group), most or plan.microbatch_size):
            examples = [_example([inputs[number] for number in row]) for row in rows]
            found = runner.map(kind, dict.fromkeys(PACKED_INPUTS, length), examples, "states", most)
            for row, states in zip(rows, found, strict=True):
                ends = np.cumsum([sizes[number] for number in row])
                yield from zip(row, np.split(states, ends), strict=False)


def _packed(sizes: Sequence[int], usual: int, limit: int) -> Iterator[tuple[int, Row]]:
    """Yields rows with their lengths. Each takes the longest input that fits, again and again."""
    waiting = sorted(range(len(sizes)), key=sizes.__getitem__)
    while waiting:
        room = length = min(limit, max(usual, 1 << (sizes[waiting[-1]] - 1).bit_length()))
        row = []
        while fitting := bisect.bisect(waiting, room, key=sizes.__getitem__):
            row.append(waiting.pop(fitting - 1))
            room -= sizes[row[-1]]
        yield length, row


def _example(inputs: Sequence[Sequence[int]]) -> Example:
    ids = [token for one in inputs for token in one]
    segments = [number for number, one in enumerate(inputs, 1) for _ in one]
    positions = [position for one in inputs for position in range(len(one))]
    return dict(zip(PACKED_INPUTS, (ids, segments, positions), strict=True))
