"""Finds the rows of a file that are one example with several references, as in the E2E data set."""

from collections.abc import Iterable, Sequence

import numpy as np

from meshrun.data.readers.columns.cells import References, references

Pair = tuple[str, str]
# Of the rows. Any large test set repeats a few inputs, and papers count each of those rows.
_CHANCE_REPEATS = 0.01


def example_numbers(pairs: Iterable[Pair]) -> np.ndarray:
    """Returns the number of each row's example, counted in the order of their first rows.

    Rows with one input share a number, unless the targets are classes: there, two labels for one
    input disagree, and must not both be right.
    """
    hashed = ((hash(text), hash(target)) for text, target in pairs)
    rows = np.fromiter(hashed, np.dtype((np.int64, 2)))
    _, first_rows, inputs = np.unique(rows[:, 0], return_index=True, return_inverse=True)
    different = np.unique(rows, axis=0)
    further_references = len(different) - len(first_rows)
    if further_references <= _CHANCE_REPEATS * len(rows) or _are_classes(different, first_rows):
        return np.arange(len(rows))
    return np.unique(first_rows[inputs], return_inverse=True)[1]


def merge(pairs: Sequence[Pair], numbers: Iterable[int]) -> list[Pair]:
    """Returns a pair for each number, whose target has the references of all of its rows."""
    examples: dict[int, tuple[str, dict[str, None]]] = {}
    for number, (text, target) in zip(numbers, pairs, strict=True):
        examples.setdefault(number, (text, {}))[1].update(dict.fromkeys(references(target)))
    return [(text, References.of(list(targets))) for text, targets in examples.values()]


def _are_classes(different_pairs: np.ndarray, inputs: np.ndarray) -> bool:
    """Returns whether the targets are no more than the inputs, and mostly serve several."""
    uses = np.unique(different_pairs[:, 1], return_counts=True)[1]
    return len(uses) <= len(inputs) and bool(uses[uses > 1].sum() > uses.sum() / 2)
