"""Which number formats a run uses."""

import dataclasses

DTYPES = ("float32", "bfloat16", "float16")


@dataclasses.dataclass(frozen=True)
class Precision:
    activations: str = "float32"
    weights: str = "float32"  # In device memory.
    stored: str = "float32"  # In checkpoints.


def choose_dtype(asked: str | None, is_from_command: bool, has_bfloat16: bool) -> str:
    """Returns the activations' dtype. A gin file's bfloat16 holds only where it is fast.

    Gin files say bfloat16 because they were written for TPUs.
    """
    dtype = "bfloat16" if asked is None else asked
    return "float32" if dtype == "bfloat16" and not (has_bfloat16 or is_from_command) else dtype
