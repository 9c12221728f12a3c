"""A job on disk: job.json, and beside it a file for each module and vocabulary.

Every file is checksummed, and nothing is pickled.
"""

import hashlib
import io
import json
import os
import re
import zipfile
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from meshrun import __version__, upgrades
from meshrun.errors import UsageError, summarize
from meshrun.io import storage
from meshrun.job.spec import Blob, Job

FORMAT_VERSION = 4
MANIFEST = "job.json"
_BLOB_FILE = re.compile(r"[0-9a-f]{64}\.bin")
Value = TypeVar("Value")


def save(job: Job, folder: str) -> None:
    """Replaces any job in the folder. The manifest goes last, so a kill leaves one job whole."""
    files = _files(job)
    for name, content in files.items():
        storage.write(os.path.join(folder, name), content)
    with storage.writing(folder):
        for name in set(filter(_BLOB_FILE.fullmatch, storage.names_in(folder))) - files.keys():
            storage.remove(os.path.join(folder, name))


def check_destination(folder: str) -> None:
    names = storage.names_in(folder)
    is_ours = MANIFEST in names or all(map(_BLOB_FILE.fullmatch, names))
    if storage.is_file(folder) or not is_ours:
        raise UsageError(f"{folder} exists and is no job. Prepare into a new folder.")
    storage.check_writable(folder)


def load(folder: str) -> Job:
    path = os.path.join(folder, MANIFEST)
    if not storage.is_file(path):
        raise UsageError(
            f"{folder} holds no {MANIFEST}. Name a folder that `meshrun prepare` made."
        )
    try:
        version = storage.read_json(path)["format_version"]
        if upgrades.OLDEST_JOB_FORMAT <= version <= FORMAT_VERSION:
            return _from_files(lambda name: storage.read_bytes(os.path.join(folder, name)), Job)
    except storage.UnreadableError:
        raise
    except (ValueError, KeyError, TypeError, msgspec.MsgspecError) as error:
        reason = f"{MANIFEST} lacks {error}" if type(error) is KeyError else summarize(error)
        raise UsageError(
            f"The job {folder} is damaged ({reason.split('. ')[0]}). "
            "Copy all of its files again, or prepare it again."
        ) from error
    raise UsageError(
        f"The job {folder} has format version {version}, and this meshrun reads "
        f"{upgrades.OLDEST_JOB_FORMAT} to {FORMAT_VERSION}. Upgrade meshrun here, or prepare the "
        f"job with version {__version__}."
    )


def pack(value: object) -> bytes:
    """Returns a job, or any part of one, as a single file for the cache."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in _files(value).items():
            archive.writestr(name, data)
    return content.getvalue()


def unpack(content: bytes, kind: type[Value]) -> Value:
    return _from_files(zipfile.ZipFile(io.BytesIO(content)).read, kind)


def _files(value: object) -> dict[str, bytes]:
    files = {}

    def set_aside(blob: Blob) -> str:
        name = f"{_checksum(blob.content)}.bin"
        files[name] = blob.content
        return name

    body = msgspec.to_builtins(value, enc_hook=set_aside)
    manifest = {
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "sha256": _checksum(json.dumps(body).encode()),
        "job": body,
    }
    return files | {MANIFEST: json.dumps(manifest).encode()}


def _from_files(read: Callable[[str], bytes], kind: type[Value]) -> Value:
    def fetch(_kind: type, name: Any) -> Blob:
        content = read(name) if _BLOB_FILE.fullmatch(name) else b""
        if f"{_checksum(content)}.bin" != name:
            raise ValueError(f"{name} does not match its checksum")
        return Blob(content)

    manifest = json.loads(read(MANIFEST))
    # Of the parsed content, so that a tool which rewrites line ends does no harm.
    if _checksum(json.dumps(manifest["job"]).encode()) != manifest["sha256"]:
        raise ValueError(f"{MANIFEST} does not match its checksum")
    return msgspec.convert(
        upgrades.job(manifest["job"], manifest["format_version"]), kind, dec_hook=fetch
    )


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
