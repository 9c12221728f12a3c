"""Finds the changes that would make a training job fit in memory, the cheapest first."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from meshrun.errors import UsageError
from meshrun.layout.mesh import divisors
from meshrun.layout.plan import GPUS_PER_HOST, Plan, PlanRequest, make_plan
from meshrun.layout.tensors import Footprint, TensorSpec

_MOST_DEVICES = 4096
_LORA_RANK = 8
_CLEARLY_SMALLER = 0.75  # By more than the estimate's error.
_SMALLEST_FACTORED = 128  # Mesh-TF's Adafactor keeps whole statistics for anything narrower.


class Recipe(NamedTuple):
    """Another way to train the same model, which needs less memory."""

    description: str  # Follows "with".
    footprint: Footprint


def with_adafactor(footprint: Footprint, weights: Iterable[TensorSpec]) -> Recipe:
    """Returns the recipe with Adafactor's statistics in place of the optimizer's slots."""

    def statistics(trained: TensorSpec) -> list[TensorSpec]:
        is_factored = len(trained.dims) == 2 and min(trained.shape) >= _SMALLEST_FACTORED
        shapes = [(dim,) for dim in trained.dims] if is_factored else [trained.dims]
        return [TensorSpec(dims, "float32") for dims in shapes]

    slots = [slot for trained in footprint.gradients for slot in statistics(trained)]
    return Recipe("--optimizer=adafactor", dataclasses.replace(footprint, state=(*weights, *slots)))


def with_lora(footprint: Footprint, weights: Sequence[TensorSpec], frozen_dtype: str) -> Recipe:
    """Returns the recipe with frozen weights, and adapters that AdamW trains.

    It counts an adapter beside every matrix, so the real need is no larger for any targets.
    """
    rank = ("lora_rank", _LORA_RANK)
    matrices = [weight for weight in weights if len(weight.dims) == 2]
    adapters = tuple(TensorSpec((dim, rank), "float32") for m in matrices for dim in m.dims)
    frozen = tuple(TensorSpec(weight.dims, frozen_dtype) for weight in weights)
    narrow = tuple(
        (layer, TensorSpec((*(dim for dim in x.dims if "length" in dim[0]), rank), x.dtype))
        for layer, x in footprint.activations
        if not {"length", "memory_length"} <= set(x.names)
    )
    adapted = dataclasses.replace(
        footprint,
        state=frozen + 3 * adapters,  # With AdamW's two moments.
        gradients=adapters,
        activations=narrow + footprint.activations,  # A layer's last is taken for its result.
    )
    return Recipe(f"--lora_rank={_LORA_RANK}, which fine-tunes only adapters", adapted)


def advice(
    request: PlanRequest, footprint: Footprint, plan: Plan, recipes: Sequence[Recipe] = ()
) -> str:
    """Returns a sentence for each remedy that fits, those that need the fewest devices first."""
    asked = dataclasses.replace(
        request, batch=("sequences_per_batch", plan.batch_size), too_large=None
    )
    if request.too_large:  # The estimate has been too low, so a remedy must be clearly smaller.
        safe = int(_CLEARLY_SMALLER * request.too_large.estimated_bytes)
        asked = dataclasses.replace(asked, memory_budget=min(safe, asked.memory_budget or safe))
    unbound = dataclasses.replace(
        asked, mesh_shape=None, tokens_per_microbatch=None, recompute=None, shard_state=None
    )
    as_it_is = _on_fewest_devices(unbound, footprint)
    if as_it_is and as_it_is.mesh.size == request.device_count:
        return f"It would fit with the layout left to meshrun: {_layout(as_it_is)}."
    found = [(_on_fewest_devices(unbound, one.footprint), one.description) for one in recipes]
    if smaller := _largest_batch(unbound, footprint, plan):
        found.append((smaller, f"--batch_size={smaller.batch_size}"))
    most = as_it_is.mesh.size if as_it_is else _MOST_DEVICES + 1
    fitting = [(better, change) for better, change in found if better and better.mesh.size < most]
    freed = [] if unbound == asked else ["the layout left to meshrun"]
    sentences = []
    for count in sorted({better.mesh.size for better, _ in fitting}):
        changes = [change for better, change in fitting if better.mesh.size == count]
        where = "" if count == request.device_count else f" on {count} such devices"
        how = "".join(f"{each} and " for each in freed) + ", or with ".join(changes)
        sentences.append(f"It would fit{where} with {how}.")
    if as_it_is:
        layout = ": ".join([*freed, _layout(as_it_is)])
        start = "As it is, it" if sentences else "It"
        sentences.append(f"{start} would fit on {most} such devices, with {layout}.")
    return " ".join(sentences) or (
        "It needs devices with more memory, shorter sequences, or more devices and a larger batch."
    )


def _layout(plan: Plan) -> str:
    return f"'{plan.mesh}' and microbatches of {plan.microbatch_size}"


def _on_fewest_devices(request: PlanRequest, footprint: Footprint) -> Plan | None:
    """Doubles the devices until the job fits."""
    count = request.device_count
    while count <= _MOST_DEVICES:
        try:
            plan = make_plan(_on_devices(request, count), footprint)
        except UsageError:  # The batch or the model does not divide so far.
            break
        if plan.fits:
            return plan
        count *= 2
    return None


def _largest_batch(request: PlanRequest, footprint: Footprint, plan: Plan) -> Plan | None:
    """Returns the largest smaller batch that fits. A single microbatch sums no gradients."""
    unit = plan.mesh.replicas * request.outer_batch
    for rows in sorted(divisors(max(1, plan.batch_size // unit)), reverse=True)[1:]:
        batch = ("sequences_per_batch", rows * unit)
        with contextlib.suppress(UsageError):  # It may not divide over a mesh of all the devices.
            if (smaller := make_plan(dataclasses.replace(request, batch=batch), footprint)).fits:
                return smaller
    return None


def _on_devices(request: PlanRequest, count: int) -> PlanRequest:
    """Returns the request for `count` devices, as --target would make it."""
    if count == request.device_count or not request.max_model_parallelism:
        return dataclasses.replace(request, device_count=count)
    per_host = min(count, GPUS_PER_HOST)
    return dataclasses.replace(request, device_count=count, max_model_parallelism=per_host)
