"""What a compiled program needs: memory, and traffic between devices."""

import collections
import dataclasses
import math
import re
from typing import Any

_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
_COLLECTIVE = re.compile(rf" = (.*?) ({_KINDS})(?:-start)?\(")
_ARRAY = re.compile(r"\b[a-z]+(\d+)\[([\d,]*)\]")
_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_CALLED = re.compile(r"\b(body|calls|to_apply)=%?([\w.-]+)")


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str
    shapes: tuple[tuple[int, ...], ...]  # Of its results on one device.
    size: int  # In bytes.
    in_loop: bool


def bytes_per_device(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    fresh_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return int(memory.argument_size_in_bytes + fresh_outputs + memory.temp_size_in_bytes)


def is_out_of_memory(error: BaseException) -> bool:
    return bool(re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory", str(error)))


def collectives(compiled: Any) -> list[Collective]:
    bodies: dict[str, list[str]] = collections.defaultdict(list)
    current = entry = ""
    for line in compiled.as_text().splitlines():
        if start := _COMPUTATION.match(line):
            current = start[2]
            entry = current if start[1] else entry
        elif "=" in line:
            bodies[current].append(line)
    found, pending = [], [(entry, False)]
    while pending:
        name, in_loop = pending.pop()
        for line in bodies.pop(name, []):
            pending += [
                (callee, in_loop or role == "body") for role, callee in _CALLED.findall(line)
            ]
            if match := _COLLECTIVE.search(line):
                arrays = [
                    (int(b), tuple(map(int, filter(None, s.split(",")))))
                    for b, s in _ARRAY.findall(match[1])
                ]
                size = sum(bits // 8 * math.prod(shape) for bits, shape in arrays)
                found.append(
                    Collective(match[2], tuple(shape for _, shape in arrays), size, in_loop)
                )
    return found
