"""File access through `tf.io.gfile`, so that gs:// works wherever a local path does."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from typing import Any

from meshrun import hosts
from meshrun.compat import tf
from meshrun.errors import MeshrunError, UsageError, summarize

gfile = tf.io.gfile
PARTIAL = ".partial-"


def is_local(path: str) -> bool:
    return "://" not in path


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path)) if is_local(path) else path


def is_file(path: str) -> bool:
    return bool(gfile.exists(path)) and not gfile.isdir(path)


def names_in(folder: str) -> list[str]:
    """The names in a folder; none if it does not exist."""
    try:
        return sorted(name.rstrip("/") for name in gfile.listdir(folder))
    except tf.errors.NotFoundError:
        return []
    except tf.errors.OpError as error:
        raise UsageError(f"Cannot list {folder}: {summarize(error)}.") from error


def read_bytes(path: str) -> bytes:
    try:
        with gfile.GFile(path, "rb") as file:
            return bytes(file.read())
    except tf.errors.NotFoundError as error:
        raise UsageError(f"{path} does not exist. Check the path.") from error
    except tf.errors.OpError as error:
        raise UsageError(f"Cannot read {path}: {summarize(error)}.") from error


def read_json(path: str) -> dict[str, Any]:
    try:
        content = json.loads(read_bytes(path))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not valid JSON ({error}). Mend or replace it.") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} should hold a JSON object. Mend or replace it.")
    return content


@contextlib.contextmanager
def writing(what: str) -> Iterator[None]:
    """Turns a full disk or a missing permission into one message."""
    try:
        yield
    except (tf.errors.OpError, OSError) as error:
        raise MeshrunError(
            f"Cannot write {what}: {summarize(error)}. Check free space and permissions."
        ) from error


@contextlib.contextmanager
def replacing(path: str) -> Iterator[Any]:
    """A binary file that takes the place of `path` only once it is complete.

    With several hosts, only the first writes.
    """
    if not hosts.is_first():
        with open(os.devnull, "wb") as nowhere:
            yield nowhere
        return
    folder = os.path.dirname(path)
    partial = os.path.join(folder, f"{PARTIAL}{uuid.uuid4().hex}")
    try:
        with writing(path):
            if folder:
                gfile.makedirs(folder)
            with gfile.GFile(partial, "wb") as file:
                file.write(b"")  # GFile creates nothing until the first write.
                yield file
            gfile.rename(partial, path, overwrite=True)
    finally:
        with contextlib.suppress(tf.errors.OpError):
            gfile.remove(partial)


def write(path: str, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_json(path: str, content: object) -> None:
    write(path, json.dumps(content, indent=2) + "\n")


def flush_to_disk(path: str) -> None:
    """So that a power cut cannot leave a renamed file empty."""
    if is_local(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError) if os.path.isdir(path) else contextlib.nullcontext():
                os.fsync(descriptor)  # Some file systems cannot sync a folder.
        finally:
            os.close(descriptor)
