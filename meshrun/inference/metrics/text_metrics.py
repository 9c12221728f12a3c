"""Metrics of predicted text, in percent, computed as papers compute them."""

import collections
import contextlib
import dataclasses
import importlib.metadata
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from meshrun.data.readers.columns.cells import references
from meshrun.data.readers.columns.templates import parse_labels
from meshrun.errors import UsageError, suggest
from meshrun.inference.metrics import label_metrics, own_metrics, segmentation
from meshrun.inference.metrics.label_metrics import Figure, Pair
from meshrun.inference.metrics.spelling import Spelling

LOSS = "loss"  # It needs the model, so it is measured elsewhere.
PER_CLASS = "per_class"  # A table, where the others are one number each.
_FOR_CLASSES = (LOSS, "exact_match", "macro_f1")
_FOR_SCORES = (LOSS, "exact_match", "pearson", "spearman")


class Metric(NamedTuple):
    """A row of `METRICS`, at the end of this file. The loss and `per_class` have no `compute`."""

    compute: Callable[[Sequence[Pair], "Selection"], Figure] | None
    is_default: bool = False
    has_classes: bool = False
    by_sentence: bool = False
    may_refuse: bool = False  # Targets of another kind.
    # Picks the texts whose script decides whether it counts characters in place of words.
    script_samples: Callable[[list[str]], list[str]] = lambda references: []


@dataclasses.dataclass(frozen=True)
class Selection:
    names: tuple[str, ...] = dataclasses.field(default_factory=lambda: DEFAULT)
    bleu_tokenizer: str | None = None  # None leaves it to the references' script.
    positive_class: str | None = None  # None leaves it to the classes' names.
    own: tuple[own_metrics.OwnMetric, ...] = ()  # `own_metrics.measure` calls them.

    @property
    def is_loss_alone(self) -> bool:
        return self.names == (LOSS,) and not self.own

    @classmethod
    def suiting(cls, targets: Sequence[str], *further: str) -> "Selection":
        """Returns the default metrics for classes, for scores or for text, and any further ones."""
        firsts, names = [references(target)[0].strip() for target in targets], DEFAULT
        if label_metrics.are_scores(firsts):
            names = _FOR_SCORES
        elif label_metrics.are_classes(firsts):
            names = _FOR_CLASSES
        return cls(tuple(dict.fromkeys([*names, *further])))

    def for_targets(self, targets: Sequence[str], labels: str | None) -> "Selection":
        """Takes class 1 of --labels as the positive one, and stops at metrics that cannot apply."""
        positive = self.positive_class or (parse_labels(labels).get("1") if labels else None)
        settled = dataclasses.replace(self, positive_class=positive)
        if choosy := [name for name in self.names if name in METRICS and METRICS[name].may_refuse]:
            trial = dataclasses.replace(settled, names=tuple(choosy))
            measure(targets, [""] * len(targets), trial)
        return settled

    @classmethod
    def from_flags(
        cls, asked: Sequence[Any], bleu_tokenizer: str | None, positive_class: str | None
    ) -> "Selection":
        """`asked` has names and functions, or the names of functions as `module:function`."""
        known, own = list(METRICS), own_metrics.all_of(asked)
        names = [one for one in asked if isinstance(one, str) and not own_metrics.is_named_so(one)]
        for name in names if asked else [""]:
            if name not in known:
                raise UsageError(
                    f"There is no metric {name!r}.{suggest(name, known)} "
                    f"--metrics can have {', '.join(known)}, or your own as module:function."
                )
        if bleu_tokenizer and "bleu" not in names:
            raise UsageError("--bleu_tokenizer needs bleu. Add it to --metrics.")
        if positive_class and "f1" not in names:
            raise UsageError("--positive_class needs f1. Add it to --metrics.")
        return cls(tuple(dict.fromkeys(names)), bleu_tokenizer, positive_class, own)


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
    if selection.positive_class:
        positive = respelled(selection.positive_class.strip())
        selection = dataclasses.replace(selection, positive_class=positive)
    result = Measured()
    for name in selection.names:
        metric = METRICS[name]
        if name == PER_CLASS:
            result.per_class = label_metrics.per_class(pairs)
        elif metric.compute:
            compared = _in_sentences(given, respelled) if metric.by_sentence else pairs
            result.values[name], signature = metric.compute(compared, selection)
            if parts := list(filter(None, [signature, "refs:normalized" * (pairs != given)])):
                result.signatures[name] = "|".join(parts)
    if any(METRICS[name].has_classes for name in selection.names):
        classes = {one for right, _ in pairs for one in right}
        result.strays = [text for _, text in pairs if text not in classes]
    return result


def segmenting(name: str, targets: Sequence[str]) -> list[str]:
    """Names the rules, beyond spaces and lines, by which a metric splits these targets."""
    texts = [one for target in targets for one in references(target)]
    metric = METRICS.get(name, Metric(None))  # Validation refuses an unknown name later.
    if metric.by_sentence and any(len(segmentation.sentences(text)) > 1 for text in texts):
        return ["sentences"]
    samples = metric.script_samples(texts)
    return ["characters"] if any(map(segmentation.is_unspaced, samples)) else []


def _exact_match(pairs: Sequence[Pair], _: Selection) -> Figure:
    return 100 * fmean(text in right for right, text in pairs), ""


def _binary_f1(pairs: Sequence[Pair], selection: Selection) -> Figure:
    return label_metrics.binary_f1(pairs, selection.positive_class)


def _squad_exact_match(pairs: Sequence[Pair], _: Selection) -> Figure:
    def is_right(right: Sequence[str], text: str) -> bool:
        words = partial(segmentation.answer_words, by_character=_is_unspaced(right))
        return words(text) in map(words, right)

    return 100 * fmean(itertools.starmap(is_right, pairs)), _squad_signature(pairs)


def _is_unspaced(right: Sequence[str]) -> bool:
    return any(map(segmentation.is_unspaced, right))


def _squad_signature(pairs: Sequence[Pair]) -> str:
    return f"tok:squad{'+char' * any(_is_unspaced(right) for right, _ in pairs)}"


def _token_f1(pairs: Sequence[Pair], _: Selection) -> Figure:
    """Computes SQuAD's overlap of words. Each example's script decides what a word is."""

    def overlap(target: str, prediction: str, by_character: bool) -> float:
        wanted, given = (
            collections.Counter(segmentation.answer_words(text, by_character))
            for text in (target, prediction)
        )
        total = wanted.total() + given.total()
        return 2 * (wanted & given).total() / total if total else 1.0

    best = (max(overlap(one, text, _is_unspaced(right)) for one in right) for right, text in pairs)
    return 100 * fmean(best), _squad_signature(pairs)


def _sacrebleu(name: str, pairs: Sequence[Pair], selection: Selection) -> Figure:
    import sacrebleu  # These libraries take a second, which a run's first step need not wait for.

    targets, predictions = zip(*pairs, strict=True)
    metric: Any = sacrebleu.CHRF()
    if name == "bleu":
        chosen = selection.bleu_tokenizer or segmentation.bleu_tokenizer(itertools.chain(*targets))
        # `force` only stops a complaint about text that looks tokenized.
        metric = sacrebleu.BLEU(force=True, tokenize=chosen)
    streams = list(itertools.zip_longest(*targets))  # sacrebleu takes None for a missing one.
    return float(metric.corpus_score(predictions, streams).score), str(metric.get_signature())


def _as_one_text(texts: list[str]) -> list[str]:
    return [" ".join(texts)]


def _rouge(name: str, pairs: Sequence[Pair], _: Selection) -> Figure:
    from rouge_score import rouge_scorer

    tokenizer = types.SimpleNamespace(tokenize=segmentation.words)
    scorer = rouge_scorer.RougeScorer([name], tokenizer=tokenizer)
    value = 100 * fmean(scorer.score_multi(right, text)[name].fmeasure for right, text in pairs)
    by_character = any(segmentation.has_unspaced(one) for right, _ in pairs for one in right)
    rules = f"tok:unicode{'+char' * by_character}{'|sent:punct' * (name == 'rougeLsum')}"
    version = importlib.metadata.version("rouge_score")
    return value, f"mean:f1|case:lower|{rules}|stem:no|rouge_score:{version}"


def _in_sentences(pairs: Sequence[Pair], spelling: Spelling) -> list[Pair]:
    """Puts each sentence on a line, for rouge_score. Spelling first could lose the line breaks."""

    def lined(text: str, respell: Spelling = str) -> str:
        return "\n".join(map(respell, segmentation.sentences(text)))

    return [([lined(one, spelling) for one in right], lined(text)) for right, text in pairs]


@contextlib.contextmanager
def seeded_numpy() -> Iterator[None]:
    """Seeds NumPy for a task's metrics, since t5's ROUGE draws a bootstrap sample."""
    state = np.random.get_state()
    np.random.seed(0)
    try:
        yield
    finally:
        np.random.set_state(state)


METRICS = {
    LOSS: Metric(None, is_default=True),
    "exact_match": Metric(_exact_match, is_default=True),
    "accuracy": Metric(_exact_match),
    "macro_f1": Metric(lambda pairs, _: label_metrics.macro_f1(pairs), has_classes=True),
    "f1": Metric(_binary_f1, has_classes=True, may_refuse=True),
    "matthews": Metric(lambda pairs, _: label_metrics.matthews(pairs), has_classes=True),
    "pearson": Metric(lambda pairs, _: label_metrics.correlation(pairs, False), may_refuse=True),
    "spearman": Metric(lambda pairs, _: label_metrics.correlation(pairs, True), may_refuse=True),
    "squad_exact_match": Metric(_squad_exact_match, script_samples=list),
    "token_f1": Metric(_token_f1, script_samples=list),
    "bleu": Metric(partial(_sacrebleu, "bleu"), is_default=True, script_samples=_as_one_text),
    "chrf": Metric(partial(_sacrebleu, "chrf")),
    "rouge1": Metric(partial(_rouge, "rouge1"), is_default=True),
    "rouge2": Metric(partial(_rouge, "rouge2"), is_default=True),
    "rougeL": Metric(partial(_rouge, "rougeL")),
    "rougeLsum": Metric(partial(_rouge, "rougeLsum"), is_default=True, by_sentence=True),
    PER_CLASS: Metric(None, has_classes=True),
}
NAMES = tuple(name for name in METRICS if name != PER_CLASS)  # Validation can choose by these.
DEFAULT: tuple[str, ...] = tuple(name for name, metric in METRICS.items() if metric.is_default)
