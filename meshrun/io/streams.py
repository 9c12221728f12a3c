"""Lets a run outlive whoever was reading its messages, such as a pipe or an ssh connection."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from meshrun.errors import MeshrunError, summarize

_READER_IS_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO)  # A closed terminal gives the last.


class ReaderGoneError(BaseException):
    """Nobody reads the results any more, as after `predict | head`. Nothing has gone wrong."""


@contextlib.contextmanager
def dropped_if_unread(stream: TextIO) -> Iterator[None]:
    """Ignores a write that fails because the reader is gone, and discards all later ones."""
    try:
        yield
    except OSError as error:
        if error.errno not in _READER_IS_GONE:
            raise
        _discard(stream)


def _discard(stream: Any) -> None:
    """Sends the stream nowhere, so that what it still holds cannot fail again as Python exits."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def escape_unencodable() -> None:
    """Makes stdout escape characters that the locale lacks, since messages quote data."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def outlive_readers() -> None:
    """Makes any `print`, even a library's or a user's, harmless once its reader is gone."""
    sys.stdout = sys.stdout and _MessageStream(sys.stdout)
    sys.stderr = sys.stderr and _MessageStream(sys.stderr)


class _MessageStream:
    """A text stream that drops what nobody reads. Results are written to its `buffer`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.buffer = _ResultStream(stream.buffer)

    def write(self, text: str) -> int:
        with dropped_if_unread(self._stream):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with dropped_if_unread(self._stream):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _ResultStream:
    """Ends the command when a write fails, since its results would be lost."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def write(self, content: bytes) -> int:
        with self._stop_on_failure():
            return int(self._buffer.write(content))

    def flush(self) -> None:
        with self._stop_on_failure():
            self._buffer.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._buffer, name)

    @contextlib.contextmanager
    def _stop_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            _discard(self._buffer)
            if isinstance(error, ConnectionError):
                raise ReaderGoneError from error
            raise MeshrunError(
                f"Cannot write the results: {summarize(error)}. Check where the output goes."
            ) from error
