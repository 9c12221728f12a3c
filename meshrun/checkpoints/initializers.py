"""Computes a variable's initial value, where no checkpoint supplies one."""

import io
import random
import zlib

import numpy as np

from meshrun.data import philox
from meshrun.job.spec import Initializer, Variable

_SAMPLERS = {
    "uniform": philox.uniform,
    "normal": philox.normal,
    "truncated_normal": philox.truncated_normal,
}
_LARGEST_SEED = 2**31 - 1


def seed_of(name: str, seed: int) -> int:
    """Returns a seed from the name, so that neither the mesh nor other weights affect a weight."""
    return zlib.crc32(name.encode()) << 31 | seed


def initial_value(name: str, variable: Variable, initializer: Initializer, seed: int) -> np.ndarray:
    """Returns what TensorFlow's initializer gives under the global seed `seed_of(name, seed)`."""
    if initializer.values:
        return np.asarray(np.load(io.BytesIO(initializer.values.content), allow_pickle=False))
    if initializer.distribution == "constant":
        return np.full(variable.shape, initializer.offset, np.float32)
    global_seed = seed_of(name, seed)
    op_seed = random.Random(global_seed).randint(0, _LARGEST_SEED)
    seeds = (global_seed % _LARGEST_SEED, op_seed % _LARGEST_SEED)
    values = _SAMPLERS[initializer.distribution](seeds, variable.size)
    values *= np.float32(initializer.scale)
    values += np.float32(initializer.offset)
    return values.reshape(variable.shape)
