"""Turns plain text into training examples."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from meshrun.compat import t5, tf
from meshrun.data.token_store import Examples
from meshrun.errors import UsageError

# From documents in a shuffled order to examples.
Objective = Callable[[Examples, np.ndarray, np.random.Generator], Examples]


def language_model(length: int) -> Objective:
    """Cuts documents that are too long for a row into several examples."""

    def cut(documents: Examples, order: np.ndarray, _: np.random.Generator) -> Examples:
        pieces = [p for ids in _documents(documents, order) for p in _chunks(ids, length - 1)]
        return Examples.of([[piece] for piece in pieces])

    return cut


def span_corruption(
    lengths: Mapping[str, int], vocabulary: Any, noise_density: float, mean_span: float
) -> Objective:
    """T5's pre-training objective, with t5's own noise and sentinels."""
    steps = t5.data.preprocessors
    chunk_length, target_length = steps.random_spans_helper(
        lengths["inputs"], noise_density, mean_span, 1, 1, verbose=False
    )
    if target_length > lengths["targets"]:
        raise UsageError(
            f"Span corruption of {lengths['inputs']} input tokens makes targets of "
            f"{target_length}, but their length is "
            f"{lengths['targets']}. Raise it to {target_length}."
        )
    spans = max(1, round(chunk_length * noise_density / mean_span))
    if vocabulary.extra_ids < spans:
        raise UsageError(
            f"Span corruption needs {spans} sentinel ids here, and the vocabulary has "
            f"{vocabulary.extra_ids}. Raise --extra_ids."
        )

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32), tf.TensorSpec([2, 2], tf.int32)])
    def corrupt(tokens: Any, seeds: Any) -> tuple[Any, Any]:
        mask = steps.random_spans_noise_mask(tf.size(tokens), noise_density, seeds, mean_span)
        return (
            steps.noise_span_to_unique_sentinel(tokens, mask, vocabulary, seeds),
            steps.nonnoise_span_to_unique_sentinel(tokens, mask, vocabulary, seeds),
        )

    def examples(documents: Examples, order: np.ndarray, random: np.random.Generator) -> Examples:
        chunks = _chunks(np.concatenate(_documents(documents, order)), chunk_length)
        seeds = random.integers(2**31, size=(len(chunks), 2, 2), dtype=np.int32)
        return Examples.of([[ids.numpy() for ids in pair] for pair in map(corrupt, chunks, seeds)])

    return examples


def _documents(documents: Examples, order: np.ndarray) -> list[np.ndarray]:
    each = np.split(documents.tokens, documents.starts[1:, 0])
    return [each[index] for index in order]


def _chunks(ids: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(ids, range(size, len(ids), size))
