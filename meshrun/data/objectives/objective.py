"""What an objective supplies."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from meshrun.data.examples import Examples
from meshrun.errors import UsageError
from meshrun.settings import Settings

if TYPE_CHECKING:  # --help lists the objectives, and must not wait for the tokenizers to load.
    from meshrun.data.tokenizers.vocabulary import Vocabulary

Lengths = Mapping[str, int]
# Makes examples from shuffled documents. Any noise must come from the generator.
Transform = Callable[[list[np.ndarray], np.random.Generator], Examples]


@dataclasses.dataclass(frozen=True)
class Objective:
    name: str
    # Builds the transform of plain text. Without one, the files hold pairs already.
    transform: "Callable[[Lengths, Vocabulary, Settings], Transform] | None" = None
    features: tuple[str, ...] = ("inputs", "targets")
    # The targets' length that follows from the inputs', for where the user has chosen none.
    target_length: Callable[[int, Settings], int] | None = None

    @property
    def reads_text(self) -> bool:
        return self.transform is not None

    def row_lengths(self, lengths: Lengths) -> dict[str, int]:
        return {name: lengths.get(name, lengths["targets"]) for name in self.features}


def chunks_of(ids: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(ids, range(size, len(ids), size))


def too_short(name: str, lengths: Lengths) -> UsageError:
    return UsageError(
        f"Rows of {lengths['inputs']} inputs and {lengths['targets']} targets leave the objective "
        f"{name} no room for text. Raise --input_sequence_length and --target_sequence_length."
    )
