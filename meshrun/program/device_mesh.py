"""A mesh layout on real devices: turns dimension names into shardings."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshrun.layout.mesh import MeshLayout
from meshrun.layout.tensors import TensorSpec


class DeviceMesh:
    def __init__(self, layout: MeshLayout, devices: Sequence[Any]) -> None:
        names, sizes = zip(*layout.axes, strict=True)
        self.layout = layout
        self.platform: str = devices[0].platform
        self.mesh = Mesh(np.array(devices).reshape(sizes), names)

    def sharding(self, names: Sequence[str] = ()) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*self.layout.partition(names)))

    def abstract(self, spec: TensorSpec) -> jax.ShapeDtypeStruct:
        dtype = jax.numpy.dtype(spec.dtype)
        return jax.ShapeDtypeStruct(spec.shape, dtype, sharding=self.sharding(spec.names))

    def put(self, value: np.ndarray, spec: TensorSpec) -> jax.Array:
        """Sends each device its own part of a host array, and no more."""
        value = np.asarray(value, jax.numpy.dtype(spec.dtype))
        return jax.make_array_from_callback(
            spec.shape, self.sharding(spec.names), lambda index: value[index]
        )

    def coordinates(self) -> dict[Any, dict[str, int]]:
        return {
            device: dict(zip(self.mesh.axis_names, index, strict=True))
            for index, device in np.ndenumerate(self.mesh.devices)
        }
