"""Lets a run outlive whoever was reading its messages, such as a pipe or an ssh connection."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

_READER_IS_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO)  # A closed terminal gives the last.


@contextlib.contextmanager
def dropped_if_unread(stream: TextIO) -> Iterator[None]:
    """For a write. Once the reader is gone, this and all later ones go nowhere."""
    try:
        yield
    except OSError as error:
        if error.errno not in _READER_IS_GONE:
            raise
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def escape_unencodable() -> None:
    """Messages quote data, whose characters a locale may lack."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def outlive_readers() -> None:
    """For the command, so that a library's or a user's own `print` is as harmless as ours."""
    sys.stdout = sys.stdout and _Lenient(sys.stdout)
    sys.stderr = sys.stderr and _Lenient(sys.stderr)


class _Lenient:
    """Results are written to `buffer`, which still fails, so that `predict | head` ends."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with dropped_if_unread(self._stream):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with dropped_if_unread(self._stream):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
