"""Files whose targets lie elsewhere: in a --target_file, or where a teacher wrote them."""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from meshrun.data.readers import dataset_folders, text_lines
from meshrun.data.readers.read_options import ReadOptions
from meshrun.errors import UsageError, blame_input
from meshrun.io import console, storage

Item = TypeVar("Item")
PART_SUFFIX = ".json"  # Each part of a teacher's targets is a list of texts.


def target_files(options: ReadOptions) -> dict[str, list[str]]:
    """Returns the files of targets, by their inputs' absolute path. Several are references."""
    found: dict[str, list[str]] = {}
    for flag, inputs, targets, split in (
        ("train_file", options.train_file, options.target_file, dataset_folders.TRAIN),
        ("eval_file", options.eval_file, options.eval_target_file, dataset_folders.VALIDATION),
    ):
        for path, own in _matched(flag, inputs, targets, split) if targets else ():
            if found.setdefault(path, own) != own:
                raise UsageError(
                    f"{path} is given twice, with different targets. Use a copy of it for one."
                )
    return found


def _matched(
    flag: str, inputs: Sequence[str], targets: Sequence[str], split: str
) -> Iterable[tuple[str, list[str]]]:
    left, right = (
        list(map(storage.absolute, text_lines.expand(one, split))) for one in (inputs, targets)
    )
    if same := set(left) & set(right):
        raise UsageError(f"{same.pop()} is given for both inputs and targets. Name the other side.")
    if len(left) == 1:
        return [(left[0], right)]
    if len(left) != len(right):
        raise UsageError(
            f"Cannot pair {console.counted(len(right), 'file')} of targets with "
            f"{len(left):,} of --{flag}. Give one for each, in their order."
        )
    return [(path, [own]) for path, own in zip(left, right, strict=True)]


def teachers_folders(options: ReadOptions) -> dict[str, str]:
    """Returns the folder of the teacher's targets, by each training file's absolute path."""
    paths = text_lines.expand(options.train_file) if options.teacher_targets else []
    return dict(zip(map(storage.absolute, paths), options.teacher_targets, strict=True))


def parts_in(folder: str) -> list[str]:
    names = (
        name for name in storage.names_in(folder) if name.removesuffix(PART_SUFFIX).isdecimal()
    )
    return [os.path.join(folder, name) for name in sorted(names)]


def teachers_targets(folder: str) -> Iterator[str | None]:
    """Yields a text for each input without a target, or None where the teacher wrote none."""
    for part in parts_in(folder):
        with blame_input(f"{part} is damaged", f"Delete {folder}, and it is written again."):
            texts = list(json.loads(storage.read_bytes(part)))
        yield from texts


def content_id(paths: Sequence[str], options: ReadOptions) -> str:
    """Returns `text_lines.content_id` of the files, each with those of its targets."""
    given, written = target_files(options), teachers_folders(options)
    every = []
    for path in paths:
        folder = written.get(storage.absolute(path))
        every += [
            path,
            *given.get(storage.absolute(path), ()),
            *(parts_in(folder) if folder else ()),
        ]
    return text_lines.content_id(every)


def aligned(
    sides: Sequence[tuple[str, Iterable[Item]]], is_blank: Callable[[Item], bool]
) -> Iterator[tuple[Item, ...]]:
    """Yields the files' lines side by side. Only blank lines may follow the shortest's end."""
    counts = [0] * len(sides)  # Up to each one's last line with text.
    is_even = True
    for number, row in enumerate(itertools.zip_longest(*(lines for _, lines in sides)), 1):
        present = [one for one in row if one is not None]
        for side, item in enumerate(row):
            counts[side] = counts[side] if item is None or is_blank(item) else number
        if len(present) == len(row):
            yield tuple(present)
        else:
            is_even &= all(map(is_blank, present))
    if not is_even:
        sizes = (
            f"{name} has {console.counted(n, 'line')}"
            for (name, _), n in zip(sides, counts, strict=True)
        )
        raise UsageError(f"{', and '.join(sizes)}. Give files with one target for each input.")
