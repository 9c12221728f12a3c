"""Files tokenized once, then read back in blocks, so memory does not depend on their size.

The cache file holds the blocks, an index of (offset, size, checksum) per block, a JSON
summary, and a footer with the sizes and checksum of those two.
"""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import struct
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from tqdm import tqdm

from meshrun import cache, console, hosts, storage
from meshrun.data import pairs, tables, text_lines
from meshrun.data.vocabulary import Vocabulary
from meshrun.errors import MeshrunError, UsageError

BLOCK_EXAMPLES = 64
_CHUNK_CHARACTERS = 2**20
_FOOTER = struct.Struct("<QQI")


@dataclasses.dataclass(frozen=True)
class Examples:
    """Token ids without EOS, example after example and feature after feature."""

    lengths: np.ndarray  # [examples, features]
    tokens: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        flat = self.lengths.ravel()
        return (np.cumsum(flat) - flat).reshape(self.lengths.shape)

    @classmethod
    def of(cls, examples: Sequence[Sequence[Sequence[int] | np.ndarray]]) -> "Examples":
        lengths = np.array([[len(ids) for ids in example] for example in examples], np.int32)
        ids = itertools.chain.from_iterable(itertools.chain.from_iterable(examples))
        return cls(lengths, np.fromiter(ids, np.int32, int(lengths.sum())))


class TokenStore:
    def __init__(
        self, paths: Sequence[str], vocabularies: Sequence[Vocabulary], options: pairs.ReadOptions
    ) -> None:
        """With two vocabularies the files hold pairs; with one, plain text."""
        self.features = len(vocabularies)
        self.content_id = text_lines.content_id(paths)
        recipe = [
            self.content_id,
            paths,
            options,
            hosts.share(),
            *(words.identity for words in vocabularies),
        ]
        for reader in (pairs, tables, text_lines):  # A mended reader must read again.
            recipe.append(Path(str(reader.__file__)).read_bytes())
        self._path = cache.folder("tokens") / hashlib.sha256(ascii(recipe).encode()).hexdigest()
        if not self._open():
            _tokenize(paths, vocabularies, options, self._path)
            cache.trim("tokens", keep=self._path)
            if not self._open():
                raise MeshrunError(f"Cannot read back {self._path}. Set MESHRUN_CACHE_DIR.")

    @property
    def block_count(self) -> int:
        return len(self._index)

    def read(self, blocks: Sequence[int]) -> Examples:
        lengths, tokens = [], []
        for offset, size, checksum in self._index[blocks].tolist():
            content = os.pread(self._file.fileno(), size, offset)
            if zlib.crc32(content) != checksum:
                self._path.unlink(missing_ok=True)
                raise MeshrunError(
                    f"The cache file {self._path} was damaged and is gone. Run again."
                )
            words = np.frombuffer(content, np.int32)
            end = 1 + words[0] * self.features
            lengths.append(words[1:end].reshape(-1, self.features))
            tokens.append(words[end:])
        return Examples(np.concatenate(lengths), np.concatenate(tokens))

    def close(self) -> None:
        self._file.close()

    def _open(self) -> bool:
        with contextlib.ExitStack() as on_failure, contextlib.suppress(OSError, ValueError):
            file = on_failure.enter_context(self._path.open("rb"))
            file.seek(-_FOOTER.size, os.SEEK_END)
            index_size, summary_size, checksum = _FOOTER.unpack(file.read())
            file.seek(-_FOOTER.size - index_size - summary_size, os.SEEK_END)
            tail = file.read(index_size + summary_size)
            if zlib.crc32(tail) == checksum:
                self._index = np.frombuffer(tail[:index_size], np.int64).reshape(-1, 3)
                self.summary: dict[str, Any] = json.loads(tail[index_size:])
                self._file = file
                self._path.touch()
                on_failure.pop_all()
                return True
        return False


def _tokenize(
    paths: Sequence[str],
    vocabularies: Sequence[Vocabulary],
    options: pairs.ReadOptions,
    destination: Path,
) -> None:
    reader = pairs.ExampleReader(options)
    read = reader.pairs if len(vocabularies) == 2 else reader.texts
    with (
        storage.writing(f"the token cache in {destination.parent}"),
        tempfile.NamedTemporaryFile(dir=destination.parent) as file,
        tqdm(desc="tokenizing", unit=" examples", delay=2, disable=None, leave=False) as progress,
    ):
        writer = _Writer(file, vocabularies)
        examples = itertools.chain.from_iterable(map(read, paths))
        for chunk in _chunks(
            itertools.islice(examples, hosts.share().index, None, hosts.share().count)
        ):
            writer.add(chunk)
            progress.update(len(chunk))
        if not writer.examples:
            skipped = f" {reader.notes[-1]}" if reader.skipped else ""
            raise UsageError(f"No examples in {console.listed(paths)}.{skipped} Check the file.")
        writer.finish(reader.notes, reader.skipped)
        destination.unlink(missing_ok=True)
        with contextlib.suppress(FileExistsError):  # Another run got there first.
            os.link(file.name, destination)


def _chunks(examples: Iterator[tuple[str, ...]]) -> Iterator[list[tuple[str, ...]]]:
    chunk: list[tuple[str, ...]] = []
    characters = 0
    for example in examples:
        chunk.append(example)
        characters += sum(map(len, example)) + 1
        if characters >= _CHUNK_CHARACTERS and len(chunk) % BLOCK_EXAMPLES == 0:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


class _Writer:
    def __init__(self, file: IO[bytes], vocabularies: Sequence[Vocabulary]) -> None:
        self._file, self._vocabularies = file, vocabularies
        self._index = bytearray()
        self._histograms = [collections.Counter[int]() for _ in vocabularies]
        self._unknown = 0
        self._first: list[str] = []
        self.examples = 0

    def add(self, chunk: list[tuple[str, ...]]) -> None:
        self._first = self._first or [text[:200] for text in chunk[0]]
        self.examples += len(chunk)
        columns = []
        for feature, words in enumerate(self._vocabularies):
            ids = words.encode([example[feature] for example in chunk])
            self._histograms[feature].update(map(len, ids))
            self._unknown += sum(row.count(words.unk_id) for row in ids)
            columns.append(ids)
        encoded = list(zip(*columns, strict=True))
        for start in range(0, len(encoded), BLOCK_EXAMPLES):
            block = Examples.of(encoded[start : start + BLOCK_EXAMPLES])
            count = struct.pack("<i", len(block.lengths))
            content = count + block.lengths.tobytes() + block.tokens.tobytes()
            self._index += struct.pack("<3q", self._file.tell(), len(content), zlib.crc32(content))
            self._file.write(content)

    def finish(self, notes: list[str], skipped: int) -> None:
        summary = {
            "examples": self.examples,
            "skipped": skipped,
            "unknown_tokens": self._unknown,
            "histograms": [sorted(histogram.items()) for histogram in self._histograms],
            "first_example": self._first,
            "notes": notes,
        }
        text = json.dumps(summary).encode()
        tail = bytes(self._index) + text
        self._file.write(tail + _FOOTER.pack(len(self._index), len(text), zlib.crc32(tail)))
        self._file.flush()
