"""An estimate of a training step's time that needs no compiler. Collectives are left out."""

from typing import NamedTuple

from meshrun.job import Job
from meshrun.layout import TensorSpec, specs
from meshrun.runtime.xla import roofline

# These four are fitted to the estimates from compiled kernels in docs/benchmarks.md. The first
# three say how often a step moves each byte, with the gradients and the ops between products.
_ACTIVATION_PASSES = 8
_SCORE_PASSES = 20
_STATE_PASSES = 2  # In each microbatch.
_FUSED_FLOPS_PER_SCORE = 3500  # As many as the device could do at its peak in that time.
_RECOMPUTED = 4 / 3  # The forward pass runs twice, and is a third of a step.
_TPU_SHARE = 0.4  # Of its peak. This is an assumption.
_TIMES_A_PLAIN_PRODUCT = 1.6  # As t5-small's step on a CPU, in docs/benchmarks.md.


class StepTime(NamedTuple):
    seconds: float
    basis: str  # Follows "an estimate from".


def estimate(job: Job, flops: int, product_speed: float | None) -> StepTime | None:
    """Estimates a step's time. An unknown device needs `product_speed`, its timed FLOP/s."""
    chip, per_device = specs.chip_of(job.target.kind), flops / job.plan.mesh.size
    if chip and chip.gpu:
        return StepTime(_gpu_seconds(job, per_device, chip), "FLOPs and tensors' sizes")
    if chip:
        seconds = per_device / (_TPU_SHARE * chip.peak_flops)
        return StepTime(seconds, "FLOPs, at a share of the peak that is assumed")
    if not product_speed:
        return None
    work = flops if job.target.platform == "cpu" else per_device  # CPU devices share the cores.
    return StepTime(_TIMES_A_PLAIN_PRODUCT * work / product_speed, "a matrix product timed here")


def _gpu_seconds(job: Job, flops: float, chip: specs.Chip) -> float:
    """Adds the time of the products to that of the traffic between them."""
    assert chip.gpu is not None
    footprint, plan = job.training_spec.footprint, job.plan

    def size(tensor: TensorSpec) -> int:
        return plan.mesh.shard_bytes(tensor, is_state=False)

    fusable = [tensor for _, tensor in footprint.fusable]
    fused, plain = (fusable, []) if plan.forms.fused_attention else ([], fusable)
    stored = [*plain, *(tensor for _, tensor in footprint.activations), footprint.sliced_logits]
    moved_in_a_row = sum(size(tensor) * _passes(tensor) for tensor in stored if tensor)
    scores_in_a_row = sum(size(tensor) // tensor.item_bytes for tensor in fused)
    rows = plan.batch_size // plan.mesh.replicas * (_RECOMPUTED if plan.recompute else 1)
    state = sum(map(plan.mesh.shard_bytes, (*footprint.state, *footprint.gradients)))
    moved = rows * moved_in_a_row + _STATE_PASSES * plan.microbatches * state
    work = flops / roofline.PRODUCT_SHARE + rows * scores_in_a_row * _FUSED_FLOPS_PER_SCORE
    peak = roofline.peak_flops(chip, job.model.precision.activations == "float32")
    return work / peak + moved / (roofline.BANDWIDTH_SHARE * chip.gpu.bandwidth)


def _passes(tensor: TensorSpec) -> int:
    is_scores = {"length", "memory_length"} <= set(tensor.names)
    return _SCORE_PASSES if is_scores else _ACTIVATION_PASSES
