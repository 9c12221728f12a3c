"""How a training step's FLOPs depend on the lengths of its rows."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class RowCost:
    """A polynomial in the two lengths. Each term is (FLOPs, power of inputs, power of targets)."""

    terms: tuple[tuple[float, int, int], ...]

    @classmethod
    def of(cls, by_power: Mapping[tuple[int, int], int], lengths: Mapping[str, int]) -> "RowCost":
        """Builds the cost from one row's FLOPs at `lengths`, keyed by the lengths' powers."""
        inputs, targets = lengths["inputs"], lengths["targets"]
        # What goes with neither length, such as the relative bias, is shared by all rows.
        terms = [(n / inputs**i / targets**t, i, t) for (i, t), n in by_power.items() if i or t]
        return cls(tuple(terms))

    def flops(self, inputs: Any, targets: Any, attention_tile: int = 1) -> Any:
        """Returns the FLOPs of a row, or of each in arrays of lengths.

        Attention is the terms with two lengths. A device rounds those up to whole tiles.
        """
        tiled = [length + -length % attention_tile for length in (inputs, targets)]
        total = 0.0
        for flops, of_inputs, of_targets in self.terms:
            first, second = tiled if of_inputs + of_targets > 1 else (inputs, targets)
            total = total + flops * first**of_inputs * second**of_targets
        return total


@dataclasses.dataclass(frozen=True)
class RowUse:
    """What a run's rows hold, measured on a sample of its data."""

    examples: float  # In a row.
    useful_share: float  # Of the FLOPs: those that the examples would need one by one, unpadded.
    target_fill: float
