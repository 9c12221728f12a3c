"""An estimate of the memory that one device needs."""

from meshrun.layout.mesh import MeshLayout
from meshrun.layout.tensors import Footprint


def bytes_per_device(footprint: Footprint, mesh: MeshLayout, sequences_per_replica: int) -> int:
    fixed = sum(map(mesh.shard_bytes, footprint.state + footprint.gradients))
    return fixed + sequences_per_replica * sum(map(mesh.shard_bytes, footprint.activations))
