"""Which number formats a run uses."""

import dataclasses

DTYPES = ("float32", "bfloat16", "float16")


@dataclasses.dataclass(frozen=True)
class Precision:
    activations: str = "float32"
    weights: str = "float32"  # In device memory.
    stored: str = "float32"  # In checkpoints.


def choose_dtype(asked: str | None, is_from_command: bool, has_bfloat16: bool) -> str:
    """Gin files say bfloat16 because they were written for TPUs, so it holds only where fast."""
    if asked is None:
        asked = "bfloat16"
    if asked == "bfloat16" and not has_bfloat16 and not is_from_command:
        return "float32"
    return asked
