"""The memory traffic of a program compiled for a GPU, and an estimate of its time.

A kernel is taken to read each operand and write each result once, and to be bound by that traffic
or by its products, whichever takes longer. Collectives are left out.
"""

import collections
import dataclasses
import math
import re

from meshrun.layout.specs import Chip
from meshrun.runtime.xla import hlo

# Shares of the data sheet's figures. With the first two, the estimate for a step with Mesh-TF's own
# attention is within 2% of its time on an H100. The third has not been measured.
BANDWIDTH_SHARE = 0.9
PRODUCT_SHARE = 0.71
_ATTENTION_SHARE = 0.25
_LAUNCH_SECONDS = 2e-6
_KERNELS = ("fusion", "custom-call", "copy", "scatter", "sort")
_CONTRACTED = re.compile(r'"lhs_contracting_dimensions":\[([^\]]*)\]')
_OWN_KERNEL = re.compile(r'\bname = "(\w+)".*flops\D*22: \\22(\d+)')


@dataclasses.dataclass(frozen=True)
class Kernel:
    """All the kernels of one name and shape in a step, since layers repeat."""

    name: str
    result: str
    calls: int
    traffic_bytes: int
    estimated_seconds: float


def kernels(program_text: str, chip: Chip) -> list[Kernel]:
    """Returns the program's kernels, the costliest first."""
    assert chip.gpu is not None
    alike = collections.defaultdict(list)
    for op in hlo.executed(program_text):
        if op.opcode in _KERNELS and op.results:
            name, moved, computing = _cost(op, chip)
            moving = moved / (BANDWIDTH_SHARE * chip.gpu.bandwidth)
            seconds = max(moving, computing) + _LAUNCH_SECONDS
            alike[name, str(op.results[0])].append((op.times, op.times * moved, op.times * seconds))
    found = [Kernel(*kind, *map(sum, zip(*each, strict=True))) for kind, each in alike.items()]
    return sorted(found, key=lambda kernel: -kernel.estimated_seconds)


def peak_flops(chip: Chip, in_float32: bool) -> float:
    """Returns the chip's peak speed. Tensor cores take float32, as TF32, at half the rate."""
    return chip.peak_flops / (2 if in_float32 and chip.has_bfloat16 else 1)


def _cost(op: hlo.Instruction, chip: Chip) -> tuple[str, int, float]:
    """Returns a kernel's name, the bytes that it moves, and the seconds that its products take."""
    moved = sum(array.size for array in (*op.operands, *op.results))
    if op.name.startswith(("wrapped_slice", "wrapped_dynamic_slice")):
        moved = 2 * op.results[0].size
    peak = peak_flops(chip, in_float32=bool(op.operands) and op.operands[0].dtype == "f32")
    if own := _OWN_KERNEL.search(op.attributes):
        return own[1], moved, int(own[2]) / (_ATTENTION_SHARE * peak)
    if "__cublas" in op.attributes and (contracted := _CONTRACTED.search(op.attributes)):
        axes = map(int, re.findall(r"\d+", contracted[0]))
        terms = math.prod(op.operands[0].shape[axis] for axis in axes)
        workspace = sum(array.size for array in op.results if array.dtype == "s8")
        flops = 2 * terms * math.prod(op.results[0].shape)
        return f"product over {terms}", moved - workspace, flops / (PRODUCT_SHARE * peak)
    return hlo.kind_of(op.name), moved, 0.0
