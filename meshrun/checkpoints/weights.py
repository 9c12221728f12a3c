"""The interface that every source of weights has."""

import re
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from meshrun.errors import ProblemAndFixError

STEP = "global_step"
_SLOT = re.compile(r"(_slot_(v|vr|vc|m)|/adamw?_[mv]|/adamw_step|_momentum_v)$")


def is_slot(name: str) -> bool:
    """Whether a stored array is optimizer state."""
    return bool(_SLOT.search(name))


class Weights(Protocol):
    """Named arrays, under Mesh-TF's variable names."""

    name: str
    folder: str  # Where its vocabulary and its config would be.

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    @property
    def step(self) -> int: ...

    @property
    def identity(self) -> str:
        """A hash that is the same for a copy of these weights, and differs for others."""

    def read(self, variable: str) -> np.ndarray: ...


class DamagedCheckpointError(ProblemAndFixError):
    """A checkpoint exists but cannot be read."""

    @classmethod
    def of(cls, name: str, reason: str) -> "DamagedCheckpointError":
        cause = f"The checkpoint {name} is damaged or incomplete ({reason[:200].split('. ')[0]})."
        return cls(cause, "Copy all of its files again, or use another step.")
