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
Result = TypeVar("Result")


class MissingFileError(UsageError):
    """The file is known not to exist."""


class UnreadableError(UsageError):
    """The file could not be reached. Its content may well be intact."""


def is_local(path: str) -> bool:
    return "://" not in path


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path)) if is_local(path) else path


def _file_system(path: str) -> Any:
    try:
        # Other processes write to a model directory too, so listings must not be cached.
        if buckets.has_unwanted_gcsfs(path):
            from gcsfs.core import GCSFileSystem

            return GCSFileSystem(use_listings_cache=False)
        protocol = "file" if is_local(path) else path.partition("://")[0]
        return fsspec.filesystem(protocol, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot open {path}: {summarize(error)}.") from error


def retry(request: Callable[[], Result]) -> Result:
    """Returns the request's result, and tries again after a transient error.

    The clients' own retries cover neither disks, TensorStore's reads nor a lost resumable upload.
    """
    for pause in RETRY_PAUSES:
        try:
            return request()
        except Exception as error:
            if not buckets.is_transient(error):
                raise
        time.sleep(pause)
    return request()


def _request(path: str, method: str, *arguments: Any, **named: Any) -> Any:
    with reading(path):
        return retry(lambda: getattr(_file_system(path), method)(path, *arguments, **named))


def _type_of(path: str) -> str | None:
    """Returns "file", "directory" or None. fsspec's `isfile` would take any error for absence."""
    if is_local(path):
        path = absolute(path)
        return "file" if os.path.isfile(path) else "directory" if os.path.isdir(path) else None
    if not buckets.kind_of(path):
        with _explain_hub_errors(path):
            system = _file_system(path)
            return "file" if system.isfile(path) else "directory" if system.isdir(path) else None
    with reading(path):
        retry(lambda: buckets.require(_file_system(path), buckets.root_of(path)))
    if path.rstrip("/") == buckets.root_of(path):
        return "directory"
    with contextlib.suppress(MissingFileError):
        return str(_request(path, "info")["type"])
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
    """Returns the names in a folder, or none if it does not exist."""
    if not is_folder(folder):
        return []
    try:
        paths = _request(folder, "ls", detail=False)
    except MissingFileError:
        return []
    # A bucket may list a placeholder for the folder itself.
    own = _file_system(folder)._strip_protocol(folder).rstrip("/")
    return sorted(os.path.basename(p.rstrip("/")) for p in paths if p.rstrip("/") != own)


def names_starting(folder: str, start: str) -> list[str]:
    """Returns a folder's names with this prefix. In a bucket, only those are listed."""
    if not buckets.kind_of(folder):
        return [name for name in names_in(folder) if name.startswith(start)]
    own = _file_system(folder)._strip_protocol(folder).rstrip("/") + "/"
    names = {p.removeprefix(own).split("/")[0] for p in _request(folder, "find", prefix=start)}
    return sorted(name for name in names if name.startswith(start))


def holds_objects(path: str) -> bool:
    """Whether a path in a bucket is an object or has any below it. An empty folder has none."""
    kind = _type_of(path)
    return kind == "file" or (kind == "directory" and bool(_request(path, "find")))


@observed
def files_matching(pattern: str) -> list[str]:
    system = _file_system(pattern)
    found = _request(pattern, "glob")
    if not is_local(pattern):
        found = map(system.unstrip_protocol, found)
    elif not os.path.isabs(os.path.expanduser(pattern)):
        found = map(os.path.relpath, found)
    return sorted(filter(is_file, found))


def open_binary(path: str) -> Any:
    return _request(path, "open", "rb")


def size_of(path: str) -> int:
    return int(_request(path, "size"))


@observed
def read_bytes(path: str) -> bytes:
    return bytes(_request(path, "cat_file"))


def read_range(path: str, start: int, size: int) -> bytes:
    """Returns `size` bytes from `start`, or fewer if the file ends first."""
    return bytes(_request(path, "cat_file", start=start, end=start + size))


def is_blank(path: str) -> bool:
    """Whether a file is empty or all zeros, as a power cut can leave a small one."""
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
    """Returns the SHA-256 of a file of any size. A process reads each version of it once."""
    with reading(path):
        info = _request(path, "info")
        if path.startswith(_HUB) and info.get("lfs"):  # The Hub lists it, which saves a download.
            return bytes.fromhex(info["lfs"]["sha256"])
        return _digest_of_version(path, str(info))


@functools.cache
def _digest_of_version(path: str, _version: str) -> bytes:
    with open_binary(path) as file:
        return hashlib.file_digest(file, "sha256").digest()


def download(path: str, local_path: str) -> None:
    """Copies a file, or a whole folder, to a local path."""
    if not is_folder(path):
        _request(path, "get_file", local_path)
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
def _explain_hub_errors(path: str) -> Iterator[None]:
    """Turns the Hub client's errors for a bad name, a refusal or an outage into one message."""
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
        with _explain_hub_errors(path):
            yield
    except FileNotFoundError as error:
        raise MissingFileError(f"{path} does not exist. Check the path.") from error
    except Exception as error:
        if not _is_storage_error(path, error):
            raise
        cause = buckets.explain(path, error) if buckets.kind_of(path) else f"{summarize(error)}."
        raise UnreadableError(f"Cannot read {path}: {cause}") from error


@contextlib.contextmanager
def writing(path: str, what: str = "") -> Iterator[None]:
    """Turns a full disk, a missing permission or a failed connection into one message."""
    try:
        yield
    except Exception as error:
        if not _is_storage_error(path, error):
            raise
        raise MeshrunError(f"Cannot write {what or path}: {_write_failure(path, error)}") from error


def as_os_error(error: Exception) -> OSError:
    """Returns an OSError for TensorFlow's or TensorStore's error, which has no error number."""
    if os.strerror(errno.ENOSPC) in str(error):
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return OSError(summarize(error))


def _is_storage_error(path: str, error: Exception) -> bool:
    """Whether the error came from a disk, or from any library in a bucket's client."""
    is_client = buckets.is_transient(error) or buckets.lacks_credentials(error)
    libraries = ("gcsfs", "botocore", "google.auth", "google.api_core")
    is_client |= type(error).__module__.startswith(libraries)
    return isinstance(error, OSError) or (bool(buckets.kind_of(path)) and is_client)


def _write_failure(path: str, error: Exception) -> str:
    number = getattr(error, "errno", None)
    if number in (errno.ENOSPC, errno.EDQUOT):
        staged = "" if is_local(path) else f" in {tempfile.gettempdir()}, or set TMPDIR"
        return f"{summarize(error)}. Free some space{staged}."
    if buckets.kind_of(path):
        return buckets.explain(path, error)
    if number in (errno.EACCES, errno.EPERM, errno.EROFS):
        return f"{summarize(error)}. Check the permissions, or name another place."
    return f"{summarize(error)}. Check the path, the permissions and the free space."


def check_writable(folder: str) -> None:
    """Checks that a bucket accepts writes, so that it refuses before the work is done."""
    if buckets.kind_of(folder) and hosts.is_first():
        probe = os.path.join(folder, f"{PARTIAL}{uuid.uuid4().hex}")
        is_file(probe)  # For its message about a missing bucket.
        try:
            with writing(folder):
                retry(lambda: _file_system(probe).pipe_file(probe, b""))
        except MeshrunError as error:
            raise UsageError(str(error)) from error
        with contextlib.suppress(MeshrunError), writing(folder):  # Deleting is another permission.
            remove(probe)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[Any]:
    """Yields a binary file that replaces `path` once it is complete. Only host 0 writes it."""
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
        _write_paced(path, "pipe_file", path, content, mode="create")
    # The content decides, since a request that is sent again finds its own object.
    return read_bytes(path) == content


def append(path: str, content: bytes) -> None:
    """Appends to a local file. An object in a bucket can only be replaced."""
    with writing(path), open(absolute(path), "ab") as file:
        file.write(content)


def make_folder(path: str) -> None:
    if is_local(path):  # A bucket has no folders, and fsspec would try to create the bucket.
        os.makedirs(absolute(path), exist_ok=True)


@contextlib.contextmanager
def staged_folder(folder: str) -> Iterator[str]:
    """Yields a local folder for a library to write in, whose files end up in `folder`."""
    with writing(folder), tempfile.TemporaryDirectory() as staging:
        if is_local(folder):
            os.makedirs(folder, exist_ok=True)
        yield folder if is_local(folder) else staging
        if not is_local(folder):
            move(staging, folder)


def move(source: str, destination: str) -> None:
    """Moves a file or a folder within a file system, or from the local one to any other."""
    if is_local(destination):
        os.replace(absolute(source), absolute(destination))
    elif is_folder(source):
        for name in names_in(source):
            move(os.path.join(source, name), os.path.join(destination, name))
    else:
        method = "put_file" if is_local(source) else "cp_file"
        _write_paced(destination, method, source, destination)
        remove(source)


def move_durably(source: str, destination: str) -> None:
    """Moves a local file so that a power cut leaves either the old content or the new."""
    if is_local(destination):
        flush_to_disk(source)
    move(source, destination)
    if is_local(destination):
        _sync(os.path.dirname(absolute(destination)))


def upload(local_path: str, path: str) -> None:
    _write_paced(path, "put_file", local_path, path)


def put(path: str, content: bytes) -> None:
    """Writes an object to a bucket from any host, where `write` does so only from the first."""
    _write_paced(path, "pipe_file", path, content)


def _write_paced(path: str, method: str, *arguments: Any, **named: Any) -> None:
    def once() -> None:
        with buckets.paced(path) if buckets.kind_of(path) else contextlib.nullcontext():
            getattr(_file_system(path), method)(*arguments, **named)

    retry(once)


def remove(path: str) -> None:
    """Removes a file, or a folder with all that is in it. One that has gone is no error."""
    if is_local(path):
        with contextlib.suppress(FileNotFoundError):
            _file_system(path).rm(path, recursive=True)
        return
    system = _file_system(path)

    def remove_one(file: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            retry(lambda: system.rm_file(file))

    # A bucket's `rm` would take the path for a pattern.
    in_parallel(remove_one, [path] if is_file(path) else retry(lambda: system.find(path)))


def in_parallel(request: Callable[[str], Result], paths: Sequence[str]) -> list[Result]:
    """Returns the results of many small requests, made in parallel to hide a bucket's latency."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(request, paths))


def flush_to_disk(path: str) -> None:
    """Syncs a local file, or a whole folder, to the disk."""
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
