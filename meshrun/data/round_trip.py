"""Finds what targets lose in encoding and decoding, since a model can never write that."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from meshrun import console, hosts
from meshrun.data.vocabulary import Vocabulary

_SPACES = "  "
_NAMES = {"\n": "line breaks", "\t": "tabs", _SPACES: "indentation or runs of spaces"}
_DECODED_CHARACTERS = 2**21  # Decoding is slower than encoding, so counting stops here.


class Losses:
    """Each character is tried once, and only targets that have a doubtful one are decoded."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tried: set[str] = set()
        self._doubtful: set[str] = set()
        self._examined: set[str] = set()
        self._budget = _DECODED_CHARACTERS
        self._lost = collections.Counter[str]()
        self._targets = 0
        self._uncounted = 0

    def add(self, targets: Sequence[str], encoded: Sequence[Sequence[int]]) -> None:
        present = _parts("".join(targets))
        self._try(sorted(present - self._tried))
        if present.isdisjoint(self._doubtful):
            return
        for target, ids in zip(targets, encoded, strict=True):
            doubtful = _parts(target) & self._doubtful
            if doubtful and self._budget <= 0 and doubtful <= self._examined:
                self._uncounted += 1
            elif doubtful:
                self._examined |= doubtful
                self._budget -= len(target)
                # A character may survive as part of a longer token, as "<" does in a sentinel.
                decoded = self._decode(ids)
                lost = [part for part in doubtful if decoded.count(part) < target.count(part)]
                self._lost.update(lost)
                self._targets += bool(lost)

    @property
    def summary(self) -> dict[str, Any]:
        """Its counts are of targets."""
        return {"lossy": self._targets, "lost": dict(self._lost), "uncounted": self._uncounted}

    @functools.cached_property
    def _unknown_mark(self) -> str:
        return self._vocabulary.decode([self._vocabulary.unk_id])

    def _try(self, parts: list[str]) -> None:
        self._tried.update(parts)
        encoded = self._vocabulary.encode([f"a{part}a" for part in parts]) if parts else []
        for part, ids in zip(parts, encoded, strict=True):
            if part not in self._decode(ids):
                self._doubtful.add(part)

    def _decode(self, ids: Sequence[int]) -> str:
        text = self._vocabulary.decode(ids)
        # The mark for an unknown token brings spaces of its own.
        return text.replace(self._unknown_mark, "\0") if self._unknown_mark else text


def report(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Warns of the losses in a token store's summary, and returns them for the record."""
    lost = _commonest_first(summary["lost"])
    if lost:
        at_least = "At least " if summary["uncounted"] else ""
        whose = "the first host's " if hosts.share().count > 1 else ""
        rest = f" ({summary['uncounted']:,} more were not checked)" if at_least else ""
        console.warn(
            f"{at_least}{summary['lossy']:,} of {whose}"
            f"{console.counted(summary['examples'], 'target')} will not survive encoding and "
            f"decoding{rest}. The model can never write: {named(summary['lost'])}. "
            "Add what the vocabulary lacks with --add_tokens, once for each."
        )
    return {"count": summary["lossy"], "unchecked": summary["uncounted"], "lost": dict(lost[:100])}


def named(lost: Mapping[str, int]) -> str:
    parts = (f"{_NAMES.get(part, repr(part))} in {n:,}" for part, n in _commonest_first(lost))
    return console.listed(parts, 12)


def _commonest_first(lost: Mapping[str, int]) -> list[tuple[str, int]]:
    return sorted(lost.items(), key=lambda item: (-item[1], item[0]))


def _parts(text: str) -> set[str]:
    return {*text, _SPACES} if _SPACES in text else set(text)
