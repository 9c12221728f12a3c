"""Describes TensorFlow's initializers as data, so that a job can start without TensorFlow."""

import io
import math
from typing import Any

import numpy as np

from meshrun.checkpoints.initializers import seed_of
from meshrun.errors import blame_input
from meshrun.job.spec import Blob, Initializer, Variable
from meshrun.libraries.compat import tf, tf1


def describe(name: str, variable: Variable, initializer: Any, seed: int) -> Initializer:
    dtype = tf.as_dtype(variable.dtype)
    if initializer is None:  # tf.get_variable's default.
        initializer = tf1.glorot_uniform_initializer if dtype.is_floating else tf1.zeros_initializer
    if isinstance(initializer, type):
        initializer = initializer()
    if dtype.is_floating and (known := _by_formula(initializer, variable.shape)):
        return known
    tf.random.set_seed(seed_of(name, seed))
    with blame_input(f"The initializer of {name} failed"):
        if callable(initializer):
            drawn_as = tf.float32 if dtype.is_floating else dtype
            initializer = initializer(variable.shape, dtype=drawn_as)
        content = io.BytesIO()
        np.save(content, np.asarray(initializer), allow_pickle=False)
    return Initializer("stored", values=Blob(content.getvalue()))


def _by_formula(initializer: Any, shape: tuple[int, ...]) -> Initializer | None:
    """Describes the exact classes that Mesh-TF uses. A subclass or a seeded one gives None."""
    kind = type(initializer)
    if getattr(initializer, "seed", None) is not None:
        return None
    if kind in (tf1.zeros_initializer, tf1.ones_initializer):
        return Initializer("constant", float(kind is tf1.ones_initializer))
    if kind is tf1.constant_initializer and isinstance(initializer.value, int | float):
        return Initializer("constant", float(initializer.value))
    if kind in (tf1.random_normal_initializer, tf1.truncated_normal_initializer):
        name = "normal" if kind is tf1.random_normal_initializer else "truncated_normal"
        return Initializer(name, float(initializer.mean), float(initializer.stddev))
    if kind is tf1.random_uniform_initializer and initializer.maxval is not None:
        return _uniform(initializer.minval, initializer.maxval)
    if kind is tf1.glorot_uniform_initializer and len(shape) == 2:
        limit = math.sqrt(3 / max(1, sum(shape) / 2))
        return _uniform(-limit, limit)
    return None


def _uniform(low: float, high: float) -> Initializer:
    return Initializer("uniform", float(low), float(np.float32(high) - np.float32(low)))
