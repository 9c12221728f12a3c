"""Rewrites a reference as a model would write it, so that metrics do not count the difference.

T5's vocabulary reads a line break or two spaces as one space, and "…" as "...". A model that has
learned such a target perfectly still writes other characters than the file has.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence

from meshrun.data.tokenizers import Vocabulary
from meshrun.data.tokenizers.token_ids import EOS
from meshrun.inference.metrics import segmentation

Spelling = Callable[[str], str]
_UNKNOWN_MARK = " \u2047 "  # SentencePiece's, which brings spaces of its own.


def of_vocabulary(vocabulary: Vocabulary) -> Spelling:
    """Respells by encoding and decoding. Unknown characters stay, and so count as errors."""

    def round_trip(text: str) -> str | None:
        (ids,) = vocabulary.encode([text])
        is_lossy = vocabulary.unk_id in ids or EOS in ids[:-1]
        return None if is_lossy else vocabulary.decode(ids).strip()

    def respell(text: str) -> str:
        if (whole := round_trip(text)) is not None:
            return whole
        unknown = [one for one in set(segmentation.graphemes(text)) if round_trip(one) is None]
        if not unknown:
            return text
        lost = "|".join(map(re.escape, sorted(unknown, key=len, reverse=True)))
        parts = re.split(rf"(\s*(?:{lost})\s*)", text)
        parts[::2] = [round_trip(part) or part for part in parts[::2]]
        return "".join(parts)

    return respell


def of_predictions(predictions: Sequence[str]) -> Spelling:
    """Respells without a vocabulary: normalizes characters and spacing that no prediction has."""
    texts = [text.replace(_UNKNOWN_MARK, "").strip() for text in predictions]
    written = {one for text in texts for one in segmentation.graphemes(text)}
    has_runs_of_spaces = any("  " in text for text in texts)

    def respell(text: str) -> str:
        text = "".join(
            one if one in written else " " if one.isspace() else unicodedata.normalize("NFKC", one)
            for one in segmentation.graphemes(text)
        )
        return text if has_runs_of_spaces else re.sub(" +", " ", text)

    return respell
