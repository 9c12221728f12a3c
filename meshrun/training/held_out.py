"""Builds the held-out examples that a run is validated on, from files or from --hold_out."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from meshrun.cluster import hosts
from meshrun.data.batches import FileData, packing
from meshrun.data.batches.token_store import TokenStore
from meshrun.data.examples import Examples
from meshrun.data.objectives import objectives
from meshrun.data.readers.columns import cells
from meshrun.data.readers.input_files import pairs_of
from meshrun.errors import UsageError
from meshrun.inference import evaluate
from meshrun.inference.metrics import own_metrics, reference_rows, spelling, text_metrics
from meshrun.inference.metrics.text_metrics import Selection
from meshrun.inference.text_model import TextModel
from meshrun.io import console
from meshrun.job import Job
from meshrun.settings import Settings

Triple = tuple[str, str, str]  # An input, its target and its prediction.


@dataclasses.dataclass(frozen=True)
class HeldOut:
    description: str
    content: object  # Equal, in its repr, when the examples are.
    metric_names: Callable[[], list[str]]  # Those that --eval_metric can be.
    measure: Callable[[], tuple[evaluate.Metrics, list[Triple]]]


def from_files(job: Job, model: TextModel, further: Selection) -> HeldOut:
    """Returns the examples of --eval_file."""
    settings, objective = job.settings, objectives.named(job.training_spec.objective)
    patterns, limit = settings.run.eval_file, settings.run.eval_examples

    def read(pattern: str) -> HeldOut:
        if objective.reads_text:
            rows = evaluate.text_rows(model, pattern, objective, settings, limit)
            return _of_rows(model, rows, pattern)
        pairs = list(pairs_of(pattern, settings)) if hosts.is_first() else []
        return _of_pairs(
            model, _spread_pairs(lambda: pairs, limit, pattern), pattern, settings, further
        )

    parts = list(map(read, patterns))
    if len(parts) == 1:
        return parts[0]
    return _combine(dict(zip(_names(patterns), parts, strict=True)))


def from_training_files(job: Job, model: TextModel, data: FileData, further: Selection) -> HeldOut:
    """Returns what --hold_out set aside. Each source of a mixture is measured separately."""
    stores = [store for store in data.stores if store.summary["held_out"]]
    for store in data.stores:
        if store not in stores:
            console.notice(f"{store.name} is too small for --hold_out, and is only trained on.")
    parts = [_from_store(job, model, store, further) for store in stores]
    if len(parts) == 1:
        return parts[0]
    names = _names([store.paths[0] for store in stores])
    if len(set(names)) < len(names):  # Two patterns may begin with the same file.
        names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
    return _combine(dict(zip(names, parts, strict=True)))


def spread(examples: list[Any], limit: int, source: str) -> list[Any]:
    """Returns at most `limit` examples, evenly spaced, since files are often sorted."""
    return _spread(examples, len(examples), limit, source)


def _spread(
    rows: Iterable[Any], count: int, limit: int, source: str, numbers: Iterable[int] | None = None
) -> list[Any]:
    """Does the same for a stream. If examples span rows, `numbers` gives each row's example."""
    if count <= limit:
        return list(rows)
    console.say(
        f"Validating on {limit:,} of the {count:,} examples of {source}, evenly spaced. "
        "--eval_examples allows more."
    )
    wanted = {index * count // limit for index in range(limit)}
    numbered = enumerate(rows) if numbers is None else zip(numbers, rows, strict=True)
    return [row for number, row in numbered if number in wanted]


def _spread_pairs(read: Callable[[], Iterable[Any]], limit: int, source: str) -> list[Any]:
    """Returns the rows of at most `limit` examples, so that each keeps all of its references."""
    numbers = reference_rows.example_numbers(read())
    count = int(numbers.max(initial=-1)) + 1
    return hosts.from_first(_spread(read(), count, limit, source, numbers))


def _from_store(job: Job, model: TextModel, store: TokenStore, further: Selection) -> HeldOut:
    settings, lengths = job.settings, job.training_spec.lengths
    source, limit = f"the held-out part of {store.name}", settings.run.eval_examples
    words = model.vocabularies.targets
    objective = objectives.named(job.training_spec.objective)
    if objective.transform is None:
        return _of_pairs(
            model, _spread_pairs(store.held_out, limit, source), source, settings, further
        )
    chosen = hosts.from_first(_spread(store.held_out(), store.summary["held_out"], limit, source))
    lines = Examples.of([[ids] for ids in words.encode([text for (text,) in chosen])])
    transform = objective.transform(lengths, words, settings)
    # A fixed seed gives every validation the same noise.
    examples = transform(lines.documents(np.arange(len(chosen))), np.random.default_rng(0))
    packed = packing.PackedRows(examples, np.arange(len(examples.lengths)), lengths)
    return _of_rows(model, packed.features(0, limit), source)


def _of_pairs(
    model: TextModel,
    pairs: list[tuple[str, str]],
    source: str,
    settings: Settings,
    further: Selection,
) -> HeldOut:
    of_file, _, deciding = own_metrics.plain_name(settings.run.eval_metric).rpartition("/")
    targets, names = [target for _, target in pairs], list(text_metrics.NAMES)
    is_built_in = deciding in names and deciding not in (one.name for one in further.own)
    selection = Selection.suiting(targets, *further.names, *[deciding] * is_built_in)
    try:
        selection = selection.for_targets(targets, settings.model.labels)
    except UsageError:
        if not of_file:
            raise
        selection = Selection.suiting(targets)  # It may be meant for another file.
        names = [name for name in names if name != deciding]

    def measure() -> tuple[evaluate.Metrics, list[Triple]]:
        measured, predictions = evaluate.pair_metrics(model, pairs, selection)
        triples = [(*pair, text) for pair, text in zip(pairs, predictions, strict=True)]
        return measured.values, triples

    examples = reference_rows.merge(pairs, reference_rows.example_numbers(pairs))
    rows = f" in {len(pairs):,} rows" if len(examples) < len(pairs) else ""
    description = f"{console.counted(len(examples), 'example')}{rows} of {source}"
    content = pairs if deciding == text_metrics.LOSS else _metric_inputs(model, examples, deciding)
    return with_own_metrics(
        HeldOut(description, content, lambda: names, measure), further, settings
    )


def with_own_metrics(part: HeldOut, further: Selection, settings: Settings) -> HeldOut:
    deciding = own_metrics.plain_name(settings.run.eval_metric).rpartition("/")[2]

    def measure() -> tuple[evaluate.Metrics, list[Triple]]:
        values, triples = part.measure()
        pairs, predictions = [one[:2] for one in triples], [one[2] for one in triples]
        return values | own_metrics.measure(further.own, pairs, predictions, deciding), triples

    return dataclasses.replace(part, measure=measure)


def _metric_inputs(model: TextModel, examples: list[tuple[str, str]], metric: str) -> list[object]:
    """Returns the examples as the metric sees them, so that a resumed run notices a change."""
    respell = spelling.of_vocabulary(model.vocabularies.targets)
    spelled = [(text, list(map(respell, cells.references(target)))) for text, target in examples]
    rules = text_metrics.segmenting(metric, [target for _, target in examples])
    return [*((text, *every) for text, every in spelled), *rules]


def _of_rows(model: TextModel, rows: packing.Features, source: str) -> HeldOut:
    return HeldOut(
        f"{console.counted(len(rows['targets']), 'packed row')} of {source}",
        rows["targets"].tolist(),
        lambda: list(evaluate.TEXT_METRICS),
        lambda: (evaluate.row_metrics(model, rows), []),
    )


def _combine(parts: dict[str, HeldOut]) -> HeldOut:
    """Merges several sets. Each reports `name/metric`, and the plain names hold the means."""
    plain = next(iter(parts.values())).metric_names()

    def measure() -> tuple[evaluate.Metrics, list[Triple]]:
        results = {name: part.measure() for name, part in parts.items()}
        each = [values for values, _ in results.values()]
        shared = [metric for metric in each[0] if all(metric in values for values in each)]
        means = {metric: float(np.mean([values[metric] for values in each])) for metric in shared}
        own = {f"{name}/{m}": values[m] for name, (values, _) in results.items() for m in values}
        return means | own, [triple for _, triples in results.values() for triple in triples]

    return HeldOut(
        " and ".join(part.description for part in parts.values()),
        [part.content for part in parts.values()],
        lambda: [*plain, *(f"{name}/{m}" for name in parts for m in parts[name].metric_names())],
        measure,
    )


def _names(paths: Sequence[str]) -> list[str]:
    """Returns short names that tell the files apart: their stems, or more of their paths."""
    stems = [os.path.basename(path).partition(".")[0] for path in paths]
    if len(set(stems)) == len(paths):
        return stems
    return [os.path.relpath(path, os.path.commonpath(paths)) for path in paths]
