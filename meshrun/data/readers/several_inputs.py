"""The rows of a repeated --input_file, in the order of the flags."""

import itertools
from collections.abc import Iterator, Sequence

from meshrun.data.readers.input_files import InputFiles
from meshrun.data.readers.pairs import Record
from meshrun.data.readers.read_options import ReadOptions


class SeveralInputs:
    def __init__(self, patterns: Sequence[str], options: ReadOptions, needs_target: bool) -> None:
        self._parts = [InputFiles(pattern, options, needs_target) for pattern in patterns]
        self.paths = [path for part in self._parts for path in part.paths]

    def __iter__(self) -> Iterator[Record]:
        return itertools.chain.from_iterable(self._parts)

    def column_names(self) -> list[str]:
        return list(dict.fromkeys(name for part in self._parts for name in part.column_names()))
