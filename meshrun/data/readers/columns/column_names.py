"""Tells from a column's name what it holds."""

import re
from collections.abc import Sequence

# The first of each side wins over all others, and the usual ones over the further ones.
USUAL = {
    "input": str.split("input source src prompt question text document article"),
    "target": str.split("target tgt output completion response answer label summary"),
}
LABELS = str.split("label class category sentiment intent target")
_FURTHER = {
    "input": str.split(
        "sentence instruction query review tweet comment message utterance dialogue content "
        "context passage body"
    ),
    "target": LABELS + str.split("highlight translation reference gold"),
}
_BOOKKEEPING = re.compile(
    r"|#|(.*[_ ])?(id|idx|uid|uuid|guid|url|index)|unnamed: \d+|column_\d+|__index_level_\d+__"
)
_OTHERS = str.split(
    "id idx index key name title headline abstract description prefix task premise hypothesis "
    "score rating topic tag type lang language date url split word lemma phrase original "
    "corrected paraphrase prediction code column col field value "
    "english german french spanish italian portuguese romanian dutch russian chinese japanese "
    "en de fr es pt ro nl ru zh ja"
)
_KNOWN = {*_OTHERS, *(name for side in USUAL for name in (*USUAL[side], *_FURTHER[side]))}


def plain(name: str) -> str:
    return re.sub(r"[_ ]text$", "", name.lower()).removesuffix("s")


def usual_column(names: Sequence[str], side: str, further: bool = True) -> int | None:
    """Returns the index of the one column whose name marks it as this side, if there is one."""
    plains = list(map(plain, names))
    tiers = [USUAL[side][:1], USUAL[side], *([_FURTHER[side]] if further else [])]
    for tier in tiers:
        if matches := [index for index, name in enumerate(plains) if name in tier]:
            return matches[0] if len(matches) == 1 else None
    return None


def likely_column(names: Sequence[str], side: str) -> str | None:
    """Returns the column that has a usual name for this side, or the only one that is no id."""
    if (index := usual_column(names, side)) is not None:
        return names[index]
    usable = [name for name in names if not is_bookkeeping(name)]
    return usable[0] if len(usable) == 1 else None


def suggests(name: str, side: str) -> bool:
    return usual_column([name], side) is not None


def is_bookkeeping(name: str) -> bool:
    """Whether it names an id or the like, which only a flag can make the input or the target."""
    return bool(_BOOKKEEPING.fullmatch(name.lower()))


def is_known(name: str) -> bool:
    """Whether it is made of words that columns are often called, as `sentence1` is."""
    words = words_in(name)
    return bool(words) and all({word, word.removesuffix("s")} & _KNOWN for word in words)


def words_in(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
