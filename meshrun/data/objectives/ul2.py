"""UL2's mixture of denoisers (Tay et al., 2022). Each example begins with its mode's tag."""

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np

from meshrun.data.examples import Examples
from meshrun.data.objectives import prefix_lm, span_corruption
from meshrun.data.objectives.objective import Lengths, Objective, Transform, too_short
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.settings import Settings, fields

if TYPE_CHECKING:
    from meshrun.data.tokenizers.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True)
class _Spans:
    """The regular and the extreme denoisers, which hide spans behind sentinels."""

    mean_span: float
    density: float
    sentinels: np.ndarray

    def _noise(self, length: int) -> int:
        return max(1, min(round(length * self.density), length - 1))

    def fits(self, length: int, inputs: int, targets: int) -> bool:
        noise = self._noise(length)
        spans = math.ceil(noise / self.mean_span)
        is_short = length - noise + spans <= inputs and noise + spans <= targets
        return is_short and spans <= len(self.sentinels)

    def __call__(self, ids: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
        noise = self._noise(len(ids))
        # Rounded at random, or 1.4 spans of 64 tokens would always be one span of 90.
        spans = int(noise / self.mean_span + random.random())
        spans = max(1, min(spans, len(ids) - noise))
        is_noise = span_corruption.noise_mask(len(ids), noise, spans, *random.random((2, len(ids))))
        return span_corruption.sides(ids, is_noise, self.sentinels)


@dataclasses.dataclass(frozen=True)
class _Suffix:
    """The sequential denoiser, which hides a text's end."""

    density: float

    def fits(self, length: int, inputs: int, targets: int) -> bool:
        longest_suffix = length - prefix_lm.shortest_prefix(length, self.density)
        return length <= inputs and longest_suffix <= targets

    def __call__(self, ids: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
        return prefix_lm.cut([ids], self.density, random)[0]


def _transform(lengths: Lengths, vocabulary: "Vocabulary", settings: Settings) -> Transform:
    run, first, sentinels = settings.run, vocabulary.bos_ids, np.array(vocabulary.sentinels)
    modes: list[list[_Spans | _Suffix]] = [
        [_Spans(*pair, sentinels) for pair in fields.parse_denoisers(text)]
        for text in (run.regular_denoisers, run.extreme_denoisers)
    ]
    modes.append([_Suffix(run.sequential_density)])
    weights = fields.parse_shares(run.mode_weights or "") or list(map(len, modes))
    denoisers, shares = [], []
    for mode, tag, weight in zip(modes, _tags(vocabulary, run.mode_tags), weights, strict=True):
        for denoiser in mode if weight else ():
            if isinstance(denoiser, _Spans) and not len(sentinels):
                raise UsageError("UL2 needs sentinel ids, and there are none. Raise --extra_ids.")
            denoisers.append(
                (denoiser, tag, _chunk_length(denoiser, lengths, len(tag), len(first)))
            )
            shares.append(weight / sum(weights) / len(mode))

    def examples(documents: list[np.ndarray], random: np.random.Generator) -> Examples:
        rest, pairs = np.concatenate([ids[len(first) :] for ids in documents]), []
        while len(rest):
            denoiser, tag, length = denoisers[random.choice(len(shares), p=shares)]
            inputs, targets = denoiser(rest[:length], random)
            pairs.append([np.insert(inputs, 0, tag), np.insert(targets, 0, first)])
            rest = rest[length:]
        return Examples.of(pairs)

    return examples


def _tags(vocabulary: "Vocabulary", text: str) -> list[list[int]]:
    """Returns what begins the inputs of each mode. A tag is ordinary text, as in the paper."""
    names = [name.strip() for name in text.split(",")]
    tags = vocabulary.encode(names)
    if unknown := [n for n, ids in zip(names, tags, strict=True) if vocabulary.unk_id in ids]:
        raise UsageError(
            f"The vocabulary cannot write UL2's tag {console.quoted(unknown[0])}. Add it with "
            "--add_tokens, or choose others with --mode_tags."
        )
    return tags


def _chunk_length(denoiser: _Spans | _Suffix, lengths: Lengths, tag: int, first: int) -> int:
    """Returns the most tokens of text whose example fits a row, and has sentinels enough."""
    rooms = lengths["inputs"] - tag - 1, lengths["targets"] - first - 1  # EOS takes a place.
    for length in range(sum(rooms), 1, -1):
        if denoiser.fits(length, *rooms):
            return length
    raise too_short("ul2", lengths)


UL2 = Objective("ul2", _transform, target_length=lambda inputs, _: inputs)
