"""Keeps an output from harming an input, a model, or the file that it is to replace."""

import contextlib
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from meshrun.cluster import hosts
from meshrun.data.readers import dataset_folders
from meshrun.data.readers.text_lines import STANDARD_INPUT
from meshrun.errors import UsageError
from meshrun.io import buckets, storage

# Wherever they lie, these are weights, configs and vocabularies.
_OF_ANY_MODEL = re.compile(
    r"model\.ckpt-\d+\..+|pytorch_model.*\.bin|.+\.(data-\d+-of-\d+|index|safetensors|gin|model)"
)
_VOCABULARY = r"(\w+\.)?(tokenizer|byte_tokens)\.json|vocabulary\.json"
# A pattern for the files that mark a kind of folder, and one for the other paths that it owns.
_FOLDERS = (
    (
        r"operative_config\.gin|model\.ckpt-\d+\.(index|orbax)",
        rf"{_VOCABULARY}|checkpoint|\.lock|(meshrun|run|placement)\.json"
        r"|(metrics|validation)\.jsonl|events\.out\..+|model\.ckpt-\d+\.orbax/.+"
        r"|commands/.+|data/(train|eval)-\w{16}\.jsonl",
    ),
    (
        r"(adapter_)?model.*\.safetensors|pytorch_model.*\.bin|tokenizer_config\.json",
        rf"{_VOCABULARY}|README\.md"
        r"|(\w*config|added_tokens|special_tokens_map|meshrun.*|.+\.index)\.json",
    ),
    (r"[0-9a-f]{64}\.bin", r"job\.json"),
    (r"saved_model\.pb", r"fingerprint\.pb|(variables|assets)/.+"),
)
_DEEPEST = 4  # The parts of the longest of those paths, which is Orbax's.
_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/\w+/fd/\d+")


@contextlib.contextmanager
def output_file(path: str) -> Iterator[Any]:
    """Opens an output for bytes. A file, or the target of a link, changes only once it is whole."""
    local = storage.absolute(path.removeprefix("file://"))
    is_there = hosts.is_first() and storage.is_local(local) and os.path.exists(local)
    if is_there and (_DESCRIPTOR.fullmatch(local) or not os.path.isfile(local)):
        # A pipe or a device cannot be replaced, and /dev/stdout may be a log that grows.
        with storage.writing(path), open(local, "ab") as stream:
            yield stream
        return
    with storage.replacing(os.path.realpath(local) if os.path.islink(local) else path) as file:
        if is_there:
            with contextlib.suppress(OSError):  # Some file systems have no permissions.
                shutil.copymode(local, file.name)
        yield file


def protect_models(output: str, folders: Iterable[str] = ()) -> None:
    """Refuses an output that is any model's file, or that one of `folders` has a link to."""
    local = storage.absolute(output.removeprefix("file://"))
    names = {local}
    if storage.is_local(local):
        own = (os.path.join(one, name) for one in folders for name in storage.names_in(one))
        target = _identity(local)
        names |= {os.path.realpath(local), *(path for path in own if _identity(path) == target)}
    if any(map(_is_of_a_model, names)):
        raise UsageError(f"The output {output} would overwrite a model's file. Name another file.")


def _is_of_a_model(path: str) -> bool:
    if _OF_ANY_MODEL.fullmatch(os.path.basename(path)) and storage.is_file(path):
        return True
    parts = path.split("/")
    for depth in range(1, min(_DEEPEST + 1, len(parts))):
        folder, inner = "/".join(parts[:-depth]), "/".join(parts[-depth:])
        for mark, owned in _FOLDERS:
            if re.fullmatch(f"{mark}|{owned}", inner) and any(
                re.fullmatch(mark, name) for name in storage.names_in(folder)
            ):
                return True
    return False


def would_replace(output: str, source: str) -> bool:
    """Whether the output is a file of `source`: a path, a pattern, a folder or standard input."""
    target = _identity(output)
    if source == STANDARD_INPUT:
        return target == _identity_of_standard_input()
    if storage.is_file(source):  # Even if its name looks like a pattern.
        paths = [source]
    elif storage.is_folder(source):
        paths = dataset_folders.own_files(source)
    else:  # A pattern that matches nothing may be another output's name.
        paths = storage.files_matching(source) or [source]
    return target in map(_identity, paths)


def _identity(path: str) -> object:
    """Returns a value that is equal for all paths to one file."""
    path = path.removeprefix("file://")
    if not storage.is_local(path):
        protocol, _, key = path.partition("://")
        return buckets.kind_of(path) or protocol, key.strip("/")
    path = storage.absolute(path)
    try:  # The inode sees through links of both kinds, and a file system that ignores case.
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _identity_of_standard_input() -> object:
    """Returns None unless it comes from a file, since a terminal may well be the output too."""
    try:
        status = os.fstat(sys.stdin.fileno())
    except (AttributeError, OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
