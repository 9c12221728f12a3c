"""A mesh layout on real devices: turns dimension names into shardings."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshrun.layout import MeshLayout, TensorSpec


class DeviceMesh:
    def __init__(
        self, layout: MeshLayout, devices: Sequence[Any], by_topology: bool = False
    ) -> None:
        """With `by_topology`, TPUs that are neighbours in the mesh are so in the network too."""
        names, sizes = zip(*layout.axes, strict=True)
        self.layout = layout
        self.platform: str = devices[0].platform
        arranged = np.array(devices).reshape(sizes)
        if by_topology and self.platform == "tpu":
            # The last axis gets the fastest links, and the model axis needs them most.
            data_axis = layout.axis_of("batch")
            order = sorted(range(len(names)), key=lambda axis: names[axis] != data_axis)
            shape = [sizes[axis] for axis in order]
            arranged = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
            arranged = arranged.transpose(np.argsort(order))
        self.mesh: Any = Mesh(arranged, names)

    @classmethod
    def without_devices(cls, layout: MeshLayout, platform: str) -> "DeviceMesh":
        """Returns a mesh that is enough to lower and export a program, but not to compile it."""
        self = cls.__new__(cls)
        names, sizes = zip(*layout.axes, strict=True)
        self.layout, self.platform = layout, platform
        self.mesh = jax.sharding.AbstractMesh(sizes, names)
        return self

    def within_replica(self) -> "DeviceMesh":
        """Returns the mesh as code inside `shard_map` over the batch axis sees it."""
        inner = copy.copy(self)
        data_axis = self.layout.axis_of("batch")
        axes = tuple((name, 1 if name == data_axis else size) for name, size in self.layout.axes)
        inner.layout = MeshLayout(axes, self.layout.rules)
        return inner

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

    def transposed(self, matrix: jax.Array, spec: TensorSpec) -> jax.Array:
        """Returns the matrix's transpose, sharded as `spec` says."""
        return jax.device_put(matrix.T, self.sharding(spec.names))

    def put_share(self, rows: np.ndarray, spec: TensorSpec) -> jax.Array:
        """Makes a batch out of each host's own rows, which lie along the dimension `batch`."""
        sharding, axis = self.sharding(spec.names), spec.names.index("batch")
        indices: Mapping[Any, Any] = sharding.devices_indices_map(spec.shape)
        hosts_of: dict[Any, set[int]] = {}
        for device, index in indices.items():
            hosts_of.setdefault(str(index), set()).add(device.process_index)
        splits_only_rows = sum(map(bool, sharding.spec)) == 1 and sharding.spec[axis]
        if splits_only_rows and all(len(holders) == 1 for holders in hosts_of.values()):
            return jax.make_array_from_process_local_data(sharding, rows, spec.shape)
        # A replica spans hosts, so they must exchange rows first.
        return self.put(np.concatenate(multihost_utils.process_allgather(rows), axis), spec)

    def coordinates(self) -> dict[Any, dict[str, int]]:
        return {
            device: dict(zip(self.mesh.axis_names, index, strict=True))
            for index, device in np.ndenumerate(self.mesh.devices)
        }


def to_host(value: jax.Array) -> np.ndarray:
    """Returns a whole array on the host. With several hosts, all must call this together."""
    if value.is_fully_addressable or value.is_fully_replicated:
        return np.asarray(value)
    return np.asarray(multihost_utils.process_allgather(value, tiled=True))


def copy_to_host(value: jax.Array) -> np.ndarray:
    """Does what `to_host` does, for an array that stays in use.

    It copies first: jax would keep a host copy with the array, and on a CPU the result would share
    the memory that the next step overwrites.
    """
    if value.is_fully_replicated:
        value = value.addressable_data(0)
    if value.is_fully_addressable:
        value = jax.device_put(value, value.sharding, may_alias=False)
    return to_host(value)
