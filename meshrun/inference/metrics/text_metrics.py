"""Metrics of predicted text, in percent, computed as papers compute them."""

import collections
import contextlib
import dataclasses
import importlib.metadata
import itertools
import types
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from meshrun.data.readers.columns.cells import references
from meshrun.errors import UsageError, suggest
from meshrun.inference.metrics import segmentation
from meshrun.inference.metrics.spelling import Spelling

LOSS = "loss"  # It needs the model, so it is measured elsewhere.
PER_CLASS = "per_class"  # A table, where the others are one number each.
_ROUGES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
NAMES = (LOSS, "exact_match", "accuracy", "macro_f1", "token_f1", "bleu", "chrf", *_ROUGES)
DEFAULT = (LOSS, "exact_match", "bleu", "rouge1", "rouge2", "rougeLsum")
_Pair = tuple[Sequence[str], str]  # The references, and the prediction.


@dataclasses.dataclass(frozen=True)
class Selection:
    names: tuple[str, ...] = DEFAULT
    bleu_tokenizer: str | None = None  # None leaves it to the references' script.

    @classmethod
    def checked(cls, names: Sequence[str], bleu_tokenizer: str | None) -> "Selection":
        known = [*NAMES, PER_CLASS]
        for name in names or [""]:
            if name not in known:
                raise UsageError(
                    f"There is no metric {name!r}.{suggest(name, known)} "
                    f"--metrics can have {', '.join(known)}."
                )
        if bleu_tokenizer and "bleu" not in names:
            raise UsageError("--bleu_tokenizer needs bleu. Add it to --metrics.")
        return cls(tuple(dict.fromkeys(names)), bleu_tokenizer)


@dataclasses.dataclass
class Measured:
    values: dict[str, float] = dataclasses.field(default_factory=dict)
    # What a reader must know to compare a value with someone else's.
    signatures: dict[str, str] = dataclasses.field(default_factory=dict)
    per_class: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    strays: list[str] = dataclasses.field(default_factory=list)  # Predictions of no class.

    def as_json(self) -> dict[str, Any]:
        details = {"signatures": self.signatures, PER_CLASS: self.per_class}
        return {**self.values, **{key: value for key, value in details.items() if value}}


def measure(
    targets: Sequence[str],
    predictions: Sequence[str],
    selection: Selection,
    spelling: Spelling = str,
) -> Measured:
    """Measures all of the selection but the loss. Of a target's references, the best match counts.

    `spelling` gives a reference as the model would write it.
    """
    given = [
        ([one.strip() for one in references(target)], text.strip())
        for target, text in zip(targets, predictions, strict=True)
    ]
    written = {text for _, text in given}

    def respelled(reference: str) -> str:
        return reference if reference in written else spelling(reference).strip()

    pairs = [(list(map(respelled, right)), text) for right, text in given]
    result = Measured()
    for name in selection.names:
        if name == PER_CLASS:
            result.per_class = _per_class(pairs)
        elif name != LOSS:
            compared = _in_sentences(given, respelled) if name == "rougeLsum" else pairs
            result.values[name], signature = _figure(name, compared, selection)
            if parts := list(filter(None, [signature, "refs:normalized" * (pairs != given)])):
                result.signatures[name] = "|".join(parts)
    if {"macro_f1", PER_CLASS} & set(selection.names):
        classes = {one for right, _ in pairs for one in right}
        result.strays = [text for _, text in pairs if text not in classes]
    return result


def segmenting(name: str, targets: Sequence[str]) -> list[str]:
    """Names the rules, beyond spaces and lines, by which a metric splits these targets."""
    texts = [one for target in targets for one in references(target)]
    if name == "rougeLsum" and any(len(segmentation.sentences(text)) > 1 for text in texts):
        return ["sentences"]
    judged = {"bleu": [" ".join(texts)], "token_f1": texts}.get(name, [])
    return ["characters"] if any(map(segmentation.is_unspaced, judged)) else []


def _figure(name: str, pairs: Sequence[_Pair], selection: Selection) -> tuple[float, str]:
    """Returns a metric's value and its signature."""
    if name in ("exact_match", "accuracy"):
        return 100 * fmean(text in right for right, text in pairs), ""
    if name == "macro_f1":
        classes = _per_class(pairs).values()
        return fmean(figures["f1"] for figures in classes), f"classes:{len(classes)}|from:targets"
    if name == "token_f1":
        return _token_f1(pairs)
    return _rouge(name, pairs) if name in _ROUGES else _sacrebleu(name, pairs, selection)


def _per_class(examples: Sequence[_Pair]) -> dict[str, dict[str, float]]:
    """The classes are the targets' alone, or each stray text of the model's would be one more."""
    pairs = [(text if text in right else right[0], text) for right, text in examples]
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


def _token_f1(pairs: Sequence[_Pair]) -> tuple[float, str]:
    """SQuAD's: the overlap of words. Each example's script says what a word is."""

    def overlap(target: str, prediction: str, by_character: bool) -> float:
        wanted, given = (
            collections.Counter(segmentation.answer_words(text, by_character))
            for text in (target, prediction)
        )
        total = wanted.total() + given.total()
        return 2 * (wanted & given).total() / total if total else 1.0

    unspaced = [any(map(segmentation.is_unspaced, right)) for right, _ in pairs]
    best = (
        max(overlap(one, text, by_character) for one in right)
        for (right, text), by_character in zip(pairs, unspaced, strict=True)
    )
    return 100 * fmean(best), f"tok:squad{'+char' * any(unspaced)}"


def _sacrebleu(name: str, pairs: Sequence[_Pair], selection: Selection) -> tuple[float, str]:
    import sacrebleu  # These libraries take a second, which a run's first step need not wait for.

    targets, predictions = zip(*pairs, strict=True)
    metric: Any = sacrebleu.CHRF()
    if name == "bleu":
        chosen = selection.bleu_tokenizer or segmentation.bleu_tokenizer(itertools.chain(*targets))
        # `force` only stops a complaint about text that looks tokenized.
        metric = sacrebleu.BLEU(force=True, tokenize=chosen)
    streams = list(itertools.zip_longest(*targets))  # sacrebleu takes None for a missing one.
    return float(metric.corpus_score(predictions, streams).score), str(metric.get_signature())


def _rouge(name: str, pairs: Sequence[_Pair]) -> tuple[float, str]:
    from rouge_score import rouge_scorer

    tokenizer = types.SimpleNamespace(tokenize=segmentation.words)
    scorer = rouge_scorer.RougeScorer([name], tokenizer=tokenizer)
    value = 100 * fmean(scorer.score_multi(right, text)[name].fmeasure for right, text in pairs)
    by_character = any(segmentation.has_unspaced(one) for right, _ in pairs for one in right)
    rules = f"tok:unicode{'+char' * by_character}{'|sent:punct' * (name == 'rougeLsum')}"
    version = importlib.metadata.version("rouge_score")
    return value, f"mean:f1|case:lower|{rules}|stem:no|rouge_score:{version}"


def _in_sentences(pairs: Sequence[_Pair], spelling: Spelling) -> list[_Pair]:
    """Puts each sentence on a line, for rouge_score. Spelling first could lose the line breaks."""

    def lined(text: str, respell: Spelling = str) -> str:
        return "\n".join(map(respell, segmentation.sentences(text)))

    return [([lined(one, spelling) for one in right], lined(text)) for right, text in pairs]


@contextlib.contextmanager
def seeded_numpy() -> Iterator[None]:
    """For tasks' metrics, of which t5's ROUGE is the middle of a bootstrap sample."""
    state = np.random.get_state()
    np.random.seed(0)
    try:
        yield
    finally:
        np.random.set_state(state)
