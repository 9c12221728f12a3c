"""Finds one split's files in a data set's folder, as `datasets` saves it or the Hub lays it out."""

import collections
import fnmatch
import os
import re

from meshrun.data.readers import compression
from meshrun.data.readers.formats import formats
from meshrun.errors import UsageError
from meshrun.io import console, storage

TRAIN, VALIDATION = "train", "validation"
_SPELLINGS = {TRAIN: (TRAIN,), VALIDATION: (VALIDATION, "valid", "val", "dev")}
_SHARD, _WHOLE = r"(\w+)-\d+-of-(\d+)(?:-\w+)?", "(train|validation|valid|val|dev|test)"
_DESCRIPTIONS = ("state.json", "dataset_dict.json", "dataset_info.json")


def _find_split(folder: str, wanted: str | None) -> tuple[str | None, str]:
    """Returns the wanted split's name, or None if there are no splits, and its path or pattern."""
    if _saved_shards(folder) is not None:
        return None, folder
    splits = _splits(folder)
    # The Hub keeps them in data/, or in a folder for each of a data set's configurations.
    if not splits and len(folders := _folders_in(folder)) == 1:
        splits = _splits(os.path.join(folder, folders[0]))
    if not splits:
        inner = console.listed(_folders_in(folder), 8)
        raise UsageError(
            f"{folder} is a folder. Name a file, or a pattern like '*.tsv' in it"
            + (f", or one of its folders ({inner})." if inner else ".")
        )
    name = next((name for name in _SPELLINGS.get(wanted or "", ()) if name in splits), None)
    if name is None:
        lack = f", and none is {wanted}" if wanted else ""
        example = splits["test" if "test" in splits else next(iter(splits))]
        raise UsageError(
            f"{folder} has the splits {console.listed(splits, 8)}{lack}. "
            f"Name one, as in '{example}'."
        )
    return name, splits[name]


def files_of(folder: str, wanted: str | None) -> list[str]:
    """Returns the files of the wanted split, and stops if any is missing."""
    _, pattern = _find_split(folder, wanted)
    if storage.is_file(pattern):
        return [pattern]
    if not storage.is_folder(pattern):
        return _shards(pattern)
    paths = [os.path.join(pattern, name) for name in _saved_shards(pattern) or ()]
    lost = [path for path in paths if not storage.is_file(path)]
    if lost or not paths:
        raise UsageError(f"{pattern} lacks {console.listed(lost) or 'its files'}. Save it again.")
    return paths


def announce_split(pattern: str, wanted: str | None) -> str:
    """Returns the pattern, or for a folder of splits that of the wanted one, which it announces."""
    if not storage.is_folder(pattern):
        return pattern
    name, files = _find_split(pattern, wanted)
    if name:
        console.status(f"Reading the split {name!r} of {pattern}: {files}")
    return files


def own_files(folder: str, depth: int = 2) -> list[str]:
    """Returns the files of all the folder's splits, and those that describe them."""
    stem = f"(?:{_SHARD}|{_WHOLE})"
    names = [n for n in storage.names_in(folder) if n in _DESCRIPTIONS or _match(stem, n)]
    paths = [os.path.join(folder, name) for name in [*names, *(_saved_shards(folder) or ())]]
    for inner in _folders_in(folder) if depth else ():
        paths += own_files(os.path.join(folder, inner), depth - 1)
    return paths


def _match(stem: str, name: str) -> re.Match[str] | None:
    """Matches a file's name that is `stem` and the suffix of any format."""
    suffixes = "|".join(re.escape(suffix) for one in formats.FORMATS for suffix in one.suffixes)
    return re.fullmatch(f"{stem}(?:{suffixes})(?:{compression.ENDING})?", name)


def _shards(pattern: str) -> list[str]:
    """Returns all of a split's shards. It uses no glob, since a folder's name may look like one."""
    folder, name = os.path.split(pattern)
    shards = filter(None, (_match(_SHARD, one) for one in storage.names_in(folder)))
    found = [shard for shard in shards if fnmatch.fnmatchcase(shard[0], name)]
    if len(found) != int(found[0][2]):
        raise UsageError(
            f"{folder} has {len(found):,} of the {int(found[0][2]):,} files of the split "
            f"{found[0][1]}. Fetch it again, or to read just these, name '{pattern}'."
        )
    return [os.path.join(folder, shard[0]) for shard in found]


def _saved_shards(folder: str) -> list[str] | None:
    """Returns the shards that `save_to_disk` listed. `map` and `filter` leave other Arrow files."""
    state = os.path.join(folder, "state.json")
    files = storage.read_json(state).get("_data_files") if storage.is_file(state) else None
    if not isinstance(files, list):
        return None
    return [str(file.get("filename")) for file in files if isinstance(file, dict)]


def _splits(folder: str) -> dict[str, str]:
    index = os.path.join(folder, "dataset_dict.json")
    if storage.is_file(index):
        names = map(str, storage.read_json(index).get("splits") or ())
        return {name: os.path.join(folder, name) for name in names}
    patterns = collections.defaultdict(set)
    for name in storage.names_in(folder):
        if match := _match(_SHARD, name):
            patterns[match[1]].add(f"{match[1]}-*.{name.partition('.')[2]}")
        elif match := _match(_WHOLE, name):
            patterns[match[1]].add(name)
    for split, found in patterns.items():
        if len(found) > 1:
            raise UsageError(
                f"{folder} has the split {split} more than once ({console.listed(sorted(found))}). "
                "Name one of those."
            )
    return {split: os.path.join(folder, found.pop()) for split, found in patterns.items()}


def _folders_in(folder: str) -> list[str]:
    names = (name for name in storage.names_in(folder) if not name.startswith("."))
    return [name for name in names if storage.is_folder(os.path.join(folder, name))]
