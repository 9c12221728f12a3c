"""Metrics of a trained model: on pairs, and on packed rows of plain text."""

import collections
import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from meshrun.cluster import hosts
from meshrun.data.batches import file_data, packing
from meshrun.data.objectives import objectives
from meshrun.data.objectives.objective import Objective
from meshrun.data.readers import ReadOptions, dataset_folders, text_lines
from meshrun.data.readers.input_files import InputFiles
from meshrun.data.writers import line_output
from meshrun.data.writers.record_output import Format, record_writer
from meshrun.errors import UsageError
from meshrun.inference import program_kinds, score
from meshrun.inference.metrics import (
    metric_report,
    own_metrics,
    reference_rows,
    spelling,
    text_metrics,
)
from meshrun.inference.metrics.text_metrics import Measured, Selection
from meshrun.inference.runner import Example
from meshrun.inference.text_model import TextModel
from meshrun.inference.trained_model import TrainedModel
from meshrun.io import console
from meshrun.settings import Settings

Metrics = dict[str, float]
TEXT_METRICS = ("loss", "token_accuracy")


def evaluate_files(
    trained: TrainedModel,
    patterns: Sequence[str],
    selection: Selection | None = None,
    predictions_file: str | None = None,
) -> list[dict[str, Any]]:
    """Runs `meshrun eval --eval_file`. Returns the metrics of each checkpoint on each file."""
    model, settings = trained.model, trained.settings
    objective = objectives.chosen(settings)
    if not objective.reads_text:
        console.say(f"Decoding: {model.search}")
    elif selection or predictions_file:
        raise UsageError(
            f"The objective {objective.name} reads plain text, which gives "
            f"{' and '.join(TEXT_METRICS)} and no predictions. "
            "For a file of pairs, add --objective=pairs."
        )
    records = []
    # Once, since a pattern may match the predictions of an earlier checkpoint.
    options = ReadOptions.of(settings)
    paired = () if objective.reads_text else patterns
    files = {pattern: InputFiles(pattern, options, needs_target=True) for pattern in paired}
    for index, step in enumerate(trained.each_checkpoint()):
        saved = predictions_file
        if saved and index:  # A later checkpoint's must not replace the first's.
            saved = f"-{step}".join(os.path.splitext(saved))
        for pattern in patterns:
            if objective.reads_text:
                rows = text_rows(model, pattern, objective, settings)
                count, measured = len(rows["targets"]), Measured(row_metrics(model, rows))
            else:
                count, measured = _evaluate_pairs(model, files[pattern], selection, saved)
            counted = console.counted(count, "packed row" if objective.reads_text else "example")
            metric_report.show(f"{pattern} ({counted}) at step {step:,}", measured)
            file = {"file": pattern} if len(patterns) > 1 else {}
            records.append({"step": step, **file, "examples": count, **measured.as_json()})
    return records


def _evaluate_pairs(
    model: TextModel, files: InputFiles, asked: Selection | None, predictions_file: str | None
) -> tuple[int, Measured]:
    rows = list(files.to_measure_on()) if hosts.is_first() else []
    pairs = hosts.from_first([(row.input, row.target) for row in rows])
    count = len(set(reference_rows.example_numbers(pairs)))
    metric_report.say_how_merged(len(pairs), count)
    targets, labels = [target for _, target in pairs], model.runner.job.settings.model.labels
    selection = (asked or Selection.suiting(targets)).for_targets(targets, labels)
    if selection.is_loss_alone and not predictions_file:  # Nothing is decoded.
        loss = loss_per_token(model, model.scored_examples(pairs))
        return count, Measured({text_metrics.LOSS: loss})
    measured, predictions = pair_metrics(model, pairs, selection)
    if predictions_file:
        form = Format.of(predictions_file)
        with record_writer(predictions_file, form, files.column_names, files.paths) as writer:
            for row, prediction in zip(rows, predictions, strict=hosts.is_first()):
                writer.write(row, {"prediction": prediction})
        line_output.report_written(writer.count, "prediction", predictions_file)
    # After the predictions are saved, since a function of the user's may fail.
    measured.values |= own_metrics.measure(selection.own, pairs, predictions)
    if not selection.is_loss_alone:
        metric_report.check_classes(targets, predictions)
    return count, measured


def pair_metrics(
    model: TextModel, pairs: Sequence[tuple[str, str]], selection: Selection
) -> tuple[Measured, list[str]]:
    """Returns the metrics, and the prediction for each pair.

    Pairs that are one example share a prediction, and each counts in the loss, as in training.
    Pairs reach other hosts as JSON, with one reference each, so the first host's figures count.
    """
    numbers = reference_rows.example_numbers(pairs)
    inputs, targets = zip(*reference_rows.merge(pairs, numbers), strict=True)
    predictions = model.predict(inputs)
    as_written = spelling.of_vocabulary(model.vocabularies.targets)
    measured = text_metrics.measure(targets, predictions, selection, as_written)
    if text_metrics.LOSS in selection.names:
        loss = loss_per_token(model, model.examples_after_predicting(pairs))
        measured.values = {text_metrics.LOSS: loss, **measured.values}
    return measured, [predictions[number] for number in numbers]


def loss_per_token(model: TextModel, examples: Sequence[Example]) -> float:
    return -sum(model.score(examples)) / max(1, sum(map(score.token_count, examples)))


def text_rows(
    model: TextModel,
    pattern: str,
    objective: Objective,
    settings: Settings,
    limit: int | None = None,
) -> packing.Features:
    """Returns plain text as packed rows under an objective, with the same noise every time.

    With a `limit`, the rows come from the first shuffle window alone.
    """
    lengths = objective.row_lengths(model.lengths)
    unseeded = settings.updated(seed=0)
    paths = text_lines.expand(pattern, dataset_folders.VALIDATION)
    dataset_folders.announce_split(pattern, dataset_folders.VALIDATION)
    data = file_data.open_files(paths, objective, lengths, model.vocabularies, unseeded)
    with contextlib.closing(data):
        windows = [next(data.every_row())] if limit else list(data.every_row())
    own = {n: np.concatenate([rows[n] for rows in windows])[:limit] for n in sorted(data.features)}
    if hosts.share().count == 1:
        return own
    shares = hosts.gather({name: rows.tolist() for name, rows in own.items()})
    return {name: np.concatenate([s[name] for s in shares], dtype=np.int32)[:limit] for name in own}


def row_metrics(model: TextModel, rows: packing.Features) -> Metrics:
    size = model.runner.job.plan.microbatch_size
    starts = range(0, len(rows["targets"]), size)
    values = perplexity(model, ({n: x[i : i + size] for n, x in rows.items()} for i in starts))
    return {"loss": -values["neg_log_perplexity"], "token_accuracy": 100 * values["token_accuracy"]}


def perplexity(model: TextModel, batches: Iterable[packing.Features], calls: int = 1) -> Metrics:
    """Returns the original's metrics. As there, the loss is divided by `calls` microbatches."""
    parts = collections.defaultdict(list)
    for features in batches:
        model.check_int8_on(_first_examples(features, model.scoring().features))
        padded = packing.pad_rows(features, model.runner.job.plan.microbatch_size)
        for name, value in model.runner.run(program_kinds.perplexity(features), padded).items():
            parts[name].append(np.ravel(value))
    if not parts:
        raise UsageError("The evaluation data is empty. Check its files.")
    sums = {name: np.concatenate(values).astype(np.float64) for name, values in parts.items()}
    tokens = sums["tokens"]
    values = {
        "loss": sums["loss"].sum() / calls,
        "neg_log_perplexity": -sums["entropy"].sum() / tokens.sum(),
        "token_accuracy": sums["correct"].sum() / tokens.sum(),
        "sequence_accuracy": (sums["correct"] == tokens)[tokens > 0].mean(),
        "mean_label": sums["labels"].sum() / tokens.sum(),
        "num_eval_tokens": tokens.sum(),
        "max_targets_length": tokens.max(),
    }
    return {name: float(value) for name, value in values.items()}


def _first_examples(rows: packing.Features, names: Sequence[str]) -> list[Example]:
    """Returns the first example of each row, which may be packed."""

    def first(name: str, row: int) -> list[int]:
        segments = rows.get(f"{name}_segmentation", rows[name] != 0)[row]
        return list(rows[name][row][segments == 1].tolist())

    return [{name: first(name, row) for name in names} for row in range(len(rows["targets"]))]


def show(name: str, step: int, values: Mapping[str, float]) -> None:
    metric_report.show(f"{name} at step {step:,}", Measured(dict(values)))
