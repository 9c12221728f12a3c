"""What meshrun asks of XLA on GPUs, unless the user's environment says otherwise."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from meshrun.errors import UsageError

SHARE_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_SHARE_VARIABLES = (SHARE_VARIABLE, "XLA_CLIENT_MEM_FRACTION")
_TRAINING_SHARE = 0.92  # XLA would take 75%. CUDA and NCCL need the rest for themselves.
_XLAS_SHARE = 0.75
_SMALLER_POOL = 0.9  # Of the pool that left too little.
_MIB = 2**20
# Merging the products for q, k and v costs a pass to split them again, and another to join.
_FOR_ANY_GPU = {"xla_gpu_dot_merger_threshold_mb": 0}
# jax's guide to GPU performance recommends this scheduler, and collectives of about a layer's size.
# Larger ones could not begin until most of the backward pass was over.
_FOR_SEVERAL_GPUS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # With this estimator, the compiled step gathers FSDP's weights only as it needs them.
    "xla_gpu_enable_analytical_sol_latency_estimator": False,
    "xla_gpu_all_reduce_combine_threshold_bytes": 64 * _MIB,
    "xla_gpu_all_gather_combine_threshold_bytes": 64 * _MIB,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 64 * _MIB,
}


def memory_share(is_training: bool = True) -> float:
    """Returns the share of each card that XLA's pool takes."""
    for name in _SHARE_VARIABLES:
        if text := os.environ.get(name):
            with contextlib.suppress(ValueError):
                if float(text) > 0:
                    return float(text)
            raise UsageError(f"{name} must be a share such as 0.8, not {text!r}.")
    return _TRAINING_SHARE if is_training else _XLAS_SHARE


def smaller_pool(is_training: bool) -> str:
    """Returns the assignment of a variable that leaves more of each card to CUDA and NCCL."""
    # jax refuses to start if both variables are set.
    name = next(filter(os.environ.get, _SHARE_VARIABLES), SHARE_VARIABLE)
    return f"{name}={memory_share(is_training) * _SMALLER_POOL:.2g}"


@contextlib.contextmanager
def whole_cards() -> Iterator[None]:
    """Gives XLA's pool most of each card while a training runtime starts, unless the user chose."""
    if any(os.environ.get(name) for name in _SHARE_VARIABLES):
        memory_share()
        yield
        return
    os.environ[SHARE_VARIABLE] = str(_TRAINING_SHARE)
    try:
        yield
    finally:
        del os.environ[SHARE_VARIABLE]


def compiler_options(device_count: int) -> dict[str, Any]:
    """Returns XLA's options for GPUs. In XLA_FLAGS, one that XLA has dropped would be fatal."""
    flags = os.environ.get("XLA_FLAGS", "")
    wanted = _FOR_ANY_GPU | (_FOR_SEVERAL_GPUS if device_count > 1 else {})
    return {name: value for name, value in wanted.items() if name not in flags}
