"""Turns a file's bytes into text. If they are not UTF-8, chardet names their encoding."""

import codecs
import itertools
import re
from collections.abc import Callable, Iterator

from meshrun import console
from meshrun.data import compression
from meshrun.errors import UsageError

UNDECODED = re.compile("[\udc80-\udcff]")
# On a few words chardet's scores lie close together, and then the commonest encoding is likeliest.
_COMMONEST, _NEAR_TIE = "cp1252", 0.8
_LATIN = ("cp1252", "cp1250", "cp1254", "cp1257")
_AS_TABLE = "To read it as a table, give it uncompressed, as a file whose name ends in .parquet"
_NOT_TEXT = {
    "application/x-tar": "a tar archive. Unpack it, and name a file in it",
    "application/zip": "a zip archive. Unpack it, and name a file in it",
    "application/vnd.apache.parquet": f"Parquet, not text. {_AS_TABLE}",
}


def text_chunks(path: str, encoding: str | None, note: Callable[[str], None]) -> Iterator[str]:
    """Bytes that do not belong to the encoding come as surrogate escapes."""
    chunks = compression.chunks(path)
    for number, chunk in enumerate(chunks):
        if number == 0 and chunk.startswith(b"version https://git-lfs"):
            raise UsageError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        if not encoding and chunk.isascii() and (number or b"\0" not in chunk):
            yield chunk.decode()  # It says nothing of the encoding yet.
            continue
        chunk += next(chunks, b"")
        guessed = None if encoding else _encoding_of(path, chunk, note)
        texts = _decoded(path, itertools.chain([chunk], chunks), encoding or str(guessed))
        yield from (_unmixed(path, text) if guessed == _COMMONEST else text for text in texts)


def _decoded(path: str, chunks: Iterator[bytes], encoding: str) -> Iterator[str]:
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

    first = re.search(rb"[\0\x80-\xff]", sample)
    start = first.start() if first and b"\0" not in sample else 0
    sample = sample[max(0, start - 1000) :]
    # Accents stand alone among plain letters, and another script's letters come in runs.
    among = None if re.search(rb"\0|[\x80-\xff]{3}", sample) else _LATIN
    ranked = chardet.detect_all(
        sample,
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        compat_names=False,
        include_encodings=among,
    )
    best = ranked[0]
    if best["encoding"] is None:
        kind = f"not text but {best['mime_type']}. Save it as CSV, JSON Lines or Parquet"
        raise UsageError(f"{path} is {_NOT_TEXT.get(str(best['mime_type']), kind)}.")
    near = (
        one["encoding"] for one in ranked if one["confidence"] >= _NEAR_TIE * best["confidence"]
    )
    encoding = _COMMONEST if _COMMONEST in near else best["encoding"]
    if not encoding.startswith("utf"):
        words = re.findall(r"[^\0-~]+|[A-Za-z]{0,20}[^\0-~]\w*", sample.decode(encoding, "replace"))
        shown = console.quoted(" ".join(words[:5]), 40)
        note(
            f"{path} is not UTF-8. As {encoding} it has {shown}; if that is wrong, give --encoding."
        )
    return encoding


def _unmixed(path: str, text: str) -> str:
    """Joining two files can put UTF-8 after Windows-1252, which would decode without an error."""
    if found := re.search("Ã[\xa1-\xbf]|â€[™œ“”]", text):
        raise UsageError(
            f"{path} mixes encodings: most is Windows-1252, and "
            f"{console.quoted(text[max(0, found.start() - 20) : found.end() + 20])} is UTF-8. "
            "Save all of it as UTF-8, or name its --encoding."
        )
    return text
