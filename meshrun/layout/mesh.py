"""A mesh of devices, and the rules that split tensor dimensions over it."""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence

from meshrun.errors import UsageError
from meshrun.layout.tensors import Dims, TensorSpec

Rules = tuple[tuple[str, str], ...]
_STATE_DIMENSION = "d_model"  # Every large weight has it, and the usual rules leave it whole.


@dataclasses.dataclass(frozen=True)
class MeshLayout:
    axes: Dims
    rules: Rules  # Pairs of a tensor dimension and the mesh axis that splits it.
    shard_state: bool = False  # Weights and slots are split over the batch axis too (FSDP).

    @property
    def size(self) -> int:
        return math.prod(size for _, size in self.axes)

    @property
    def replicas(self) -> int:
        return self.parts("batch") * self.parts("outer_batch")

    def axis_of(self, dimension: str) -> str | None:
        """Returns the mesh axis, of more than one device, that splits this dimension."""
        splitting = (name for name, size in self.axes if size > 1)
        return next((axis for axis in splitting if (dimension, axis) in self.rules), None)

    def parts(self, dimension: str) -> int:
        return dict(self.axes).get(self.axis_of(dimension) or "", 1)

    def partition(self, names: Sequence[str]) -> tuple[str | None, ...]:
        axes = [self.axis_of(name) for name in names]
        is_state = not {"batch", "outer_batch"} & set(names)
        data_axis = self.axis_of("batch")
        if self.shard_state and is_state and _STATE_DIMENSION in names and data_axis not in axes:
            axes[list(names).index(_STATE_DIMENSION)] = data_axis
        return tuple(axes)

    def describe_split(self, names: Sequence[str]) -> str:
        pairs = zip(names, self.partition(names), strict=True)
        return ", ".join(f"{name} over {axis}" for name, axis in pairs if axis) or "whole"

    def shard_bytes(self, tensor: TensorSpec, is_state: bool = True) -> int:
        axes = self.partition(tensor.names) if is_state else map(self.axis_of, tensor.names)
        return tensor.size * tensor.item_bytes // math.prod(dict(self.axes)[a] for a in axes if a)

    def can_shard_state(self, shapes: Iterable[Dims]) -> bool:
        sizes = {size for dims in shapes for name, size in dims if name == _STATE_DIMENSION}
        has_room = self.parts("batch") > 1 and self.axis_of(_STATE_DIMENSION) is None
        return has_room and all(size % self.parts("batch") == 0 for size in sizes)

    def unsupported_reason(self, shapes: Iterable[Dims]) -> str | None:
        """Returns why tensors of these shapes cannot be laid out on this mesh; None if they can."""
        shapes = sorted(shapes)
        for name, size in sorted({dim for dims in shapes for dim in dims}, key=lambda d: d[::-1]):
            if size % self.parts(name):
                axis = f"{self.axis_of(name)}:{self.parts(name)}"
                return f"the dimension {name} (size {size}) does not divide over {axis}"
            axes = [a for a, parts in self.axes if parts > 1 and (name, a) in self.rules]
            if len(axes) > 1:
                return f"layout_rules split the dimension {name} over both {' and '.join(axes)}"
        for dims in shapes:
            for axis, _ in self.axes:
                names = [name for name, _ in dims if self.axis_of(name) == axis]
                if len(names) > 1:
                    return f"layout_rules split {' and '.join(names)} of one tensor over {axis}"
        return None

    def __str__(self) -> str:
        return ",".join(f"{name}:{size}" for name, size in self.axes)


ONE_DEVICE = MeshLayout((("batch", 1),), ())


def parse_shape(text: str) -> Dims:
    pairs = _pairs(text, r"[1-9]\d*", "mesh_shape", "batch:2,model:2")
    if len(dict(pairs)) != len(pairs):
        raise UsageError(f"mesh_shape {text!r} names an axis twice. Give each axis once.")
    return tuple((name, int(size)) for name, size in pairs) or (("batch", 1),)


def parse_rules(text: str) -> Rules:
    return _pairs(text, r"\w+", "layout_rules", "batch:batch,d_ff:model,heads:model,vocab:model")


def meshes_over(device_count: int, rules: Rules) -> list[MeshLayout]:
    """Returns every split into data and model parallelism, the most data parallel first."""
    data_axis = dict(rules).get("batch", "batch")
    others = [axis for name, axis in rules if name in ("d_ff", "heads", "vocab")]
    model_axis = next((axis for axis in others if axis != data_axis), None)
    if model_axis is None:
        return [MeshLayout(((data_axis, device_count),), rules)]
    return [
        MeshLayout(((data_axis, device_count // model), (model_axis, model)), rules)
        for model in divisors(device_count)
    ]


def divisors(number: int) -> Sequence[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _pairs(text: str, value: str, setting: str, example: str) -> Rules:
    # Mesh-TF takes commas, semicolons or spaces between pairs, and ':' or '.' within one.
    items = [item for item in re.split(r"[,;\s]+", text) if item]
    matches = [re.fullmatch(rf"(\w+)[:.]({value})", item) for item in items]
    if not all(matches):
        raise UsageError(f"Cannot read {setting} {text!r}. Write it like '{example}'.")
    return tuple((match[1], match[2]) for match in matches if match)
