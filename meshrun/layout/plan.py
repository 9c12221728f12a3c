"""Chooses the mesh and the microbatches for a job, or refuses one that cannot work."""

import dataclasses

from meshrun.errors import UsageError
from meshrun.layout import batching, memory
from meshrun.layout.mesh import MeshLayout, Rules, divisors, meshes_over
from meshrun.layout.tensors import Dims, Footprint


@dataclasses.dataclass(frozen=True)
class Demand:
    """What the user fixed. None leaves the choice to the planner."""

    device_count: int
    rules: Rules
    mesh_shape: Dims | None
    batch: batching.BatchSpec
    longest: int  # The longest feature, in tokens.
    batch_is_exact: bool = True
    tokens_per_microbatch: int | None = None
    outer_batch: int = 1
    memory_budget: int | None = None  # Bytes on each device.

    def meshes(self) -> list[MeshLayout]:
        if self.mesh_shape is None:
            return meshes_over(self.device_count, self.rules)
        return [MeshLayout(self.mesh_shape, self.rules)]


@dataclasses.dataclass(frozen=True)
class Plan:
    mesh: MeshLayout
    batch_size: int
    microbatches: int
    estimated_bytes: int
    reason: str

    @property
    def microbatch_size(self) -> int:
        return self.batch_size // self.microbatches


def make_plan(demand: Demand, footprint: Footprint) -> Plan:
    meshes = demand.meshes()
    batch = batching.global_batch(
        demand.batch, demand.longest, meshes[0].replicas, demand.batch_is_exact
    )
    if batch % demand.outer_batch:
        raise UsageError(
            f"outer_batch_size {demand.outer_batch} does not divide the batch of {batch}. "
            "Change one of them."
        )
    shapes = footprint.shapes | {
        (("outer_batch", demand.outer_batch), ("batch", batch // demand.outer_batch))
    }
    working = [mesh for mesh in meshes if not mesh.obstacle(shapes)]
    if not working:
        raise UsageError(refusal(meshes[0], shapes))
    return _with_microbatches(demand, footprint, working[0], batch)


def refusal(mesh: MeshLayout, shapes: frozenset[Dims]) -> str:
    for count in range(mesh.size, 0, -1):
        working = [f"'{m}'" for m in meshes_over(count, mesh.rules) if not m.obstacle(shapes)]
        if working:
            break
    devices = f"{count} devices" if count > 1 else "one device"
    return (
        f"The mesh '{mesh}' cannot work: {mesh.obstacle(shapes)}. On {devices}, "
        f"utils.run.mesh_shape can be {' or '.join(working)}."
    )


def _with_microbatches(demand: Demand, footprint: Footprint, mesh: MeshLayout, batch: int) -> Plan:
    rows = batch // demand.outer_batch // mesh.parts("batch")

    def plan(count: int, reason: str) -> Plan:
        needed = memory.bytes_per_device(footprint, mesh, batch // mesh.replicas // count)
        return Plan(mesh, batch, count, needed, reason)

    if demand.tokens_per_microbatch is not None:
        count = batching.microbatch_count(rows, demand.longest, demand.tokens_per_microbatch)
        return plan(count, "as bound")
    plans = [plan(count, "chosen") for count in divisors(rows)]
    budget = demand.memory_budget
    return next((p for p in plans if budget is None or p.estimated_bytes <= budget), plans[-1])
