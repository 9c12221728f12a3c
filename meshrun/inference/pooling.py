"""The ways to make one vector of a text's states. Importing it needs no jax."""

from collections.abc import Callable

import numpy as np

NONE = "none"  # Each token keeps its own.
# Each takes [tokens, d_model], and the place of the first of them in the text.
POOLINGS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "mean": lambda states, _: states.mean(0),
    "max": lambda states, _: states.max(0),
    "first": lambda states, _: states[0],
    "last": lambda states, _: states[-1],
    "mean_sqrt_len": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weighted_mean": lambda states, first: np.average(
        states, 0, np.arange(len(states)) + first + 1
    ),
}
CHOICES = (*POOLINGS, NONE)
