"""Low-rank adapters (LoRA) together with the weights that they adapt."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from meshrun import console
from meshrun.checkpoints import digests
from meshrun.checkpoints.weights import Weights, is_slot
from meshrun.errors import UsageError

DOWN, UP = "lora_a", "lora_b"  # [inputs, rank] and [rank, outputs], under their matrix's name.
RECORD_KEY = "lora"


@dataclasses.dataclass(frozen=True)
class AdapterRecord:
    """What is saved beside adapters."""

    base: str | None
    base_identity: str | None  # None for an adapter that PEFT wrote.
    rank: int
    alpha: float
    dropout: float


def adapted_matrices(names: Iterable[str]) -> list[str]:
    return [name.removesuffix(f"/{DOWN}") for name in names if name.endswith(f"/{DOWN}")]


def is_of_adapter(name: str) -> bool:
    """True for its two matrices, and for their optimizer slots."""
    return f"/{DOWN}" in name or f"/{UP}" in name


class Adapted:
    """Reads as the merged model. The base is opened and checked on first use."""

    def __init__(
        self, adapters: Weights, record: AdapterRecord, open_base: Callable[[bool], Weights]
    ) -> None:
        """`open_base` takes whether the weights are needed, or only the config."""
        self.adapters = adapters
        self.record = record
        self.open_base = open_base
        self.name = adapters.name
        self.folder = adapters.folder

    @functools.cached_property
    def base(self) -> Weights:
        base = self.open_base(True)
        if not digests.matches(self.record.base_identity, base):
            raise UsageError(
                f"The adapters of {self.name} were trained on other weights than those now in "
                f"{base.name}. Name the right ones with --lora_base."
            )
        shapes, rank = self.adapters.shapes, self.record.rank

        def fits(matrix: str) -> bool:
            shape = tuple(base.shapes.get(matrix, ()))
            found = (shapes[f"{matrix}/{DOWN}"], shapes.get(f"{matrix}/{UP}"))
            return len(shape) == 2 and found == ((shape[0], rank), (rank, shape[1]))

        if misfits := [matrix for matrix in adapted_matrices(shapes) if not fits(matrix)]:
            raise UsageError(
                f"The adapters of {self.name} do not fit {base.name}: "
                f"{console.listed(misfits, 3)}. Name their own base with --lora_base."
            )
        return base

    @functools.cached_property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        # The base's optimizer slots belong to weights that the adapters have since changed.
        return {n: shape for n, shape in self.base.shapes.items() if not is_slot(n)}

    @property
    def step(self) -> int:
        return self.adapters.step

    @property
    def identity(self) -> str:
        text = f"{self.adapters.identity} {self.record.alpha}"
        return hashlib.sha256(text.encode()).hexdigest()

    def read(self, variable: str) -> np.ndarray:
        value = self.base.read(variable)
        if f"{variable}/{DOWN}" not in self.adapters.shapes:
            return value
        down, up = (
            np.asarray(self.adapters.read(f"{variable}/{half}"), np.float32) for half in (DOWN, UP)
        )
        scale = np.float32(self.record.alpha / self.record.rank)
        return np.asarray(np.asarray(value, np.float32) + scale * down @ up)


def merged_on_devices(state: Mapping[str, Any], scale: float) -> dict[str, Any]:
    """A training run's weights as inference takes them."""
    merged = {name: value for name, value in state.items() if not is_of_adapter(name)}
    for name in adapted_matrices(state):
        merge = _merger(state[name].sharding)
        merged[name] = merge(state[name], state[f"{name}/{DOWN}"], state[f"{name}/{UP}"], scale)
    return merged


@functools.cache
def _merger(sharding: Any) -> Any:
    import jax  # Reading adapters needs none.

    def merge(matrix: Any, down: Any, up: Any, scale: float) -> Any:
        change = jax.numpy.matmul(scale * down, up, precision="highest")
        return (matrix + change).astype(matrix.dtype)

    return jax.jit(merge, out_shardings=sharding)
