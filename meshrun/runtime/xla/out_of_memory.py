"""Tells the two ways of running out of device memory apart, since their remedies are opposite.

XLA keeps arrays in a pool, and a smaller program mends a pool that is full. CUDA's graphs, kernels
and libraries, and NCCL, allocate beside the pool, so only a smaller pool gives them more.
"""

import re

from meshrun.errors import MeshrunError, summarize
from meshrun.layout import gpu_options

# From a compiled function's second call on, jax raises XLA's errors as ValueError.
ERROR_TYPES = (RuntimeError, ValueError, MemoryError)
_IN_POOL = re.compile("RESOURCE_EXHAUSTED|[Oo]ut of memory")
_OUTSIDE_POOL = re.compile(
    r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|_STATUS_ALLOC_FAILED"
    r"|out of memory trying to instantiate"  # A CUDA graph, which XLA calls a command buffer.
    r"|NCCL.*(out of memory|Failed to CUDA \w*alloc)"
    r"|(No|initialize|get) BLAS support",  # XLA only logs that cuBLAS could not get its handle.
    re.IGNORECASE | re.DOTALL,
)
_KERNELS_OWN = "Shared memory size"  # A kernel needs as much of that in any batch.


def is_in_pool(error: BaseException) -> bool:
    """Returns whether a program was too large for the device."""
    text = _text(error)
    return bool(_IN_POOL.search(text)) and not (_KERNELS_OWN in text or is_outside_pool(error))


def is_outside_pool(error: BaseException) -> bool:
    """Returns whether CUDA or NCCL ran out of the memory that the pool leaves them."""
    return bool(_OUTSIDE_POOL.search(_text(error)))


def is_anywhere(error: BaseException) -> bool:
    return is_in_pool(error) or is_outside_pool(error)


def smaller_pool_error(error: BaseException, is_training: bool) -> MeshrunError:
    """Returns the message for a failure outside the pool, whose size is fixed as jax starts."""
    reason = summarize(error).split(" You can try")[0][:200].rstrip(".")
    return MeshrunError(
        f"CUDA or NCCL ran out of the GPU memory that is left beside XLA's pool ({reason}). A "
        "smaller batch would not help. Check that no other process uses the GPU, and run again "
        f"with a smaller pool: {gpu_options.smaller_pool(is_training)}"
    )


def _text(error: BaseException) -> str:
    """Returns the text of an XLA error. meshrun's own are ignored, as they can quote user text."""
    is_xlas = isinstance(error, ERROR_TYPES) and not isinstance(error, MeshrunError)
    return str(error) if is_xlas else ""
