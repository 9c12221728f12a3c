"""What a compiled program needs: memory, and traffic between devices."""

import dataclasses
from typing import Any

from meshrun.runtime.xla import hlo

_KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str
    shapes: tuple[tuple[int, ...], ...]  # Of its results on one device.
    size: int  # In bytes.
    in_loop: bool
    times: int  # In one run of the program.


def bytes_per_device(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    fresh_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return int(memory.argument_size_in_bytes + fresh_outputs + memory.temp_size_in_bytes)


def collectives(compiled: Any, microbatches: int = 1) -> list[Collective]:
    found = []
    for op in hlo.executed(compiled.as_text(), microbatches, into_fusions=True):
        if (kind := op.opcode.removesuffix("-start")) in _KINDS:
            # The start of any but an all-reduce hands its operands on, ahead of its results.
            repeats_operands = kind not in (op.opcode, "all-reduce")
            results = op.results[len(op.operands) if repeats_operands else 0 :]
            shapes, size = tuple(a.shape for a in results), sum(a.size for a in results)
            found.append(Collective(kind, shapes, size, op.in_loop, op.times))
    return found
