"""TensorFlow's seeded random numbers, in numpy.

A seed must give the same first weights and the same span corruption with or without TensorFlow.
The generator is Philox 4x32-10 (Salmon et al., 2011): a counter and a key give four words.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_MULTIPLIERS = (np.uint64(0xD2511F53), np.uint64(0xCD9E8D57))
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_LOW, _WORD = np.uint64(0xFFFFFFFF), np.uint64(32)
_STATELESS_KEY = (0x3EC8F720, 0x02461E29)  # TensorFlow scrambles a stateless seed with it.
_BLOCKS_AT_ONCE = 2**14  # Small enough for the processor's cache.
_BLOCKS_PER_TRUNCATED_GROUP = 256  # Reserved for each four values, since some are rejected.

Words = np.ndarray | int
Seeds = tuple[int, int]  # TensorFlow's global seed and op seed.


def words(counter: tuple[Words, Words, Words, Words], key: tuple[Words, Words]) -> np.ndarray:
    """Returns four words for each counter, along a new last axis. The arguments broadcast."""
    a, b, c, d, first_key, second_key = (np.asarray(w, np.uint64) for w in (*counter, *key))
    for _ in range(10):
        left, right = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b = (right >> _WORD) ^ b ^ first_key, right & _LOW
        c, d = (left >> _WORD) ^ d ^ second_key, left & _LOW
        first_key = (first_key + np.uint64(_KEY_STEPS[0])) & _LOW
        second_key = (second_key + np.uint64(_KEY_STEPS[1])) & _LOW
    return np.stack(np.broadcast_arrays(a, b, c, d), axis=-1).astype(np.uint32)


def stateless_bits(seeds: np.ndarray, count: int) -> np.ndarray:
    """Returns the words that TensorFlow's stateless ops draw, for each row of two seeds."""
    mixed = words((seeds[:, :1], 0, seeds[:, 1:], 0), _STATELESS_KEY)
    counter = (np.arange(-(-count // 4)), 0, mixed[..., 2], mixed[..., 3])
    blocks = words(counter, (mixed[..., 0], mixed[..., 1]))
    return blocks.reshape(len(seeds), 4 * blocks.shape[1])[:, :count]


def stateless_uniform(seeds: np.ndarray, count: int) -> np.ndarray:
    """Returns `tf.random.stateless_uniform([count], seed)` for each row of non-negative seeds."""
    return _unit_interval(stateless_bits(seeds, count))


def uniform(seeds: Seeds, count: int) -> np.ndarray:
    return _in_groups(count, lambda groups: _unit_interval(_stream(seeds, groups)))


def normal(seeds: Seeds, count: int) -> np.ndarray:
    return _in_groups(count, lambda groups: _box_muller(_stream(seeds, groups)))


def truncated_normal(seeds: Seeds, count: int) -> np.ndarray:
    """Returns normal values, drawing again those beyond two standard deviations."""

    def first_four(starts: np.ndarray, blocks: int) -> np.ndarray:
        drawn = _box_muller(_stream(seeds, starts[:, None] + np.arange(blocks)))
        drawn = drawn.reshape(len(starts), -1)
        is_rejected = np.abs(drawn) >= 2
        if blocks > 1:
            accepted_first = np.argsort(is_rejected, axis=1, kind="stable")
            drawn = np.take_along_axis(drawn, accepted_first[:, :4], axis=1)
        is_short = is_rejected.sum(axis=1) > 4 * blocks - 4
        if is_short.any():
            drawn[is_short] = first_four(starts[is_short], blocks + 1)
        return drawn

    return _in_groups(count, lambda groups: first_four(groups * _BLOCKS_PER_TRUNCATED_GROUP, 1))


def _stream(seeds: Seeds, blocks: np.ndarray) -> np.ndarray:
    return words((blocks & 0xFFFFFFFF, blocks >> 32, seeds[1], 0), (seeds[0], 0))


def _in_groups(count: int, draw: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Returns `count` values. `draw` takes some groups' numbers, and returns four for each."""
    values = np.empty((-(-count // 4), 4), np.float32)

    def fill(start: int) -> None:
        stop = min(len(values), start + _BLOCKS_AT_ONCE)
        values[start:stop] = draw(np.arange(start, stop))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(fill, range(0, len(values), _BLOCKS_AT_ONCE)))
    return values.ravel()[:count]


def _unit_interval(bits: np.ndarray) -> np.ndarray:
    return (bits & np.uint32(0x7FFFFF)).astype(np.float32) / np.float32(2**23)


def _box_muller(bits: np.ndarray) -> np.ndarray:
    # In float64, so that the result does not depend on which vector instructions numpy picks.
    unit = _unit_interval(bits).astype(np.float64)
    radius = np.sqrt(-2 * np.log(np.maximum(unit[..., ::2], 1e-7)))
    angle = (2 * np.pi * unit[..., 1::2]).astype(np.float32).astype(np.float64)
    pairs = np.stack([np.sin(angle) * radius, np.cos(angle) * radius], axis=-1)
    return pairs.reshape(bits.shape).astype(np.float32)
