"""A digest of a LoRA base that changes with any of its weights."""

import hashlib
import weakref

import numpy as np

from meshrun.checkpoints.weights import Weights
from meshrun.models.huggingface import HuggingFaceModel

_OF_ALL_VALUES = "all:"
_known: weakref.WeakKeyDictionary[Weights, str] = weakref.WeakKeyDictionary()


def of(weights: Weights) -> str:
    """Reads a Hugging Face model once, a weight at a time. Other stores hold checksums."""
    if not isinstance(weights, HuggingFaceModel):
        return weights.identity
    if weights not in _known:
        sha256 = hashlib.sha256()
        for name in sorted(weights.shapes):
            # Matrices are read as transposed views, so this copies none of them.
            sha256.update(np.ascontiguousarray(weights.read(name).T).view(np.uint8).data)
        _known[weights] = _OF_ALL_VALUES + sha256.hexdigest()
    return _known[weights]


def matches(recorded: str | None, weights: Weights) -> bool:
    """Whether these are the weights that a record names. Older records hold their `identity`."""
    if recorded is None:
        return True
    return recorded == (
        of(weights) if str(recorded).startswith(_OF_ALL_VALUES) else weights.identity
    )
