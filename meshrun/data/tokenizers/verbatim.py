"""Makes a tokenizer.json keep line breaks, runs of spaces, and characters that it would normalize.

Each such character hides from the normalizer behind a private-use stand-in, and is then an ordinary
piece. A line break or a tab is given a space after it, so that the next word has its usual ids, and
decoding takes that one space away again. All other spaces stay, so a text comes back exactly.
"""

from collections.abc import Sequence
from typing import Any

Step = dict[str, Any]
SPACE = "▁"
BREAKS = "\n\r\t"
_FIRST_STAND_IN = 0x100000
_TRIM = {"type": "Replace", "pattern": {"Regex": r"\A +| +\z"}, "content": ""}


def steps_of(part: Step | None, key: str) -> list[Step]:
    """Returns a normalizer's or a pre-tokenizer's steps, whether it has none, one or several."""
    return list(part.get(key, [part])) if part else []


def only_tidies_spaces(step: Step) -> bool:
    return step["type"] == "Strip" or step.get("pattern") == {"Regex": " {2,}"}


def is_possible(described: Step) -> bool:
    """Whether the tokenizer is a unigram model that splits text at spaces alone, as T5's does."""
    splits = [step["type"] for step in steps_of(described.get("pre_tokenizer"), "pretokenizers")]
    is_unigram = isinstance(described["model"]["vocab"], list)
    return is_unigram and splits in (["Metaspace"], ["WhitespaceSplit", "Metaspace"])


def stand_ins(characters: Sequence[str]) -> dict[str, str]:
    return {one: chr(number) for number, one in enumerate(characters, _FIRST_STAND_IN)}


def with_verbatim_text(described: Step, characters: Sequence[str]) -> Step:
    """Returns the tokenizer, made to keep all spaces, these characters, and any it kept before."""
    described, kept = taken_apart(described)
    hidden = stand_ins([*(kept or ()), *characters])
    own = steps_of(described.get("normalizer"), "normalizers")
    steps = [
        _sequence([_replace("String", one, stand_in) for one, stand_in in hidden.items()]),
        _sequence([step for step in own if not only_tidies_spaces(step)]),
        *(_replace("String", stand_in, one) for one, stand_in in hidden.items()),
        *(_replace("Regex", f"{one}(?![{BREAKS}])", f"{one} ") for one in BREAKS if one in hidden),
        _TRIM,
    ]
    return described | {
        "normalizer": _sequence(steps),
        "pre_tokenizer": steps_of(described["pre_tokenizer"], "pretokenizers")[-1],
        "decoder": decoder(),
    }


def taken_apart(described: Step) -> tuple[Step, list[str] | None]:
    """Undoes `with_verbatim_text`. Returns the tokenizer, and the characters it kept or None."""
    steps = steps_of(described.get("normalizer"), "normalizers")
    if steps[-1:] != [_TRIM]:
        return described, None
    kept = [step["pattern"]["String"] for step in steps[0]["normalizers"]]
    return described | {"normalizer": steps[1]}, kept


def decoder() -> Step:
    """Returns a decoder like Metaspace's that puts no space after a token of white space."""
    steps = [
        {"type": "Fuse"},
        _replace("Regex", rf"(\A|(?<=[{BREAKS} ])){SPACE}", ""),
        _replace("String", SPACE, " "),
    ]
    return {"type": "Sequence", "decoders": steps}


def _replace(kind: str, pattern: str, content: str) -> Step:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _sequence(steps: list[Step]) -> Step:
    return {"type": "Sequence", "normalizers": steps}
