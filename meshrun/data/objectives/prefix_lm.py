"""T5's prefix language modelling. Given the same seeds, t5's functions cut at the same places."""

from typing import TYPE_CHECKING

import numpy as np

from meshrun.data import philox
from meshrun.data.examples import Examples
from meshrun.data.objectives.objective import Lengths, Objective, Transform, chunks_of, too_short

if TYPE_CHECKING:
    from meshrun.data.tokenizers.vocabulary import Vocabulary


def shortest_prefix(length: int, density: float) -> int:
    """Returns the fewest tokens before a cut, such that `density` of them follow it on average."""
    return min(length - 1, max(1, round((1 - 2 * density) * (length - 1))))


def cut(
    chunks: list[np.ndarray], density: float, random: np.random.Generator
) -> list[list[np.ndarray]]:
    """Cuts each chunk in two, at a random place."""
    seeds = random.integers(2**31, size=(len(chunks), 2), dtype=np.int32)
    pairs = []
    for ids, bits in zip(chunks, philox.stateless_bits(seeds, 1)[:, 0].tolist(), strict=True):
        least = shortest_prefix(len(ids), density)
        pairs.append(np.split(ids, [least + bits % (len(ids) - least)]))
    return pairs


def _transform(lengths: Lengths, vocabulary: "Vocabulary", *_: object) -> Transform:
    first = vocabulary.bos_ids
    # Each side needs a place for EOS, and has at least one token fewer than its chunk.
    room = min(lengths["inputs"] - 1, lengths["targets"]) - len(first)
    if room < 2:
        raise too_short("prefix_lm", lengths)

    def examples(documents: list[np.ndarray], random: np.random.Generator) -> Examples:
        chunks = [chunk for ids in documents for chunk in chunks_of(ids[len(first) :], room)]
        pairs = cut([chunk for chunk in chunks if len(chunk)], 0.5, random)
        return Examples.of([[np.insert(side, 0, first) for side in pair] for pair in pairs])

    return examples


PREFIX_LM = Objective("prefix_lm", _transform, target_length=lambda inputs, _: inputs)
