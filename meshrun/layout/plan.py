"""Chooses the fastest layout that fits in memory, or refuses one that cannot work."""

import dataclasses
import itertools
from collections.abc import Iterator

from meshrun.errors import UsageError
from meshrun.layout import batching, memory
from meshrun.layout.forms import MESH_TFS_OWN, Forms
from meshrun.layout.mesh import MeshLayout, Rules, divisors, meshes_over
from meshrun.layout.tensors import Dims, Footprint

GPUS_PER_HOST = 8  # Of hosts that are only planned for.


@dataclasses.dataclass(frozen=True)
class Plan:
    mesh: MeshLayout
    batch_size: int
    microbatches: int
    recompute: bool
    estimated_bytes: int
    fits: bool = True
    reason: str = ""
    forms: Forms = MESH_TFS_OWN

    @property
    def microbatch_size(self) -> int:
        return self.batch_size // self.microbatches


@dataclasses.dataclass(frozen=True)
class PlanRequest:
    """What the user and the hardware fix. None leaves the choice to the planner."""

    device_count: int
    rules: Rules
    mesh_shape: Dims | None
    batch: batching.BatchSpec
    longest: int  # The longest feature, in tokens.
    batch_is_exact: bool = True
    tokens_per_microbatch: int | None = None
    outer_batch: int = 1
    platform: str = "cpu"
    memory_budget: int | None = None  # Bytes on each device.
    max_model_parallelism: int | None = None
    recompute: bool | None = None
    shard_state: bool | None = None
    too_large: Plan | None = None  # It ran out of memory, whatever was estimated.
    forms: Forms = MESH_TFS_OWN

    def meshes(self) -> list[MeshLayout]:
        if self.mesh_shape is not None:
            return [MeshLayout(self.mesh_shape, self.rules)]
        limit = self.max_model_parallelism or self.device_count
        meshes = meshes_over(self.device_count, self.rules)
        return [mesh for mesh in meshes if limit % (mesh.size // mesh.axes[0][1]) == 0]


def make_plan(request: PlanRequest, footprint: Footprint) -> Plan:
    """Returns the first candidate that fits, or else the smallest, with `fits` False."""
    candidates = list(_candidates(request, footprint))
    first = candidates[0]
    if request.too_large:
        failed = request.too_large
        smaller = [plan for plan in candidates if plan.estimated_bytes < failed.estimated_bytes]
        if not smaller:
            return dataclasses.replace(failed, fits=False)
        candidates = smaller
    budget = request.memory_budget
    fitting = [plan for plan in candidates if budget is None or plan.estimated_bytes <= budget]
    plan = fitting[0] if fitting else min(candidates, key=lambda plan: plan.estimated_bytes)
    return dataclasses.replace(plan, fits=bool(fitting), reason=_reason(request, first, plan))


def mesh_error_message(mesh: MeshLayout, shapes: frozenset[Dims]) -> str:
    for count in range(mesh.size, 0, -1):
        meshes = meshes_over(count, mesh.rules)
        working = [f"'{other}'" for other in meshes if not other.unsupported_reason(shapes)]
        if working:
            break
    devices = f"{count} devices" if count > 1 else "one device"
    return (
        f"The mesh '{mesh}' cannot work: {mesh.unsupported_reason(shapes)}. On {devices}, "
        f"utils.run.mesh_shape can be {' or '.join(working)}."
    )


def _candidates(request: PlanRequest, footprint: Footprint) -> Iterator[Plan]:
    """Yields the possible plans, from the fastest to the one that needs least memory."""
    meshes = request.meshes()
    batch = batching.global_batch(
        request.batch, request.longest, meshes[0].replicas, request.batch_is_exact
    )
    if batch % request.outer_batch:
        raise UsageError(
            f"outer_batch_size {request.outer_batch} does not divide the batch of {batch}. "
            "Change one of them."
        )
    inner = batch // request.outer_batch
    shapes = footprint.shapes | {(("outer_batch", request.outer_batch), ("batch", inner))}
    working = [mesh for mesh in meshes if not mesh.unsupported_reason(shapes)]
    if not working:
        raise UsageError(mesh_error_message(meshes[0], shapes))
    # With both the mesh and the microbatches bound, the user has laid the job out.
    may_choose = (
        request.mesh_shape is None or request.tokens_per_microbatch is None or request.too_large
    )

    def choices(bound: bool | None, is_possible: bool) -> list[bool]:
        if bound is not None:
            return [bound]
        return [False, True] if may_choose and is_possible else [False]

    is_training = bool(footprint.gradients)
    is_fused = request.forms.fused_attention and bool(footprint.fusable)
    forms = dataclasses.replace(request.forms, fused_attention=is_fused)
    for shard_state, recompute, mesh in itertools.product(
        choices(request.shard_state, True),
        choices(request.recompute, is_training and not footprint.has_experts),
        working,
    ):
        is_sharded = shard_state and mesh.can_shard_state(shapes)
        layout = dataclasses.replace(mesh, shard_state=is_sharded)
        for count in _microbatch_counts(request, inner // mesh.parts("batch")):
            rows = batch // mesh.replicas // count
            needed = memory.parts(
                footprint, layout, rows, count, recompute, request.platform, forms
            )
            yield Plan(layout, batch, count, recompute, sum(needed.values()), forms=forms)


def _microbatch_counts(request: PlanRequest, rows: int) -> list[int]:
    if request.tokens_per_microbatch is None:
        return list(divisors(rows))
    bound = batching.microbatch_count(rows, request.longest, request.tokens_per_microbatch)
    return [n for n in divisors(rows) if n == bound or (n > bound and request.too_large)]


def _reason(request: PlanRequest, first: Plan, plan: Plan) -> str:
    if request.mesh_shape is not None:
        start = "the mesh is as bound"
    elif first.mesh.axes == request.meshes()[0].axes:
        start = "data parallelism is fastest"
    else:
        start = "the batch does not divide over every device"
    measures = {
        "more microbatches": plan.microbatches > first.microbatches,
        "model parallelism": plan.mesh.axes != first.mesh.axes,
        "recomputation (gradient checkpointing)": plan.recompute and not first.recompute,
        "weights and optimizer state sharded over the batch axis (FSDP)": (
            plan.mesh.shard_state and not first.mesh.shard_state
        ),
    }
    taken = [name for name, is_taken in measures.items() if is_taken]
    return f"{start}, but memory demands {' and '.join(taken)}" if taken else start
