"""Digests that tell whether LoRA adapters still have the base that they were trained on."""

import hashlib

import numpy as np

from meshrun.checkpoints.weights import Weights

_OF_ALL_VALUES = "all:"


def of(weights: Weights) -> str:
    """Returns a digest that changes with any weight.

    That is their `identity`, unless it covers only some values. Such weights have a `digest` too.
    """
    return getattr(weights, "digest", None) or weights.identity


def of_all_values(weights: Weights) -> str:
    sha256 = hashlib.sha256()
    for name in sorted(weights.shapes):
        # Matrices are read as transposed views, so this copies none of them.
        sha256.update(np.ascontiguousarray(weights.read(name).T).view(np.uint8).data)
    return _OF_ALL_VALUES + sha256.hexdigest()


def matches(recorded: str | None, weights: Weights) -> bool:
    """Whether these are the weights that a record names, by their digest or their `identity`."""
    is_digest = str(recorded).startswith(_OF_ALL_VALUES)
    return recorded is None or recorded == (of(weights) if is_digest else weights.identity)
