"""Parses a compiled program's text into the instructions that it runs."""

import dataclasses
import math
import re
from collections.abc import Iterator

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_CALLED = re.compile(r"\b(?:body|calls|to_apply)=%?([\w.-]+)")
# Of a conditional's branches the last, which in a step is the costliest.
_LAST_BRANCH = re.compile(r"branch_computations=\{[^}]*?%?([\w.-]+)\}")
_TRIP_COUNT = re.compile(r'known_trip_count":\{"n":"(\d+)"')
_ENCLOSING = ("while", "call", "conditional", "async-start")


@dataclasses.dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """Returns the size in bytes."""
        bits = 8 if self.dtype == "pred" else int(re.sub(r"\D", "", self.dtype))
        return bits * math.prod(self.shape) // 8

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    opcode: str
    results: tuple[Array, ...]
    operands: tuple[Array, ...]
    attributes: str
    in_loop: bool
    times: int  # That one run of the program executes it.


def kind_of(name: str) -> str:
    """Returns an instruction's name without the numbers and suffixes that tell its copies apart."""
    return re.sub(r"([._]\d+|\.clone|\.remat\d*)+$", "", name)


def executed(text: str, unknown_trips: int = 1, into_fusions: bool = False) -> list[Instruction]:
    """Returns the instructions in schedule order. A loop with no count runs `unknown_trips`."""
    computations = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in computations}
    enclosing = (*_ENCLOSING, "fusion") if into_fusions else _ENCLOSING

    def walk(body: str, in_loop: bool, times: int) -> Iterator[Instruction]:
        results: dict[str, tuple[Array, ...]] = {}
        for match in filter(None, map(_INSTRUCTION.match, body.split("\n"))):
            name, types, opcode, operand_names, attributes = match.groups()
            results[name] = tuple(
                Array(dtype, tuple(int(size) for size in dims.split(",") if size))
                for dtype, dims in _ARRAY.findall(types)
            )
            called = _LAST_BRANCH if opcode == "conditional" else _CALLED
            if opcode in enclosing and (callee := called.search(attributes)):
                known = _TRIP_COUNT.search(attributes)
                trips = 1 if opcode != "while" else int(known[1]) if known else unknown_trips
                yield from walk(bodies[callee[1]], in_loop or opcode == "while", times * trips)
                continue
            names = re.findall(r"%([\w.-]+)", operand_names)
            operands = tuple(array for each in names for array in results.get(each, ()))
            yield Instruction(name, opcode, results[name], operands, attributes, in_loop, times)

    return list(walk(next(body for is_entry, _, body in computations if is_entry), False, 1))
