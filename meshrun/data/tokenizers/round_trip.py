"""Finds what text loses in encoding and decoding, since a model can never write that."""

import collections
import functools
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshrun.cluster import hosts
from meshrun.data.tokenizers.vocabulary import Vocabulary
from meshrun.io import console

SPACES = "  "
SIDES = ("inputs", "targets")
LETTER_COUNTS = tuple(f"{kind}_in_{side}" for kind in ("letters", "foreign") for side in SIDES)
_NAMES = {"\n": "line breaks", "\t": "tabs", SPACES: "indentation or runs of spaces"}
_DECODED_CHARACTERS = 2**21  # Decoding is slower than encoding, so counting stops here.


class Losses:
    """Counts what texts lose. It tries each character once, and decodes only doubtful texts."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tried: set[str] = set()
        self._doubtful: set[str] = set()
        self._foreign: set[str] = set()
        self._budget = _DECODED_CHARACTERS
        self._lost = collections.Counter[str]()
        self._targets = self._uncounted = self.letters = 0
        self.foreign_letters = 0  # Unknown to the vocabulary, and beyond ASCII.

    def count_letters(self, texts: Sequence[str]) -> set[str]:
        """Adds to the counts of letters, and returns the doubtful parts of the texts."""
        text = self._compose("".join(texts))
        counts = np.bincount(np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.int32))
        found = {chr(code): int(counts[code]) for code in np.flatnonzero(counts)}
        present = {*found, SPACES} if SPACES in text else set(found)
        self._try_parts(sorted(present - self._tried))
        self.letters += sum(count for one, count in found.items() if one.isalpha())
        self.foreign_letters += sum(found[one] for one in self._foreign & present)
        return present & self._doubtful

    def add(self, targets: Sequence[str], encoded: Sequence[Sequence[int]]) -> None:
        if not self.count_letters(targets):
            return
        for given, ids in zip(targets, encoded, strict=True):
            target = self._compose(given).strip(" ")
            doubtful = _parts(target) & self._doubtful
            if doubtful and self._budget <= 0 and doubtful <= self._lost.keys():
                self._uncounted += 1
            elif doubtful:
                self._budget -= len(target)
                # A character may survive as part of a longer token, as "<" does in a sentinel.
                decoded = self._decode(ids)
                lost = [part for part in doubtful if decoded.count(part) < target.count(part)]
                self._lost.update(lost)
                self._targets += bool(lost)

    @property
    def summary(self) -> dict[str, Any]:
        """Returns how many targets lose anything, lose each part, and were not checked."""
        return {"lossy": self._targets, "lost": dict(self._lost), "uncounted": self._uncounted}

    @functools.cached_property
    def _unknown_mark(self) -> str:
        return self._vocabulary.decode([self._vocabulary.unk_id])

    @functools.cached_property
    def _composes(self) -> bool:
        apart, together = self._vocabulary.encode(["e\u0301", "\u00e9"])
        return apart == together

    def _compose(self, text: str) -> str:
        """Joins letters and their accents, if the vocabulary reads both forms alike."""
        return unicodedata.normalize("NFC", text) if self._composes else text

    def _try_parts(self, parts: list[str]) -> None:
        self._tried.update(parts)
        encoded = self._vocabulary.encode([f"a{part}a" for part in parts]) if parts else []
        for part, ids in zip(parts, encoded, strict=True):
            if part not in self._decode(ids):
                self._doubtful.add(part)
                if part.isalpha() and not part.isascii() and self._vocabulary.unk_id in ids:
                    self._foreign.add(part)

    def _decode(self, ids: Sequence[int]) -> str:
        text = self._vocabulary.decode(ids)
        # The mark for an unknown token brings spaces of its own.
        return text.replace(self._unknown_mark, "\0") if self._unknown_mark else text


class Census:
    """Encodes examples, and counts each side's lengths, its letters and what it loses."""

    def __init__(self, vocabularies: Sequence[Vocabulary], decoded: Sequence[str]) -> None:
        """Takes one vocabulary for each side. Finding losses is slow, so only `decoded` get it."""
        self._vocabularies, self._decoded = vocabularies, decoded
        self._lengths = [collections.Counter[int]() for _ in vocabularies]
        # A user's own kind of vocabulary, which has no spec, need not be able to decode.
        sides = zip(SIDES, vocabularies, strict=False)
        self._losses = {side: Losses(words) for side, words in sides if words.spec}

    def encode(self, index: int, texts: Sequence[str]) -> list[list[int]]:
        """Counts one side's texts and returns their ids. `index` is its place in an example."""
        side, encoded = SIDES[index], self._vocabularies[index].encode(texts)
        self._lengths[index].update(map(len, encoded))
        if side in self._losses and side in self._decoded:
            self._losses[side].add(texts, encoded)
        elif side in self._losses:
            self._losses[side].count_letters(texts)
        return encoded

    @property
    def histograms(self) -> list[list[tuple[int, int]]]:
        return [sorted(counts.items()) for counts in self._lengths]

    def lost_by(self, side: str) -> dict[str, int]:
        return dict(self._losses[side].summary["lost"]) if side in self._losses else {}

    @property
    def summary(self) -> dict[str, Any]:
        found: dict[str, Any] = {"lossy": 0, "lost": {}, "uncounted": 0}
        found |= dict.fromkeys(LETTER_COUNTS, 0)
        for side, losses in self._losses.items():
            found |= losses.summary if side == "targets" else {}
            found[f"letters_in_{side}"] = losses.letters
            found[f"foreign_in_{side}"] = losses.foreign_letters
        return found


def report(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Warns of the losses in a token store's summary, and returns them for the record.

    Only a run that must keep its vocabulary has any.
    """
    lost = _commonest_first(summary["lost"])
    if lost:
        at_least = "At least " if summary["uncounted"] else ""
        whose = "the first host's " if hosts.share().count > 1 else ""
        rest = f" ({summary['uncounted']:,} more were not checked)" if at_least else ""
        console.warn(
            f"{at_least}{summary['lossy']:,} of {whose}"
            f"{console.counted(summary['examples'], 'target')} will not survive encoding and "
            f"decoding{rest}. The model can never write: {named(summary['lost'])}. "
            "This run keeps its vocabulary. A new one of `meshrun train` adds what it lacks."
        )
    return {"count": summary["lossy"], "unchecked": summary["uncounted"], "lost": dict(lost[:100])}


def named(lost: Mapping[str, int]) -> str:
    parts = (f"{_NAMES.get(part, repr(part))} in {n:,}" for part, n in _commonest_first(lost))
    return console.listed(parts, 12)


def _commonest_first(lost: Mapping[str, int]) -> list[tuple[str, int]]:
    return sorted(lost.items(), key=lambda item: (-item[1], item[0]))


def _parts(text: str) -> set[str]:
    return {*text, SPACES} if SPACES in text else set(text)
