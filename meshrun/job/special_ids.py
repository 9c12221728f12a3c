"""A model's own ids for padding and EOS, and their exchange for those that Mesh-TF has built in.

Inside meshrun, and in its checkpoints, padding is always 0 and EOS 1. Tokenizers and Hugging Face
folders keep the model's own numbering, so a few ids and rows trade places on the way in and out.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np

PAD, EOS = 0, 1


@dataclasses.dataclass(frozen=True)
class SpecialIds:
    pad: int = PAD
    eos: int = EOS

    @property
    def moves(self) -> dict[int, int]:
        """Mesh-TF's id for each of the model's own that differs. It is empty for T5."""
        displaced = sorted({PAD, EOS} - {self.pad, self.eos})
        vacated = sorted({self.pad, self.eos} - {PAD, EOS})
        moves = {self.pad: PAD, self.eos: EOS, **dict(zip(displaced, vacated, strict=True))}
        return {own: new for own, new in moves.items() if own != new}

    def to_mesh_tf(self, ids: Iterable[int]) -> list[int]:
        moves = self.moves
        return [moves.get(token, token) for token in ids]

    def to_own(self, ids: Iterable[int]) -> list[int]:
        moves = {new: own for own, new in self.moves.items()}
        return [moves.get(token, token) for token in ids]

    def rows_to_mesh_tf(self, table: np.ndarray) -> np.ndarray:
        return _with_rows_moved(table, list(self.moves), list(self.moves.values()))

    def rows_to_own(self, table: np.ndarray) -> np.ndarray:
        return _with_rows_moved(table, list(self.moves.values()), list(self.moves))


T5_IDS = SpecialIds()


def _with_rows_moved(table: np.ndarray, sources: list[int], places: list[int]) -> np.ndarray:
    if not sources:
        return table
    moved = table.copy()
    moved[places] = table[sources]
    return moved
