"""Finds the files that a pattern names, and streams the lines of one, whatever its line ends."""

import hashlib
from collections.abc import Sequence

from meshrun.data.readers import compression, dataset_folders
from meshrun.data.readers.formats import columnar, formats
from meshrun.errors import UsageError
from meshrun.io import storage

STANDARD_INPUT = compression.STANDARD_INPUT


def expand(patterns: str | Sequence[str], split: str | None = dataset_folders.TRAIN) -> list[str]:
    """The files that paths or glob patterns name, in a fixed order.

    Of a data set's folder, they are the files of `split`.
    """
    paths = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if storage.is_file(pattern):  # Even if its name looks like a pattern.
            paths.append(pattern)
        elif storage.is_folder(pattern):
            paths += dataset_folders.files_of(pattern, split)
        elif matches := storage.files_matching(pattern):
            paths += matches
        else:
            raise UsageError(f"No file matches {pattern}. Check the path.")
    return paths


def content_id(paths: Sequence[str]) -> str:
    """Equal for files with the same bytes, wherever they lie."""
    binary = [path for path in paths if formats.of(path).is_binary]
    infos = filter(None, map(columnar.info_beside, binary))  # They may hold the class names.
    return hashlib.sha256(b"".join(map(storage.digest, [*paths, *infos]))).hexdigest()
