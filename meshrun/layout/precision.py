"""Which number formats a run uses."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

DTYPES = ("float32", "bfloat16", "float16")
INT8, INT8_LARGEST = "int8", 127
UINT8, UINT8_ZERO = "uint8", 128  # The same values, moved up. With VNNI, they multiply faster.
INTEGERS = (INT8, UINT8)
# Not the feed-forward layers' last matrix, whose inputs in T5 have a few huge values.
_HELD_IN_INT8 = re.compile(
    r"Attention/(q|k|v|kv|o)$|DenseReluDense/wi(_\d+)?/kernel$|logits/kernel$|/embedding$"
)


@dataclasses.dataclass(frozen=True)
class Precision:
    activations: str = "float32"
    weights: str = "float32"  # In device memory.
    stored: str = "float32"  # In checkpoints.
    integers: str | None = None  # With --precision=int8, most matrices' dtype: int8 or uint8.

    @property
    def is_int8(self) -> bool:
        return self.integers is not None

    @property
    def name(self) -> str:
        """As --precision has it."""
        return INT8 if self.is_int8 else self.activations


def is_held_in_int8(variable: str, dimensions: Sequence[str]) -> bool:
    return len(dimensions) == 2 and bool(_HELD_IN_INT8.search(variable))


def output_axis(dimensions: Sequence[str]) -> int:
    """Returns the axis of a matrix that has a scale for each index: its tokens, or its outputs."""
    return 0 if dimensions[0] == "vocab" else 1


class Int8Parts(NamedTuple):
    """What makes int8 values into a matrix again: `values * scale * input_scale + mean`.

    Only a table of tokens has the last two, by input. Its columns differ widely in mean and spread,
    and without them the logits would have nine tenths of the whole model's error.
    """

    scale: Any
    input_scale: Any = None
    mean: Any = None


def int8_parts(variable: str, dimensions: Sequence[str]) -> Int8Parts:
    """Returns the names under which a matrix's parts are held."""
    fields = Int8Parts._fields if "vocab" in dimensions else ["scale"]
    return Int8Parts(*(f"{variable}/int8_{field}" for field in fields))


def choose_dtype(asked: str | None, is_from_command: bool, has_bfloat16: bool) -> str:
    """Returns the activations' dtype. A gin file's bfloat16 holds only where it is fast.

    Gin files say bfloat16 because they were written for TPUs.
    """
    dtype = "bfloat16" if asked is None else asked
    return "float32" if dtype == "bfloat16" and not (has_bfloat16 or is_from_command) else dtype
