"""Which number formats a run uses."""

import dataclasses

from meshrun.config.origin import Origin, Source

DTYPES = ("float32", "bfloat16", "float16")


@dataclasses.dataclass(frozen=True)
class Precision:
    activations: str = "float32"
    weights: str = "float32"  # In device memory.
    stored: str = "float32"  # In checkpoints.


def choose_dtype(asked: str | None, origin: Origin, has_bfloat16: bool) -> str:
    """Gin files say bfloat16 because they were written for TPUs, so it holds only where fast."""
    if asked is None:
        asked = "bfloat16"
    if asked == "bfloat16" and not has_bfloat16 and origin.source < Source.COMMAND:
        return "float32"
    return asked
