"""File access through fsspec, so that gs://, s3:// and hf:// work wherever a local path does."""

import contextlib
import errno
import functools
import hashlib
import json
import os
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import fsspec

from meshrun.cluster import hosts
from meshrun.errors import MeshrunError, UsageError, summarize
from meshrun.io import buckets
from meshrun.io.observations import observed

PARTIAL = ".partial-"
RETRY_PAUSES = (1.0, 4.0)  # In seconds. A bucket's client has tried several times by then.
_REQUESTS_AT_ONCE = 16
_HUB = "hf://"
Answer = TypeVar("Answer")


class MissingFileError(UsageError):
    """The file is known not to exist."""


class UnreadableError(UsageError):
    """The file could not be reached, which says nothing of its content."""


def is_local(path: str) -> bool:
    return "://" not in path


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path)) if is_local(path) else path


def _file_system(path: str) -> Any:
    try:
        # Other processes write to a model directory too, so no listing may be remembered.
        if buckets.has_unwanted_gcsfs(path):
            from gcsfs.core import GCSFileSystem

            return GCSFileSystem(use_listings_cache=False)
        protocol = "file" if is_local(path) else path.partition("://")[0]
        return fsspec.filesystem(protocol, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot open {path}: {summarize(error)}.") from error


def retried(request: Callable[[], Answer]) -> Answer:
    for pause in RETRY_PAUSES:
        try:
            return request()
        except Exception as error:
            if not buckets.may_pass(error):
                raise
        time.sleep(pause)
    return request()


def _ask(path: str, method: str, *arguments: Any, **named: Any) -> Any:
    with reading(path):
        return retried(lambda: getattr(_file_system(path), method)(path, *arguments, **named))


def _type_of(path: str) -> str | None:
    """fsspec's `isfile` answers no after any error, and a run would then start over."""
    if is_local(path):
        path = absolute(path)
        return "file" if os.path.isfile(path) else "directory" if os.path.isdir(path) else None
    if not buckets.kind_of(path):
        with _asking_hub(path):
            system = _file_system(path)
            return "file" if system.isfile(path) else "directory" if system.isdir(path) else None
    with reading(path):
        retried(lambda: buckets.require(_file_system(path), buckets.root_of(path)))
    if path.rstrip("/") == buckets.root_of(path):
        return "directory"
    with contextlib.suppress(MissingFileError):
        return str(_ask(path, "info")["type"])
    return None


@observed
def is_file(path: str) -> bool:
    return _type_of(path) == "file"


@observed
def is_folder(path: str) -> bool:
    return _type_of(path) == "directory"


def exists(path: str) -> bool:
    return is_file(path) or is_folder(path)


@observed
def names_in(folder: str) -> list[str]:
    """The names in a folder; none if it does not exist."""
    if not is_folder(folder):
        return []
    try:
        paths = _ask(folder, "ls", detail=False)
    except MissingFileError:
        return []
    # A bucket may list a placeholder for the folder itself.
    own = _file_system(folder)._strip_protocol(folder).rstrip("/")
    return sorted(os.path.basename(p.rstrip("/")) for p in paths if p.rstrip("/") != own)


def names_starting(folder: str, start: str) -> list[str]:
    """Those of `names_in`. A bucket lists no others, however many it holds."""
    if not buckets.kind_of(folder):
        return [name for name in names_in(folder) if name.startswith(start)]
    own = _file_system(folder)._strip_protocol(folder).rstrip("/") + "/"
    names = {path.removeprefix(own).split("/")[0] for path in _ask(folder, "find", prefix=start)}
    return sorted(name for name in names if name.startswith(start))


def holds_objects(path: str) -> bool:
    """Whether a path in a bucket is an object, or has any below it.

    A hierarchical bucket keeps a folder after its last object has gone.
    """
    kind = _type_of(path)
    return kind == "file" or (kind == "directory" and bool(_ask(path, "find")))


@observed
def files_matching(pattern: str) -> list[str]:
    system = _file_system(pattern)
    found = _ask(pattern, "glob")
    if not is_local(pattern):
        found = map(system.unstrip_protocol, found)
    elif not os.path.isabs(os.path.expanduser(pattern)):
        found = map(os.path.relpath, found)
    return sorted(filter(is_file, found))


def open_binary(path: str) -> Any:
    return _ask(path, "open", "rb")


def size_of(path: str) -> int:
    return int(_ask(path, "size"))


@observed
def read_bytes(path: str) -> bytes:
    return bytes(_ask(path, "cat_file"))


def read_range(path: str, start: int, size: int) -> bytes:
    """Shorter than `size` where the file ends first."""
    return bytes(_ask(path, "cat_file", start=start, end=start + size))


def is_blank(path: str) -> bool:
    """A power cut can leave a small file empty, or full of zeros."""
    return not read_bytes(path).strip(b"\0")


def read_json(path: str) -> dict[str, Any]:
    try:
        content = json.loads(read_bytes(path))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not valid JSON ({error}). Mend or replace it.") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} should hold a JSON object. Mend or replace it.")
    return content


@observed
def digest(path: str) -> bytes:
    """The SHA-256 of a file of any size. A process reads each version of a file once for it."""
    with reading(path):
        info = _ask(path, "info")
        if path.startswith(_HUB) and info.get("lfs"):  # The Hub lists it, which saves a download.
            return bytes.fromhex(info["lfs"]["sha256"])
        return _digest_of_version(path, str(info))


@functools.cache
def _digest_of_version(path: str, _version: str) -> bytes:
    sha256 = hashlib.sha256()
    with open_binary(path) as file:
        while chunk := file.read(2**22):
            sha256.update(chunk)
    return sha256.digest()


def download(path: str, local_path: str) -> None:
    """A file, or a folder with all that is in it."""
    if not is_folder(path):
        _ask(path, "get_file", local_path)
        return
    os.makedirs(local_path, exist_ok=True)
    for name in names_in(path):
        download(os.path.join(path, name), os.path.join(local_path, name))


def local_copy(path: str, owner: object) -> str:
    """Returns a local path with this content. A download is deleted when `owner` is collected."""
    if is_local(path):
        return absolute(path)
    folder = tempfile.mkdtemp(prefix="meshrun-")
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    download(path, copy := os.path.join(folder, os.path.basename(path)))
    return copy


@contextlib.contextmanager
def _asking_hub(path: str) -> Iterator[None]:
    """The Hub's client has errors of its own for a bad name, a refusal and a lost connection."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MeshrunError) or not path.startswith(_HUB):
            raise
        raise UsageError(
            f"The Hugging Face hub did not supply {path} ({summarize(error)[:200].rstrip('.')}). "
            "Check the connection and the path, which reads hf://datasets/OWNER/NAME/FILE. "
            "Private or gated data needs `hf auth login`."
        ) from error


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Turns a missing file or a failed connection into one message."""
    try:
        with _asking_hub(path):
            yield
    except FileNotFoundError as error:
        raise MissingFileError(f"{path} does not exist. Check the path.") from error
    except Exception as error:
        if not _is_of_storage(path, error):
            raise
        cause = buckets.explained(path, error) if buckets.kind_of(path) else f"{summarize(error)}."
        raise UnreadableError(f"Cannot read {path}: {cause}") from error


@contextlib.contextmanager
def writing(path: str, what: str = "") -> Iterator[None]:
    """Turns a full disk, a missing permission or a failed connection into one message."""
    try:
        yield
    except Exception as error:
        if not _is_of_storage(path, error):
            raise
        raise MeshrunError(f"Cannot write {what or path}: {_why_unwritten(path, error)}") from error


def as_os_error(error: Exception) -> OSError:
    """For TensorFlow and TensorStore, which report a full disk as text."""
    if os.strerror(errno.ENOSPC) in str(error):
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return OSError(summarize(error))


def _is_of_storage(path: str, error: Exception) -> bool:
    """A bucket's client raises errors of many libraries."""
    is_clients = buckets.may_pass(error) or buckets.lacks_credentials(error)
    libraries = ("gcsfs", "botocore", "google.auth", "google.api_core")
    is_clients |= type(error).__module__.startswith(libraries)
    return isinstance(error, OSError) or (bool(buckets.kind_of(path)) and is_clients)


def _why_unwritten(path: str, error: Exception) -> str:
    number = getattr(error, "errno", None)
    if number in (errno.ENOSPC, errno.EDQUOT):
        staged = "" if is_local(path) else f" in {tempfile.gettempdir()}, or set TMPDIR"
        return f"{summarize(error)}. Free some space{staged}."
    if buckets.kind_of(path):
        return buckets.explained(path, error)
    if number in (errno.EACCES, errno.EPERM, errno.EROFS):
        return f"{summarize(error)}. Check the permissions, or name another place."
    return f"{summarize(error)}. Check the path, the permissions and the free space."


def check_writable(folder: str) -> None:
    """So that a bucket refuses before the work is done, and not when its result is uploaded."""
    if buckets.kind_of(folder) and hosts.is_first():
        probe = os.path.join(folder, f"{PARTIAL}{uuid.uuid4().hex}")
        is_file(probe)  # For its message about a missing bucket.
        try:
            with writing(folder):
                retried(lambda: _file_system(probe).pipe_file(probe, b""))
        except MeshrunError as error:
            raise UsageError(str(error)) from error
        with contextlib.suppress(MeshrunError), writing(folder):  # Deleting is another permission.
            remove(probe)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[Any]:
    """A binary file that takes the place of `path` only once it is complete.

    With several hosts, only the first writes.
    """
    if not hosts.is_first():
        with open(os.devnull, "wb") as nowhere:
            yield nowhere
        return
    folder = os.path.dirname(absolute(path)) if is_local(path) else tempfile.gettempdir()
    partial = os.path.join(folder, f"{PARTIAL}{uuid.uuid4().hex}")
    try:
        with writing(path):
            os.makedirs(folder, exist_ok=True)
            with open(partial, "wb") as file:
                yield file
            move_durably(partial, path)
    finally:
        with contextlib.suppress(OSError):
            os.remove(partial)


def write(path: str, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_json(path: str, content: object) -> None:
    write(path, json.dumps(content, indent=2) + "\n")


def create(path: str, content: bytes) -> bool:
    """Writes a small file only if there is none. Of several callers at once, one gets True."""
    with writing(path), contextlib.suppress(FileExistsError):
        make_folder(os.path.dirname(path))
        _put(path, lambda: _file_system(path).pipe_file(path, content, mode="create"))
    # The content decides, since a request that is sent again finds its own object.
    return read_bytes(path) == content


def append(path: str, content: bytes) -> None:
    """To a local file. An object in a bucket can only be replaced."""
    with writing(path), open(absolute(path), "ab") as file:
        file.write(content)


def make_folder(path: str) -> None:
    if is_local(path):  # A bucket has no folders, and fsspec would try to create the bucket.
        os.makedirs(absolute(path), exist_ok=True)


def move(source: str, destination: str) -> None:
    """Moves a file or a folder within a file system, or from the local one to any other."""
    system = _file_system(destination)
    if is_local(destination):
        os.replace(absolute(source), absolute(destination))
    elif is_folder(source):
        for name in names_in(source):
            move(os.path.join(source, name), os.path.join(destination, name))
    elif is_local(source):
        upload(source, destination)
        remove(source)
    else:
        _put(destination, lambda: system.cp_file(source, destination))
        remove(source)


def move_durably(source: str, destination: str) -> None:
    """From a local path. A power cut then leaves the old content or the new, never nothing."""
    if is_local(destination):
        flush_to_disk(source)
    move(source, destination)
    if is_local(destination):
        _sync(os.path.dirname(absolute(destination)))


def upload(local_path: str, path: str) -> None:
    _put(path, lambda: _file_system(path).put_file(local_path, path))


def put(path: str, content: bytes) -> None:
    """An object in a bucket, from any host."""
    _put(path, lambda: _file_system(path).pipe_file(path, content))


def _put(path: str, request: Callable[[], object]) -> None:
    def once() -> None:
        with buckets.paced(path) if buckets.kind_of(path) else contextlib.nullcontext():
            request()

    retried(once)


def remove(path: str) -> None:
    """Removes a file, or a folder with all that is in it. One that has gone is no error."""
    if is_local(path):
        with contextlib.suppress(FileNotFoundError):
            _file_system(path).rm(path, recursive=True)
        return
    system = _file_system(path)

    def remove_one(file: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            retried(lambda: system.rm_file(file))

    # A bucket's `rm` would take the path for a pattern.
    at_once(remove_one, [path] if is_file(path) else retried(lambda: system.find(path)))


def at_once(request: Callable[[str], Answer], paths: Sequence[str]) -> list[Answer]:
    """For many small requests, whose time in a bucket is all waiting."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(request, paths))


def flush_to_disk(path: str) -> None:
    """A local file, or a folder with all that is in it."""
    if is_local(path):
        for name in names_in(path):
            flush_to_disk(os.path.join(path, name))
        _sync(absolute(path))


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (os.path.isdir(path) or error.errno == errno.EINVAL):  # Not all can be synced.
            raise
    finally:
        os.close(descriptor)
