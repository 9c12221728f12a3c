"""Tensors described by their named dimensions, and what a model needs, as plain numbers."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

Dims = tuple[tuple[str, int], ...]
TEACHER = "teacher/"  # Begins the names of a teacher's variables and layers.

_ITEM_BYTES = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "bfloat16": 2,
    "float16": 2,
    "int64": 8,
    "float64": 8,
}


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    dims: Dims
    dtype: str

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.dims)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.dims)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def item_bytes(self) -> int:
        return _ITEM_BYTES.get(self.dtype, 4)


def feature_lengths(features: Iterable[str], lengths: Mapping[str, int]) -> dict[str, int]:
    """Returns each feature's length. One such as inputs_position has that of inputs."""
    return {name: lengths[name.split("_")[0]] for name in features}


@dataclasses.dataclass(frozen=True)
class Footprint:
    """What a program needs for one sequence of a batch."""

    shapes: frozenset[Dims]  # Of every tensor, without the batch dimension.
    state: tuple[TensorSpec, ...]  # Weights and optimizer slots.
    gradients: tuple[TensorSpec, ...]
    # The result of each matrix product of the forward pass, with its layer ("" outside any).
    activations: tuple[tuple[str, TensorSpec], ...]
    # Attention weights, by layer, that are kept only without the fused kernels.
    fusable: tuple[tuple[str, TensorSpec], ...] = ()
    why_plain: tuple[str, ...] = ()  # For each attention layer that those kernels do not cover.
    sliced_logits: TensorSpec | None = None  # Of a loss that never holds them all.

    @property
    def has_experts(self) -> bool:
        return any(name == "experts" for dims in self.shapes for name, _ in dims)

    @property
    def has_teacher(self) -> bool:
        return any(layer.startswith(TEACHER) for layer, _ in self.activations)

    @property
    def d_model(self) -> int:
        return max(size for dims in self.shapes for name, size in dims if name == "d_model")
