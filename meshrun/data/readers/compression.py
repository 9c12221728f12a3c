"""Streams a file's bytes, decompressed if its first bytes show compression, whatever its name."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from meshrun.data.readers import archives, limits
from meshrun.errors import UsageError, summarize
from meshrun.io import storage

STANDARD_INPUT = "-"
ENDING = r"\.(?:gz|bz2|xz|zst)"
CHUNK_BYTES = 2**18


def _open_zstd(file: Any) -> Any:
    import pyarrow  # Slow to import, and Python has no zstd of its own before 3.14.

    return pyarrow.CompressedInputStream(file, "zstd")


_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": _open_zstd,
}


def chunks(path: str, may_be_archive: bool = False) -> Iterator[bytes]:
    try:
        with _open(path) as file:
            head = file.peek(16)
            if head.startswith(archives.MAGIC) and not may_be_archive:  # As a workbook is.
                where = "on standard input" if path == STANDARD_INPUT else f"inside {path}"
                raise UsageError(f"A zip archive {where} cannot be read. Unpack it.")
            opener = next((one for magic, one in _OPENERS.items() if re.match(magic, head)), None)
            if opener is None:
                yield from iter(lambda: file.read1(CHUNK_BYTES), b"")
                return
            if path != STANDARD_INPUT:
                _check_start(path, opener)
            yield from _expand(path, file, opener)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UsageError(
            f"Cannot read {path}: {summarize(error).rstrip('.')}. "
            "Check that the file is whole and readable."
        ) from error


def _check_start(path: str, opener: Callable[[Any], Any]) -> None:
    """Expands the file's start without parsing it, so that a bomb is refused at once."""
    with _open(path) as file:
        for _ in _expand(path, file, opener):
            if file.tell() > CHUNK_BYTES:
                return


def _expand(path: str, file: Any, opener: Callable[[Any], Any]) -> Iterator[bytes]:
    stream, size = opener(file), 0
    while chunk := stream.read(CHUNK_BYTES):
        size += len(chunk)
        limits.check_expansion(path, file.tell(), size)
        yield chunk


@contextlib.contextmanager
def _open(path: str) -> Iterator[io.BufferedReader]:
    if path == STANDARD_INPUT:
        # Unbuffered, a read returns what has come so far, and holds no lock as Python exits.
        unbuffered = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
        yield io.BufferedReader(_Counted(unbuffered.read), CHUNK_BYTES)
        return
    if not storage.is_file(path):
        raise UsageError(f"{path} is not a file. Check the path.")
    with storage.open_binary(path) as file, contextlib.ExitStack() as scope:

        def buffered(stream: Any) -> io.BufferedReader:
            # A connection may fail at any read.
            read = stream.read if storage.is_local(path) else storage.reading(path)(stream.read)
            return io.BufferedReader(_Counted(read), CHUNK_BYTES)

        plain = buffered(file)
        is_archive = plain.peek(4).startswith(archives.MAGIC)
        yield buffered(scope.enter_context(archives.open_data(path, file))) if is_archive else plain


@contextlib.contextmanager
def open_seekable(path: str) -> Iterator[Any]:
    """Opens a file of a binary format. One in a zip archive is unpacked to the disk first."""
    if archives.name_of_data(path) == path:
        with storage.open_binary(path) as file:
            yield file
        return
    with tempfile.TemporaryFile() as unpacked:
        with storage.writing(tempfile.gettempdir()):
            unpacked.writelines(chunks(path, may_be_archive=True))
        unpacked.seek(0)
        yield unpacked


class _Counted(io.RawIOBase):
    """A stream that counts the bytes read from it, since a pipe cannot tell its position."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read, self._position = read, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        chunk = self._read(len(buffer))
        buffer[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)
