"""Shortens a text that a template made, by cutting its longest fields and none of its own words."""

from collections.abc import Sequence

from meshrun.cluster import hosts
from meshrun.data.readers.columns.templates import Filled
from meshrun.data.tokenizers.vocabulary import Vocabulary
from meshrun.errors import UsageError
from meshrun.io import console


def cut_to_fit(
    texts: Sequence[str], encoded: list[list[int]], words: Vocabulary, room: int, feature: str
) -> list[list[int]]:
    """Returns each text's ids, cut to `room`. A text that no template made loses its end."""
    return [
        _cut(text, ids, words, room, feature) if len(ids) > room else ids
        for text, ids in zip(texts, encoded, strict=True)
    ]


def cut_on_all_hosts(
    texts: Sequence[str], encoded: list[list[int]], words: Vocabulary, room: int, feature: str
) -> list[list[int]]:
    """Returns the first host's `cut_to_fit`, since only it knows where the texts' fields lie."""
    if all(len(ids) <= room for ids in encoded):
        return encoded
    return hosts.from_first(cut_to_fit(texts, encoded, words, room, feature))


def _cut(text: str, ids: list[int], words: Vocabulary, room: int, feature: str) -> list[int]:
    if not isinstance(text, Filled):
        return ids[:room]
    # Tokens are dropped from those of the whole text, so the others stay just what they were.
    spans, end = [], 0
    for characters in text.spans:
        start, stop = (_tokens_before(text, at, ids, words) for at in characters)
        start = max(start, end)
        end = max(start, stop)
        spans.append((start, end))
    sizes = [stop - start for start, stop in spans]
    own = len(ids) - sum(sizes)
    if own >= room:
        raise UsageError(
            f"The template's own words take {own} tokens of {console.quoted(text, 60)}, which "
            f"leaves none of {room + 1} for its fields. Raise --{feature[:-1]}_sequence_length."
        )
    kept, end = [], 0
    for (start, stop), size in zip(spans, _shares(sizes, room - own), strict=True):
        kept += ids[end : start + size]
        end = stop
    return kept + ids[end:]


def _tokens_before(text: str, position: int, ids: list[int], words: Vocabulary) -> int:
    if position == len(text):
        return len(ids)
    (before,) = words.encode([text[:position]])
    pairs = enumerate(zip(before, ids, strict=False))
    return next((index for index, (one, other) in pairs if one != other), len(before))


def _shares(sizes: list[int], room: int) -> list[int]:
    """Divides the room: short fields stay whole, and the long ones get equal parts of the rest."""
    shares = [0] * len(sizes)
    for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], room // (len(sizes) - done))
        room -= shares[index]
    return shares
