"""Finds the files that a path, a pattern or a data set's folder names, and hashes their content."""

import hashlib
from collections.abc import Sequence

from meshrun.data.readers import compression, dataset_folders
from meshrun.data.readers.formats import columnar, formats
from meshrun.errors import UsageError
from meshrun.io import storage

STANDARD_INPUT = compression.STANDARD_INPUT


def expand(patterns: str | Sequence[str], split: str | None = dataset_folders.TRAIN) -> list[str]:
    """Returns the files that the patterns name, in a fixed order; of a folder, those of `split`."""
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
    """Returns a hash that is equal for files with the same bytes, wherever they are."""
    binary = [path for path in paths if formats.of(path).is_binary]
    infos = filter(None, map(columnar.info_beside, binary))  # They may hold the class names.
    return hashlib.sha256(b"".join(map(storage.digest, [*paths, *infos]))).hexdigest()
