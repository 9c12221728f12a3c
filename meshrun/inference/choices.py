"""Classification and reranking: which of a few given answers a model finds likeliest."""

import collections
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from meshrun.errors import UsageError
from meshrun.inference import program_kinds
from meshrun.io import console
from meshrun.job.special_ids import EOS
from meshrun.layout.batching import round_up
from meshrun.libraries import versions

if TYPE_CHECKING:  # It imports jax, which a mistake in a flag need not wait for.
    from meshrun.inference.text_model import TextModel

Probabilities = dict[str, float]
# In a row, and in a replica's batch. Each token has logits for the whole vocabulary.
_ROW_TOKENS, _BATCH_TOKENS = 256, 512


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
    """Returns each text's probability of each choice. They sum to 1."""
    if _can_pack(model):
        targets = model.encode("targets", choices)
        scores = _scores_in_packed_rows(model, model.encode("inputs", texts), targets)
    else:
        scores = model.score(model.scored_examples([(t, c) for t in texts for c in choices]))
    table = np.array(scores, np.float64).reshape(len(texts), len(choices))
    table = np.exp(table - np.logaddexp.reduce(table, axis=1, keepdims=True))
    return [dict(zip(choices, row, strict=True)) for row in table.tolist()]


def scores_of_starts(
    model: "TextModel", texts: Sequence[str], starts: list[list[int]]
) -> np.ndarray:
    """Returns [texts, starts]: the log-probability that a text's target begins with those ids."""
    inputs = model.encode("inputs", texts)
    if _can_pack(model):
        targets = [[*ids, EOS] for ids in starts]
        scores = _scores_in_packed_rows(model, inputs, targets, scores_eos=False)
    else:
        scores = model.score([model.example(one, ids) for one in inputs for ids in starts])
    return np.array(scores, np.float64).reshape(len(texts), len(starts))


def _can_pack(model: "TextModel") -> bool:
    return model.model.has_encoder and model.has_own_loop and versions.can_prepare()


def weight_in_a_window(choices: Sequence[str]) -> int:
    """Returns how many ordinary inputs one counts for, so that a window's results stay small."""
    return 1 + len(choices) // 8


def _scores_in_packed_rows(
    model: "TextModel", inputs: list[list[int]], targets: list[list[int]], scores_eos: bool = True
) -> list[float]:
    """Scores many choices in each row, for which the input is encoded once."""
    model.check_int8_on(
        [{"inputs": one, "targets": ids} for one, ids in zip(inputs, itertools.cycle(targets))]
    )
    groups = _rows_of(targets)
    packed = [
        {
            "targets": [token for ids in group for token in ids],
            "targets_position": [position for ids in group for position in range(len(ids))],
            "targets_subsegmentation": [n for n, ids in enumerate(group, 1) for _ in ids],
        }
        for group in groups
    ]
    length = round_up(max(len(row["targets"]) for row in packed), 8)
    limits = {"inputs": model.lengths["inputs"], **dict.fromkeys(packed[0], length)}
    rows = max(1, _BATCH_TOKENS // length) * model.runner.job.plan.mesh.replicas
    examples = [{"inputs": ids, **row} for ids in inputs for row in packed]
    found = model.runner.map(program_kinds.CHOICES, limits, examples, "scores", rows)
    starts = [np.cumsum([0, *map(len, group[:-1])]) for group in groups]
    if not scores_eos:
        pairs_of_rows = zip(found, examples, strict=True)
        found = [
            row[: len(one["targets"])] * np.not_equal(one["targets"], EOS)
            for row, one in pairs_of_rows
        ]
    pairs = zip(found, itertools.cycle(starts))
    return [score for row, own in pairs for score in np.add.reduceat(row, own).tolist()]


def _rows_of(targets: list[list[int]]) -> list[list[list[int]]]:
    """Splits the targets, in their order, into rows of a bounded length."""
    rows: list[list[list[int]]] = [[]]
    for ids in targets:
        if rows[-1] and sum(map(len, rows[-1])) + len(ids) > _ROW_TOKENS:
            rows.append([])
        rows[-1].append(ids)
    return rows


def likeliest(found: Probabilities) -> str:
    return max(found, key=found.__getitem__)
