"""Turns a file's bytes into text. If they are not UTF-8, chardet names their encoding."""

import codecs
import functools
import itertools
import re
from collections.abc import Callable, Iterator

from meshrun.data.readers import compression
from meshrun.errors import UsageError
from meshrun.io import console

UNDECODED = re.compile("[\udc80-\udcff]")
_COMMONEST = "cp1252"
_SAMPLE_BYTES = 2 * compression.CHUNK_BYTES
# Windows-1252 has these signs where its neighbours have letters, as in "¿ó³æ" for "żółć".
_SIGN_IN_A_WORD = re.compile(r"[^\W\d_][¢-©¯±-³¹¼-¾][^\W\d_]")
# A rarer encoding needs this many different letters beyond ASCII, and this lead in its score.
_ENOUGH_LETTERS, _CLEAR_LEAD = 4, 2
_AS_TABLE = "To read it as a table, give it uncompressed, as a file whose name ends in .parquet"
_NOT_TEXT = {
    "application/x-tar": "a tar archive. Unpack it, and name a file in it",
    "application/zip": "a zip archive, compressed again. Unpack it, and name a file in it",
    "application/vnd.apache.parquet": f"Parquet, not text. {_AS_TABLE}",
}


def text_chunks(path: str, encoding: str | None, note: Callable[[str], None]) -> Iterator[str]:
    """Yields the file's text in pieces. Bytes outside its encoding become surrogate escapes."""
    chunks = compression.chunks(path)
    for number, chunk in enumerate(chunks):
        if number == 0 and chunk.startswith(b"version https://git-lfs"):
            raise UsageError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        if not encoding and chunk.isascii() and (number or b"\0" not in chunk):
            yield chunk.decode()  # It says nothing of the encoding yet.
            continue
        while not (encoding or _is_lines_of_utf8(chunk) or len(chunk) >= _SAMPLE_BYTES):
            if not (more := next(chunks, b"")):
                break
            chunk += more
        guessed = None if encoding else _encoding_of(path, chunk, note)
        texts = _decode(path, itertools.chain([chunk], chunks), encoding or str(guessed))
        yield from (_refuse_mixed(path, one) if guessed == _COMMONEST else one for one in texts)


def _is_lines_of_utf8(sample: bytes) -> bool:
    """Whether the sample needs no more, for which an open pipe would have to wait."""
    is_valid = b"\0" not in sample and sample.decode(errors="replace").encode() == sample
    return is_valid and sample.endswith(b"\n")


def _decode(path: str, chunks: Iterator[bytes], encoding: str) -> Iterator[str]:
    try:
        yield from codecs.iterdecode(chunks, encoding, "surrogateescape")
    except UnicodeError as error:
        raise UsageError(
            f"{path} is not valid {encoding}. Check that it is whole, and name its --encoding."
        ) from error


def _encoding_of(path: str, sample: bytes, note: Callable[[str], None]) -> str:
    text = sample.decode(errors="replace")
    broken, beyond_ascii = text.count("\ufffd"), len(text) - len(text.encode("ascii", "ignore"))
    if b"\0" not in sample and (2 * broken < beyond_ascii or text.encode() == sample):
        return "utf-8"  # With a few broken bytes, whose line the reader names.
    import chardet

    if b"\0" not in sample:  # Lines of plain English would drown those that tell.
        start = max(0, len(re.split(rb"[\x80-\xff]", sample, maxsplit=1)[0]) - 1000)
        sample = b"\n".join(line for line in sample[start:].splitlines() if not line.isascii())
    era = chardet.EncodingEra.MODERN_WEB
    best, *others = chardet.detect_all(
        sample, ignore_threshold=True, encoding_era=era, prefer_superset=True, compat_names=False
    )
    encoding = best["encoding"]
    if encoding is None:
        kind = f"not text but {best['mime_type']}. Save it as CSV, JSON Lines or Parquet"
        raise UsageError(f"{path} is {_NOT_TEXT.get(str(best['mime_type']), kind)}.")
    if encoding.startswith("utf"):
        return encoding
    read = functools.partial(sample.decode, errors="replace")
    text = read(encoding)
    if text == read(_COMMONEST):
        encoding, is_unclear = _COMMONEST, bool(_SIGN_IN_A_WORD.search(text))
    else:
        is_unclear = sum(not letter.isascii() for letter in set(text)) < _ENOUGH_LETTERS or any(
            _CLEAR_LEAD * other["confidence"] > best["confidence"]
            and read(str(other["encoding"])) != text
            for other in others
        )
    if is_unclear:
        rival = "cp1250" if encoding == _COMMONEST else encoding
        raise UsageError(
            f"{path} is not UTF-8, and has too few accents to tell what it is. Save it as UTF-8, "
            f"or name its --encoding, such as {_COMMONEST} or {rival}."
        )
    note(f"{path} is not UTF-8, and is read as {encoding}: {console.quoted(text, 40)}")
    return encoding


def _refuse_mixed(path: str, text: str) -> str:
    """Returns the text, unless it is UTF-8 that was decoded as Windows-1252, as in joined files."""
    if found := re.search("Ã[\xa1-\xbf]|â€[™œ“”]", text):
        raise UsageError(
            f"{path} mixes encodings: most is Windows-1252, and "
            f"{console.quoted(text[max(0, found.start() - 20) : found.end() + 20])} is UTF-8. "
            "Save all of it as UTF-8, or name its --encoding."
        )
    return text
