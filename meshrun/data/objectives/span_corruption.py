"""T5's pre-training objective. Given the same seeds, t5's functions corrupt the same spans."""

import itertools
from typing import TYPE_CHECKING

import numpy as np

from meshrun.data import philox
from meshrun.data.examples import Examples
from meshrun.data.objectives.objective import Lengths, Objective, Transform, chunks_of
from meshrun.errors import UsageError
from meshrun.settings import Settings

if TYPE_CHECKING:
    from meshrun.data.tokenizers.vocabulary import Vocabulary


def span_corruption_lengths(
    input_length: int, noise_density: float, mean_span: float
) -> tuple[int, int]:
    """Returns the most tokens of text whose corrupted inputs fit, and their targets' length."""

    def corrupted(tokens: int) -> tuple[int, int]:
        noise = round(tokens * noise_density)
        sentinels_and_eos = round(noise / mean_span) + 1
        return tokens - noise + sentinels_and_eos, noise + sentinels_and_eos

    tokens = next(n for n in itertools.count(input_length) if corrupted(n)[0] > input_length) - 1
    inputs, targets = corrupted(tokens)
    if noise_density == 0.5 and targets > inputs:  # t5 makes the two lengths equal here.
        return tokens - 1, targets - 1
    return tokens, targets


def _target_length(input_length: int, settings: Settings) -> int:
    noise = (settings.run.noise_density, settings.run.mean_noise_span_length)
    return span_corruption_lengths(input_length, *noise)[1]


def _transform(lengths: Lengths, vocabulary: "Vocabulary", settings: Settings) -> Transform:
    noise_density, mean_span = settings.run.noise_density, settings.run.mean_noise_span_length
    chunk_length, target_length = span_corruption_lengths(
        lengths["inputs"], noise_density, mean_span
    )
    if target_length > lengths["targets"]:
        raise UsageError(
            f"Span corruption of {lengths['inputs']} input tokens makes targets of "
            f"{target_length}, but their length is "
            f"{lengths['targets']}. Raise it to {target_length}."
        )
    if first := vocabulary.bos_ids:  # They begin both sides, which leaves less room for text.
        rooms = range(lengths["inputs"] - len(first), 1, -1)
        sizes = (span_corruption_lengths(room, noise_density, mean_span) for room in rooms)
        chunk_length = next(
            (n for n, hidden in sizes if hidden + len(first) <= lengths["targets"]), 2
        )
    spans = max(1, round(chunk_length * noise_density / mean_span))
    sentinels = np.array(vocabulary.sentinels)
    if len(sentinels) < spans:
        raise UsageError(
            f"Span corruption needs {spans} sentinel ids here, and the vocabulary has "
            f"{len(sentinels)}. Raise --extra_ids."
        )

    def examples(documents: list[np.ndarray], random: np.random.Generator) -> Examples:
        chunks = chunks_of(np.concatenate([ids[len(first) :] for ids in documents]), chunk_length)
        seeds = random.integers(2**31, size=(len(chunks), 2, 2), dtype=np.int32)
        draws = philox.stateless_uniform(seeds.reshape(-1, 2), max(2, chunk_length))
        pairs = []
        for ids, (for_noise, for_text) in zip(
            chunks, draws.reshape(len(chunks), 2, -1), strict=True
        ):
            counts = _noise_and_spans(len(ids), noise_density, mean_span)
            pair = sides(ids, noise_mask(len(ids), *counts, for_noise, for_text), sentinels)
            pairs.append([np.insert(side, 0, first) for side in pair] if first else pair)
        return Examples.of(pairs)

    return examples


def _noise_and_spans(length: int, density: float, mean_span: float) -> tuple[int, int]:
    """Returns how many tokens are hidden, and in how many spans. t5 rounds them in float32."""
    padded = max(length, 2)
    noise = int(np.clip(np.round(np.float32(padded) * np.float32(density)), 1, padded - 1))
    return noise, max(1, int(np.round(np.float32(noise) / np.float32(mean_span))))


def noise_mask(
    length: int, noise: int, spans: int, for_noise: np.ndarray, for_text: np.ndarray
) -> np.ndarray:
    """Marks the tokens to hide. Stretches of text and of noise alternate, cut by the draws."""
    stretches = [_split(max(length, 2) - noise, spans, for_text), _split(noise, spans, for_noise)]
    return np.repeat(np.tile([False, True], spans), np.stack(stretches, axis=1).ravel())[:length]


def sides(ids: np.ndarray, is_noise: np.ndarray, sentinels: np.ndarray) -> list[np.ndarray]:
    """Returns the inputs, in which sentinels stand for the noise, and the targets."""
    return [_with_sentinels(ids, mask, sentinels) for mask in (is_noise, ~is_noise)]


def _split(total: int, parts: int, draws: np.ndarray) -> np.ndarray:
    """Returns `parts` numbers that add up to `total`, each at least 1 if there is enough."""
    is_cut = np.argsort(draws[: total - 1], kind="stable") < parts - 1
    sizes = np.diff([0, *(np.flatnonzero(is_cut) + 1), total])
    return np.pad(sizes, (0, parts - len(sizes)))


def _with_sentinels(ids: np.ndarray, is_hidden: np.ndarray, sentinels: np.ndarray) -> np.ndarray:
    """Replaces each hidden stretch with the next sentinel."""
    starts_stretch = is_hidden & ~np.pad(is_hidden, (1, 0))[:-1]
    replaced = np.where(
        starts_stretch, sentinels.take(np.cumsum(starts_stretch) - 1, mode="clip"), ids
    )
    return replaced[starts_stretch | ~is_hidden]


SPAN_CORRUPTION = Objective("span_corruption", _transform, target_length=_target_length)
