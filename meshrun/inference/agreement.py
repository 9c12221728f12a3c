"""Ranks candidates by how well they agree with each other: minimum Bayes risk, with chrF."""

import collections
from collections.abc import Sequence

import numpy as np

_ORDERS, _BETA = range(1, 7), 2  # sacrebleu's defaults.


def ranking(texts: Sequence[str]) -> list[int]:
    """Returns the texts' indices, by their mean chrF against all of them. Ties keep their order."""
    counts = collections.Counter(texts)
    means = chrf_of_pairs(list(counts)) @ np.array(list(counts.values()))
    agreement = dict(zip(counts, means.round(9), strict=True))
    return sorted(range(len(texts)), key=lambda index: -agreement[texts[index]])


def chrf_of_pairs(texts: Sequence[str]) -> np.ndarray:
    """Returns sacrebleu's sentence chrF as [prediction, reference].

    One product counts the matches of all pairs. For a thousand samples, sacrebleu takes minutes.
    """
    precision, recall, orders = np.zeros((3, len(texts), len(texts)))
    for order in _ORDERS:
        has = _ngram_table(["".join(text.split()) for text in texts], order)
        matches, sizes = (has @ has.T).astype(np.float64), has.sum(1, dtype=np.float64)
        precision += matches / np.maximum(sizes, 1)[:, None]
        recall += matches / np.maximum(sizes, 1)
        orders += np.outer(sizes, sizes) > 0
    denominator = (_BETA**2 * precision + recall) * orders
    return np.asarray(100 * (1 + _BETA**2) * precision * recall / np.maximum(denominator, 1e-300))


def _ngram_table(texts: Sequence[str], order: int) -> np.ndarray:
    """Marks which n-grams each text has. Each repeat is a column, so that matches are clipped."""
    columns: dict[tuple[str, int], int] = {}
    rows = []
    for text in texts:
        grams = collections.Counter(text[i : i + order] for i in range(len(text) - order + 1))
        repeats = ((gram, n) for gram, count in grams.items() for n in range(count))
        rows.append([columns.setdefault(one, len(columns)) for one in repeats])
    table = np.zeros((len(texts), len(columns)), np.float32)
    for number, own in enumerate(rows):
        table[number, own] = 1
    return table
