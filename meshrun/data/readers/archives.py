"""Opens the one data file in a zip archive."""

import contextlib
import posixpath
import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from meshrun.data.readers import limits
from meshrun.errors import UsageError, summarize
from meshrun.io import console, storage

MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
# What archivers, operating systems and publishers put beside the data.
_NOT_DATA = re.compile(
    r"(.*/)?(__MACOSX/.*|\.[^/]*|thumbs\.db|desktop\.ini|[^/]*\.(md|pdf|rtf)"
    r"|(readme|licen[cs]e|copying|notice|citation)[^/]*|)",
    re.IGNORECASE,
)


def name_of_data(path: str) -> str:
    """Returns the path or, for an archive, its data file's name, which shows the format."""
    if path.lower().endswith(".zip") and storage.is_file(path):
        # Reading it will name any problem.
        with (
            contextlib.suppress(UsageError),
            storage.open_binary(path) as file,
            open_archive(path, file) as archive,
        ):
            return posixpath.basename(_data_file(path, archive).filename)
    return path


@contextlib.contextmanager
def open_data(path: str, file: Any) -> Iterator[IO[bytes]]:
    with open_archive(path, file) as archive, archive.open(_data_file(path, archive)) as member:
        yield member


@contextlib.contextmanager
def open_archive(path: str, file: Any) -> Iterator[zipfile.ZipFile]:
    """Opens the archive, and turns its damage, now or while it is read, into one message."""
    try:
        with zipfile.ZipFile(file) as archive:
            # zipfile reads no more of a member than its stated size.
            expanded = sum(member.file_size for member in archive.infolist())
            limits.check_expansion(path, storage.size_of(path), expanded)
            yield archive
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise UsageError(
            f"Cannot read {path} as a zip archive: {summarize(error).rstrip('.')}. Check that the "
            "file is whole, or unpack it."
        ) from error


def _data_file(path: str, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    names = archive.namelist()
    if {"[Content_Types].xml", "mimetype"}.intersection(names):
        raise UsageError(f"{path} is an office document. If it is a workbook, save it as .xlsx.")
    found = [one for one in archive.infolist() if not _NOT_DATA.fullmatch(one.filename)]
    if len(found) != 1:
        held = console.listed([one.filename for one in found] or names) or "nothing"
        raise UsageError(
            f"{path} holds {console.counted(len(found), 'data file')} ({held}), and only an "
            "archive of one is read. Unpack it, and name the files that you want."
        )
    if found[0].flag_bits & 1:
        raise UsageError(f"{path} is encrypted. Unpack it with its password.")
    return found[0]
