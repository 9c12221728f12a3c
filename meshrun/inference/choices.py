"""Classification and reranking: which of a few given answers a model finds likeliest."""

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

from meshrun.errors import UsageError
from meshrun.io import console

if TYPE_CHECKING:  # It imports jax, which a mistake in a flag need not wait for.
    from meshrun.inference.text_model import TextModel

Probabilities = dict[str, float]


def validate(choices: Sequence[str], decoding_flags: Sequence[str] = ()) -> list[str]:
    """Checks the choices, and strips their spaces. `decoding_flags` were given with them."""
    if decoding_flags:
        raise UsageError(
            f"--choices are scored, not decoded, so --{decoding_flags[0]} does not apply. "
            "Leave out one of the two."
        )
    stripped = [choice.strip() for choice in choices]
    if len(stripped) < 2:
        raise UsageError("--choices needs at least two, such as positive,negative.")
    if "" in stripped:
        raise UsageError(f"Choice {stripped.index('') + 1} of --choices is empty. Remove it.")
    choice, times = collections.Counter(stripped).most_common(1)[0]
    if times > 1:
        raise UsageError(f"--choices has {console.quoted(choice)} {times} times. Give it once.")
    return stripped


def require_distinct_tokens(model: "TextModel", choices: Sequence[str]) -> None:
    """Refuses choices that encode alike. They would tie, and the first would always win."""
    seen: dict[tuple[int, ...], str] = {}
    examples = model.scored_examples([("", choice) for choice in choices])
    for choice, example in zip(choices, examples, strict=True):
        first = seen.setdefault(tuple(example["targets"]), choice)
        if first != choice:
            raise UsageError(
                f"The choices {console.quoted(first)} and {console.quoted(choice)} become the same "
                "tokens, so the model cannot tell them apart. Use words that its vocabulary has."
            )


def probabilities(
    model: "TextModel", texts: Sequence[str], choices: Sequence[str]
) -> list[Probabilities]:
    table = model.choice_probabilities(texts, choices)
    return [dict(zip(choices, map(float, row), strict=True)) for row in table]


def likeliest(found: Probabilities) -> str:
    return max(found, key=found.__getitem__)
