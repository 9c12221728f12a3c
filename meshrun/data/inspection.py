"""`meshrun data`: how files are read, and what a model's vocabulary would make of them."""

import array
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from meshrun.data.batches import statistics
from meshrun.data.readers import ReadOptions, dataset_folders, input_files, plausibility
from meshrun.data.readers.pairs import ExampleReader
from meshrun.data.tokenizers import Vocabularies, coverage, round_trip
from meshrun.errors import UsageError
from meshrun.io import console

GLANCE_ROWS = 10_000  # Without a model no more is read, so that a file of any size shows at once.
_CHUNK_EXAMPLES = 256
Example = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Inspection:
    options: ReadOptions
    kind: str  # "pairs", "inputs" or "text".
    shown: int  # Examples of each file.
    vocabularies: Vocabularies | None = None
    lengths: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def report(self, patterns: Sequence[str], validation: Sequence[str]) -> list[dict[str, Any]]:
        """Prints each file's findings, and returns them."""
        reports, trained_on = [], []
        for number, pattern in enumerate([*patterns, *validation]):
            is_training = number < len(patterns)
            facts, inputs = self._of_file(pattern, is_training)
            if is_training:
                trained_on.append(inputs)
            elif self.vocabularies:
                facts["in_training"] = int(np.isin(inputs, np.concatenate(trained_on)).sum())
                _say_overlap(pattern, facts["in_training"], facts["examples"])
            reports.append(facts)
        return reports

    def _of_file(self, pattern: str, is_training: bool) -> tuple[dict[str, Any], np.ndarray]:
        most = None if self.vocabularies else max(GLANCE_ROWS, 2 * self.shown)
        reader = ExampleReader(self.options, most, needs_target=self.kind == "pairs")
        tally = _Tally(self.vocabularies, self.kind)
        first: list[Example] = []
        examples = self._read(pattern, reader, is_training)
        try:
            while chunk := list(itertools.islice(examples, _CHUNK_EXAMPLES)):
                first += chunk[: self.shown - len(first)]
                tally.add(chunk)
        finally:  # How it was read often explains an error.
            for note in reader.notes:
                note.show()
        if not tally.count:
            raise UsageError(f"No examples in {pattern}. Check the file.")
        start = f" in the first {most:,} rows" if reader.is_cut_short else ""
        console.say(f"{console.counted(tally.count, 'example')}{start}, beginning with:")
        for example in first:
            console.say("  " + " -> ".join(map(console.quoted, example)))
        facts = {
            "file": pattern,
            "reading": list(map(str, reader.notes)),
            "examples": tally.count,
            "is_whole": not reader.is_cut_short,
            "first_examples": first,
        }
        if self.vocabularies:
            facts |= tally.report(self.lengths, is_training)
        return facts, np.array(tally.inputs)

    def _read(self, pattern: str, reader: ExampleReader, is_training: bool) -> Iterator[Example]:
        if self.kind == "inputs":
            files = input_files.InputFiles(pattern, self.options, needs_target=False)
            yield from ((record.input,) for record in files.records(reader))
            return
        split = dataset_folders.TRAIN if is_training else dataset_folders.VALIDATION
        paths = input_files.paths_of(dataset_folders.announce_split(pattern, split), split)
        input_files.refuse_piped_table(pattern)
        read = reader.pairs if self.kind == "pairs" else reader.texts
        unread = itertools.takewhile(lambda _: not reader.is_cut_short, paths)
        examples: Iterator[Example] = itertools.chain.from_iterable(map(read, unread))
        is_pairs = self.kind == "pairs"
        yield from plausibility.check(examples, pattern, reader) if is_pairs else examples


class _Tally:
    """Counts lengths, losses and duplicates. It keeps 16 bytes of each example."""

    def __init__(self, vocabularies: Vocabularies | None, kind: str) -> None:
        self.count = 0
        self.inputs, self._examples = array.array("q"), array.array("q")
        self._is_text = kind == "text"
        self._words = list(vocabularies or ())[: 2 if kind == "pairs" else 1]
        self._census = round_trip.Census(self._words, decoded=round_trip.SIDES)

    def add(self, chunk: list[Example]) -> None:
        self.count += len(chunk)
        self.inputs.extend(hash(example[0]) for example in chunk)
        self._examples.extend(map(hash, chunk))
        for side in range(len(self._words)):
            self._census.encode(side, [example[side] for example in chunk])

    def report(self, lengths: Mapping[str, int], is_training: bool) -> dict[str, Any]:
        features, suggested = {}, {}
        for name, histogram in zip(round_trip.SIDES, self._census.histograms, strict=False):
            suggested[name] = statistics.length_for(histogram, 99)
            limit = lengths.get(name, suggested[name])
            features[name] = statistics.of_lengths(histogram, limit)
            console.say(statistics.lengths_in_words(name, features[name]))
            if not self._is_text:  # Text is cut into pieces, and nothing is lost.
                statistics.warn_of_truncation(name, features[name])
            features[name]["lost"] = self._census.lost_by(name)
        coverage.forecast(self._census, is_training)
        repeats = self.count - len(np.unique(self._examples))
        conflicts = self.count - len(np.unique(self.inputs)) - repeats
        console.say(
            f"  duplicates: {repeats:,}; inputs repeated with another target: {conflicts:,}"
        )
        if is_training and not self._is_text:
            flags = (f"--{name[:-1]}_sequence_length {n}" for name, n in suggested.items())
            console.say(f"Training chooses its lengths. To hold only 99% of it: {' '.join(flags)}")
        return {
            "features": features,
            "duplicates": repeats,
            "conflicts": conflicts,
            "suggested_lengths": suggested,
        }


def _say_overlap(pattern: str, shared: int, count: int) -> None:
    if shared:
        console.warn(
            f"{shared:,} of the {console.counted(count, 'input')} of {pattern} are in the training "
            "data too, which flatters validation. Remove them from one of the two."
        )
    else:
        console.say(f"No input of {pattern} is in the training data.")
