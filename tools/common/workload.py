"""Seeded English-like text, for comparisons and for where no real data is at hand."""

import random
from pathlib import Path

_SUBJECTS = (
    "the old teacher|my neighbour|a young engineer|the committee|our doctor|the tired driver|"
    "his sister|the mayor|a small company|the farmer|her best friend|the new student"
)
_VERBS = (
    "opened|repaired|described|sold|painted|forgot|found|visited|measured|photographed|"
    "recommended|cleaned|bought|ignored"
)
_OBJECTS = (
    "the wooden door|a red bicycle|the last report|an empty house|the bridge|two heavy boxes|"
    "the garden|a strange machine|the library|an expensive watch|the kitchen table|a long letter"
)
_CIRCUMSTANCES = (
    "yesterday morning|before the storm|in the village|without any help|after the meeting|"
    "for 250 euros|near the river|during the summer|with great care|at half past seven"
)
_JOINS = "and|but|because|while|although|so"


def _clause(rng: random.Random) -> str:
    parts = [_SUBJECTS, _VERBS, _OBJECTS] + [_CIRCUMSTANCES] * rng.randint(0, 2)
    return " ".join(rng.choice(part.split("|")) for part in parts)


def sentence(rng: random.Random, clauses: int) -> str:
    text = _clause(rng)
    for _ in range(clauses - 1):
        text += f", {rng.choice(_JOINS.split('|'))} {_clause(rng)}"
    return f"{text[0].upper()}{text[1:]}."


def prompts(count: int, seed: int = 0) -> list[str]:
    """Inputs that t5-small and flan-t5-small can answer, of about 12 to 60 tokens."""
    rng = random.Random(seed)
    tasks = [f"translate English to {language}: " for language in ("German", "French", "Romanian")]
    return [
        rng.choice([*tasks, "summarize: "]) + sentence(rng, rng.choice([1, 1, 2, 2, 3]))
        for _ in range(count)
    ]


def write_pairs(path: Path, count: int, seed: int = 0) -> Path:
    """A TSV of mixed lengths, mostly short as real data is: each target is the first clause."""
    rng = random.Random(seed)
    with path.open("w") as file:
        for _ in range(count):
            text = sentence(rng, min(8, 1 + int(rng.expovariate(0.5))))
            file.write(f"first event: {text}\t{text.split(',')[0].rstrip('.').lower()}\n")
    return path
