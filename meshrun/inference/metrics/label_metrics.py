"""Metrics of classes and of scores, as GLUE defines them and t5 computes them, in percent."""

import collections
import math
import re
from collections.abc import Collection, Sequence
from statistics import fmean

import numpy as np

from meshrun.errors import UsageError
from meshrun.io import console

Pair = tuple[Sequence[str], str]  # The references, and the prediction.
Figure = tuple[float, str]  # A value, and its signature.
_MOST_CLASSES, _MOST_WORDS_IN_A_CLASS = 200, 3
_POSITIVE = {"1", "1.0", "true", "yes", "positive"}
_NEGATION = "(not?|non|un|in|im|ir)[ _-]?"
_INVALID = -1.0  # What t5 takes a prediction for that is no number.


def are_classes(targets: Sequence[str]) -> bool:
    """Whether the targets are a few short texts, which come again and again."""
    different = set(targets)
    are_short = all(len(one.split()) <= _MOST_WORDS_IN_A_CLASS for one in different)
    return are_short and len(different) <= min(_MOST_CLASSES, len(targets) / 4)


def are_scores(targets: Sequence[str]) -> bool:
    """Whether the targets are numbers that are not all whole, as STS-B's are."""
    numbers = {_number(one) for one in targets}
    return None not in numbers and len(numbers) > 2 and any(one and one % 1 for one in numbers)


def per_class(examples: Sequence[Pair]) -> dict[str, dict[str, float]]:
    """Returns the figures of each class of the targets. A stray prediction makes no class."""
    pairs = _with_one_target(examples)
    wanted = collections.Counter(target for target, _ in pairs)
    given = collections.Counter(text for _, text in pairs)
    right = collections.Counter(target for target, text in pairs if target == text)
    return {
        label: {
            "precision": 100 * right[label] / max(1, given[label]),
            "recall": 100 * right[label] / support,
            "f1": 200 * right[label] / (given[label] + support),
            "support": support,
        }
        for label, support in sorted(wanted.items())
    }


def macro_f1(examples: Sequence[Pair]) -> Figure:
    classes = per_class(examples).values()
    return fmean(figures["f1"] for figures in classes), f"classes:{len(classes)}|from:targets"


def binary_f1(examples: Sequence[Pair], positive: str | None) -> Figure:
    """Returns the positive class's F1. A stray prediction counts as the wrong one of the two."""
    pairs = _with_one_target(examples)
    positive = _positive_class(sorted({target for target, _ in pairs}), positive)
    found = sum(target == text == positive for target, text in pairs)
    wrong = sum(target != text for target, text in pairs)
    return 200 * found / (2 * found + wrong), f"positive:{positive}"


def matthews(examples: Sequence[Pair]) -> Figure:
    """Returns Matthews' correlation, for any number of classes. All strays are one more class."""
    pairs, count = _with_one_target(examples), len(examples)
    wanted = collections.Counter(target for target, _ in pairs)
    given = collections.Counter(text if text in wanted else None for _, text in pairs)
    right = sum(target == text for target, text in pairs)
    covariance = right * count - sum(wanted[label] * given[label] for label in wanted)
    variances = (count**2 - sum(n**2 for n in side.values()) for side in (wanted, given))
    scale = math.sqrt(math.prod(variances))
    return 100 * covariance / scale if scale else 0.0, ""


def correlation(examples: Sequence[Pair], of_ranks: bool) -> Figure:
    """Returns Pearson's correlation, or Spearman's. It is 0 where one side is constant."""
    import scipy.stats  # It takes a second, which a run's first step need not wait for.

    wanted = [_number(right[0]) for right, _ in examples]
    if None in wanted:
        raise UsageError(
            "pearson and spearman need targets that are numbers, and one is "
            f"{console.quoted(examples[wanted.index(None)][0][0])}. Choose another metric."
        )
    given = [_number(text) for _, text in examples]
    both = np.array([wanted, [_INVALID if one is None else one for one in given]], float)
    signature = f"no_number:{given.count(None)}" if None in given else ""
    if (both == both[:, :1]).all(axis=1).any():
        return 0.0, signature
    measure = scipy.stats.spearmanr if of_ranks else scipy.stats.pearsonr
    return 100 * float(measure(*both).statistic), signature


def _with_one_target(examples: Sequence[Pair]) -> list[tuple[str, str]]:
    return [(text if text in right else right[0], text) for right, text in examples]


def _positive_class(classes: Collection[str], named: str | None) -> str:
    shown = console.listed(map(console.quoted, classes))
    if len(classes) > 2:
        raise UsageError(f"f1 is for two classes, and the targets are {shown}. Use macro_f1.")
    if named and named not in classes:
        raise UsageError(
            f"The positive class is {console.quoted(named)}, and the targets are {shown}. Name "
            "one of them with --positive_class."
        )

    def is_positive(label: str) -> bool:
        negated = re.compile(_NEGATION + re.escape(label), re.IGNORECASE)
        return label.lower() in _POSITIVE or any(map(negated.fullmatch, classes))

    found = [named] if named else list(filter(is_positive, classes))
    if len(found) != 1:
        raise UsageError(
            f"f1 needs to know which of {shown} is the positive class. Give meshrun eval "
            "--positive_class, or use macro_f1."
        )
    return found[0]


def _number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None
