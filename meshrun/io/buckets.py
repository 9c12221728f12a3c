"""Handles what is particular to buckets: their errors, their rate limit and their existence."""

import contextlib
import errno
import functools
import os
import re
import threading
import time
from collections.abc import Iterator
from typing import Any

import fsspec

from meshrun.errors import UsageError, summarize

# Orbax and jax would otherwise use TensorFlow's client, which has no s3:// and other credentials.
# The first path that either opens settles it for the process, even a local one.
os.environ.setdefault("EPATH_USE_TF", "false")
# gcsfs's default class adds gRPC calls for zonal and hierarchical buckets, which no server on
# loopback answers. Users get the plain class, which is tested, unless they set this to true.
_EXTENDED_GCSFS = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"
os.environ.setdefault(_EXTENDED_GCSFS, "false")

SECONDS_BETWEEN_WRITES = 1.0  # Google Cloud Storage refuses to replace an object more often.
_SIGN_IN = {
    "gs": "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS.",
    "s3": "Run `aws configure`, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
}
_ROLE = {
    "gs": "Give the account the role Storage Object User, and a VM the scope storage-rw.",
    "s3": "Allow the account s3:ListBucket, GetObject, PutObject and DeleteObject.",
}
_CREDENTIAL_CODES = {401, "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken"}
_CREDENTIAL_ERRORS = re.compile(r"\w*(Credentials?\w*|Refresh|Token\w*)Error|ProfileNotFound")
_written_at: dict[str, float] = {}
_writing = threading.Lock()


def kind_of(path: str) -> str | None:
    """Returns "gs" or "s3" for a path in a bucket, and None for any other."""
    protocol, separator, _ = path.partition("://")
    return {"gs": "gs", "gcs": "gs", "s3": "s3", "s3a": "s3"}.get(protocol) if separator else None


def has_unwanted_gcsfs(path: str) -> bool:
    """Whether fsspec would open `path` with gcsfs's extended class, though nobody asked for it.

    gcsfs chooses its class on import, which the user's program may have done before meshrun's.
    """
    if kind_of(path) != "gs" or os.environ.get(_EXTENDED_GCSFS, "").lower() in ("true", "1"):
        return False
    return bool(fsspec.get_filesystem_class("gs").__name__ == "ExtendedGcsFileSystem")


def root_of(path: str) -> str:
    return "/".join(path.split("/")[:3])


@functools.cache
def require(system: Any, root: str) -> None:
    """Checks that the bucket exists. fsspec gives the same error as for a missing object."""
    name = root.partition("://")[2]
    try:
        if kind_of(root) == "gs":
            system.call("GET", "b/{}/o", name, maxResults=1)
        else:
            system.call_s3("list_objects_v2", Bucket=name, MaxKeys=1)
    except FileNotFoundError as error:
        raise UsageError(
            f"The bucket {root} does not exist. Check its name, or create it."
        ) from error
    except Exception as error:
        # An account may be confined to one folder of the bucket.
        if lacks_credentials(error) or not is_denied(error):
            raise


def is_denied(error: BaseException) -> bool:
    is_forbidden = getattr(error, "code", None) == 403 or str(error).startswith("Forbidden")
    return isinstance(error, PermissionError) or is_forbidden


def lacks_credentials(error: BaseException) -> bool:
    response = getattr(error.__cause__, "response", None)
    of_s3 = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    code = of_s3 or getattr(error, "code", None)
    return code in _CREDENTIAL_CODES or bool(_CREDENTIAL_ERRORS.fullmatch(type(error).__name__))


def is_transient(error: BaseException) -> bool:
    """Whether the error is transient, so that a retry could succeed, in a bucket or on a disk."""
    if is_denied(error) or lacks_credentials(error):
        return False
    if isinstance(error, FileNotFoundError):
        return "upload_id=" in str(error)  # A resumable upload was lost, and can start again.
    if type(error) is OSError:
        return error.errno in (errno.EIO, errno.ESTALE, errno.EBUSY, errno.EREMOTEIO)
    if isinstance(error, OSError):
        return isinstance(error, ConnectionError | TimeoutError) or _is_from_client(error)
    code = getattr(error, "code", None)
    if isinstance(code, int):
        return code >= 500 or code in (408, 410, 429)  # 410 is a lost upload too.
    return _is_from_client(error) and not isinstance(error, ValueError)


def _is_from_client(error: BaseException) -> bool:
    clients = ("aiohttp.", "botocore.", "requests.", "fsspec.", "google.api_core.")
    return f"{type(error).__module__}.".startswith(clients)


def explain(path: str, error: BaseException) -> str:
    """Returns the error's cause and its fix, as the end of a message."""
    kind, cause = kind_of(path) or "", summarize(error)[:300].rstrip(".")
    if lacks_credentials(error):
        return f"the credentials are missing or were refused ({cause}). {_SIGN_IN[kind]}"
    if is_denied(error):
        return f"access was denied ({cause}). {_ROLE[kind]} Check the credentials too."
    if is_transient(error):
        return f"{cause}, again and again. Check the connection, and run the command again."
    return f"{cause}. Check the path."


@contextlib.contextmanager
def paced(path: str) -> Iterator[None]:
    """Waits until the object may be written again."""
    with _writing:
        earliest = _written_at.get(path, -SECONDS_BETWEEN_WRITES) + SECONDS_BETWEEN_WRITES
    time.sleep(max(0.0, earliest - time.monotonic()))
    try:
        yield
    finally:
        with _writing:
            now = time.monotonic()
            for old in [p for p, at in _written_at.items() if at < now - SECONDS_BETWEEN_WRITES]:
                del _written_at[old]
            _written_at[path] = now
