"""Tokenizes files once and reads them back in blocks, so memory does not depend on their size.

The cache file holds the blocks, an index of (offset, size, checksum) per block, a JSON summary, and
a footer with the sizes and checksum of those two. Held-out examples lie among the blocks as JSON
text, and the summary says where.
"""

import contextlib
import hashlib
import itertools
import json
import os
import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from tqdm import tqdm

from meshrun.cluster import hosts
from meshrun.data.batches import statistics
from meshrun.data.batches.hold_out import Split
from meshrun.data.examples import Examples
from meshrun.data.readers import ReadOptions, parallel, plausibility
from meshrun.data.readers.columns import cells
from meshrun.data.readers.formats import formats
from meshrun.data.readers.pairs import ExampleReader
from meshrun.data.readers.remarks import Remark
from meshrun.data.tokenizers import Vocabulary, cutting, round_trip
from meshrun.errors import MeshrunError, UsageError
from meshrun.io import cache, console, storage

BLOCK_EXAMPLES = 64
_CHUNK_CHARACTERS = 2**20
_FOOTER = struct.Struct("<QQI")


class TokenStore:
    def __init__(
        self,
        paths: Sequence[str],
        vocabularies: Sequence[Vocabulary],
        options: ReadOptions,
        split: Split | None = None,
        rooms: Sequence[int] = (),
    ) -> None:
        """Opens the files' tokens: of pairs with two vocabularies, and of plain text with one.

        With `rooms`, each feature's texts are cut to that many tokens, and counted whole.
        """
        self.paths, self.split, self.features = list(paths), split, len(vocabularies)
        self.options, self.content_id = options, parallel.content_id(paths, options)
        files = [(path, formats.of(path).name) for path in paths]
        recipe: list[object] = [self.content_id, files, options, split, rooms, hosts.share()]
        recipe += [words.identity for words in vocabularies]
        for module in sorted(Path(__file__).parents[1].rglob("*.py")):
            recipe.append(module.read_bytes())  # A mended reader must read again.
        # The cache file, named for all that decides its content.
        self.path = cache.folder("tokens") / hashlib.sha256(ascii(recipe).encode()).hexdigest()
        if not (self._open() or (cache.fetch(self.path) and self._open())):
            _tokenize(self, ExampleReader(options), vocabularies, rooms)
            cache.publish(self.path)
            cache.trim("tokens", keep=self.path)
            if not self._open():
                raise MeshrunError(f"Cannot read back {self.path}. Set MESHRUN_CACHE_DIR.")
        self.name = console.listed(self.paths, limit=1)
        self.block_count = len(self._index)
        # With the content and the seed, this decides which examples an epoch holds.
        self.epoch_id = str(self.summary["examples"])
        self.epoch_tokens: int = statistics.token_count(self.summary) + self.summary["examples"]

    def window(self, seed: int, epoch: int, window: int, windows: int) -> Examples:
        """Returns one of the `windows` parts of an epoch: blocks from all over the files."""
        blocks = np.random.default_rng([seed, epoch]).permutation(self.block_count)
        return self.read(blocks[window::windows].tolist())

    def read(self, blocks: Sequence[int]) -> Examples:
        parts = []
        for place in self._index[blocks].tolist():
            words = np.frombuffer(self._content(*place), np.int32)
            end = 1 + words[0] * self.features
            parts.append(Examples(words[1:end].reshape(-1, self.features), words[end:]))
        return Examples.joined(parts)

    def held_out(self) -> Iterator[tuple[str, ...]]:
        """Yields the texts of all hosts' held-out examples, which only the first host keeps."""
        for place in self._held_out_index:
            for example in json.loads(self._content(*place)):
                yield tuple(map(cells.from_json, example))

    def close(self) -> None:
        self._file.close()

    def _content(self, offset: int, size: int, checksum: int) -> bytes:
        content = os.pread(self._file.fileno(), size, offset)
        if zlib.crc32(content) != checksum:
            self.path.unlink(missing_ok=True)
            raise MeshrunError(f"The cache file {self.path} was damaged and is gone. Run again.")
        return content

    def _open(self) -> bool:
        with contextlib.ExitStack() as on_failure, contextlib.suppress(OSError, ValueError):
            file = on_failure.enter_context(self.path.open("rb"))
            file.seek(-_FOOTER.size, os.SEEK_END)
            index_size, summary_size, checksum = _FOOTER.unpack(file.read())
            file.seek(-_FOOTER.size - index_size - summary_size, os.SEEK_END)
            tail = file.read(index_size + summary_size)
            if zlib.crc32(tail) == checksum:
                self._index = np.frombuffer(tail[:index_size], np.int64).reshape(-1, 3)
                self.summary: dict[str, Any] = json.loads(tail[index_size:])
                self._held_out_index = self.summary.pop("held_out_index")
                self._file = file
                self.path.touch()
                on_failure.pop_all()
                return True
        return False


def _tokenize(
    store: TokenStore, reader: ExampleReader, words: Sequence[Vocabulary], rooms: Sequence[int]
) -> None:
    """Writes the store's cache file, with this host's share of the examples."""
    destination, name, share = store.path, console.listed(store.paths), hosts.share()
    read = reader.pairs if len(words) == 2 else reader.texts
    every: Iterable[tuple[str, ...]] = itertools.chain.from_iterable(map(read, store.paths))
    if len(words) == 2:
        every = plausibility.check(every, name, reader)
    with (
        storage.writing(f"the token cache in {destination.parent}"),
        tempfile.NamedTemporaryFile(dir=destination.parent) as file,
        tqdm(desc="tokenizing", unit=" examples", delay=2, disable=None, leave=False) as progress,
    ):
        writer = _Writer(file, words, rooms)
        examples = writer.for_training(every, store.split)
        for chunk in _chunks(itertools.islice(examples, share.index, None, share.count)):
            writer.add(chunk)
            progress.update(len(chunk))
        _require_examples(writer, reader, name)
        writer.finish(reader.notes, reader.skipped)
        destination.unlink(missing_ok=True)
        with contextlib.suppress(FileExistsError):  # Another run got there first.
            os.link(file.name, destination)


def _require_examples(writer: "_Writer", reader: ExampleReader, name: str) -> None:
    """Stops if there is too little to train on. All hosts have these counts, so all stop."""
    if writer.held_out and not writer.on_all_hosts:
        raise UsageError(
            f"--hold_out leaves nothing to train on in {name}, which has "
            f"{console.counted(writer.held_out, 'example')}; equal inputs stay together. "
            "Use more examples with different inputs, or --eval_file."
        )
    if not writer.on_all_hosts:
        skipped = f" {reader.skipped_rows}".rstrip()
        raise UsageError(f"No examples in {name}.{skipped} Check the file.")
    if writer.on_all_hosts < hosts.share().count:
        raise UsageError(
            f"{name} has {console.counted(writer.on_all_hosts, 'example')} to train on, and each "
            f"of the {hosts.share().count} hosts needs one. Use more examples, or fewer hosts."
        )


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
    def __init__(
        self, file: IO[bytes], vocabularies: Sequence[Vocabulary], rooms: Sequence[int]
    ) -> None:
        self._file, self._vocabularies, self._rooms = file, vocabularies, rooms
        self._index = bytearray()
        self._first: list[str] = []
        self._census = round_trip.Census(vocabularies, decoded=["targets"])
        self._held_out_index: list[tuple[int, int, int]] = []
        self._unknown = self._hash_sum = self.examples = self.on_all_hosts = self.held_out = 0

    def for_training(
        self, examples: Iterable[tuple[str, ...]], split: Split | None
    ) -> Iterator[tuple[str, ...]]:
        """Sets the held-out examples aside, and passes on the rest."""
        waiting: list[tuple[str, ...]] = []
        characters = 0
        for example in examples:
            number = split.hold_out_hash(example[0]) if split else None
            if number is None:
                self.on_all_hosts += 1
                yield example
                continue
            self.held_out += 1
            self._hash_sum += number
            waiting.append(example)
            characters += sum(map(len, example)) + 1
            if characters >= _CHUNK_CHARACTERS:
                self._set_aside(waiting)
                waiting, characters = [], 0
        self._set_aside(waiting)

    def add(self, chunk: list[tuple[str, ...]]) -> None:
        self._first = self._first or [text[:200] for text in chunk[0]]
        self.examples += len(chunk)
        columns = []
        for feature, words in enumerate(self._vocabularies):
            texts = [example[feature] for example in chunk]
            ids = self._census.encode(feature, texts)
            self._unknown += sum(row.count(words.unk_id) for row in ids)
            if self._rooms:
                name = round_trip.SIDES[feature]
                ids = cutting.cut_to_fit(texts, ids, words, self._rooms[feature], name)
            columns.append(ids)
        encoded = list(zip(*columns, strict=True))
        for start in range(0, len(encoded), BLOCK_EXAMPLES):
            block = Examples.of(encoded[start : start + BLOCK_EXAMPLES])
            count = struct.pack("<i", len(block.lengths))
            content = count + block.lengths.tobytes() + block.tokens.tobytes()
            self._index += struct.pack("<3q", *self._write(content))

    def finish(self, notes: list[Remark], skipped: int) -> None:
        summary = {
            "examples": self.examples,
            "skipped": skipped,
            "unknown_tokens": self._unknown,
            "histograms": self._census.histograms,
            "first_example": self._first,
            "notes": notes,
            "on_all_hosts": self.on_all_hosts,
            "held_out": self.held_out,
            "held_out_hash_sum": self._hash_sum,
            "held_out_index": self._held_out_index,
            **self._census.summary,
        }
        text = json.dumps(summary).encode()
        tail = bytes(self._index) + text
        self._file.write(tail + _FOOTER.pack(len(self._index), len(text), zlib.crc32(tail)))
        self._file.flush()

    def _set_aside(self, examples: list[tuple[str, ...]]) -> None:
        if examples and hosts.share().index == 0:
            packed = [list(map(cells.to_json, example)) for example in examples]
            self._held_out_index.append(self._write(json.dumps(packed).encode()))

    def _write(self, content: bytes) -> tuple[int, int, int]:
        offset = self._file.tell()
        self._file.write(content)
        return offset, len(content), zlib.crc32(content)
