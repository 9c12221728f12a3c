"""Predictions for the rows of a table, or the lines of a file."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from meshrun.data.readers import ReadOptions, input_files
from meshrun.data.readers.record import Record
from meshrun.data.readers.text_lines import STANDARD_INPUT
from meshrun.data.writers import line_output
from meshrun.data.writers.record_output import Format, RecordWriter, record_writer
from meshrun.inference import choices as choosing
from meshrun.inference import generation, score
from meshrun.inference.decoding import search_rules
from meshrun.inference.progress import Progress
from meshrun.inference.trained_model import TrainedModel
from meshrun.io import console
from meshrun.settings import Settings

Result = dict[str, Any]


class Predictor(NamedTuple):
    predict: Callable[[list[str], Progress], Iterable[Result]]
    weight: int  # How many ordinary inputs each counts for, in a window.
    repeats: int = 1


def predict_file(
    trained: TrainedModel,
    patterns: Sequence[str],
    output_file: str,
    choices: Sequence[str] | None = None,
) -> None:
    """Runs `meshrun predict`."""
    settings = trained.settings
    form = _format_for(Format.of(output_file), settings)
    predictor = _chooser(trained, choices, form) if choices else _decoder(trained)
    files = input_files.SeveralInputs(patterns, ReadOptions.of(settings), needs_target=False)
    is_piped, is_printed = STANDARD_INPUT in patterns, output_file == line_output.STANDARD_OUTPUT
    for _ in trained.each_checkpoint():
        with record_writer(output_file, form, files.column_names, files.paths) as writer:
            empty = _write_predictions(trained, predictor, files, writer, is_piped, is_printed)
            line_output.require_some(writer.count, console.listed(patterns))
        _report(writer.count, empty, output_file)


def predict_lines(trained: TrainedModel, input_file: str, output_file: str, repeats: int) -> None:
    """Runs the original's `infer`: reads whole lines, and writes a file for each checkpoint."""
    settings = trained.settings
    form = _format_for(Format.JSON if output_file.endswith(".jsonl") else Format.LINES, settings)
    predictor = _decoder(trained, repeats)
    if settings.model.input_template:
        console.warn(
            "This mode reads whole inputs, as the original does. "
            "To apply the model's input template, use `meshrun predict`."
        )
    # Once, since the pattern may match an earlier step's output.
    paths = input_files.paths_of(input_file)
    for step in trained.each_checkpoint():
        path = f"{output_file}-{step}"
        files = (input_files.lines_of(one, settings.data.encoding) for one in paths)
        records = map(input_files.line_record, itertools.chain.from_iterable(files))
        with record_writer(path, form, list, paths) as writer:
            empty = _write_predictions(trained, predictor, records, writer)
            line_output.require_some(writer.count, input_file)
        _report(writer.count, empty, path)


def _write_predictions(
    trained: TrainedModel,
    predictor: Predictor,
    records: Iterable[Record],
    writer: RecordWriter,
    is_piped: bool = False,
    is_printed: bool = False,
) -> int:
    """Writes the results of each record, and returns how many predictions were empty."""
    empty = 0
    windows = score.windows_of(
        trained.model, records, predictor.weight, may_wait=is_piped, grow=is_printed
    )
    # A pipe sets its own pace, and results on a terminal show theirs.
    is_quiet = is_piped or (is_printed and sys.stdout.isatty())
    with Progress("prediction", is_shown=not is_quiet) as progress:
        for window in windows:
            repeated = [record for record in window for _ in range(predictor.repeats)]
            results = predictor.predict([record.input for record in repeated], progress)
            for record, result in zip(repeated, results, strict=True):
                writer.write(record, result)
                empty += not result["prediction"].strip()
    return empty


def _report(count: int, empty: int, path: str) -> None:
    line_output.report_written(count, "prediction", path)
    if empty > count / 2:
        console.warn(f"{empty:,} of them are empty. Check the checkpoint and the task prefix.")


def _format_for(form: Format, settings: Settings) -> Format:
    """Returns JSON in place of plain lines, if a result has more than the prediction."""
    has_more = search_rules.wanted_by(settings).log_probs
    return Format.JSON if form is Format.LINES and has_more else form


def _decoder(trained: TrainedModel, repeats: int = 1) -> Predictor:
    model, wanted = trained.model, search_rules.wanted_by(trained.settings)
    search_rules.check_wanted(wanted, model.search)
    console.say(f"Decoding: {model.search}")

    def decode(texts: list[str], progress: Progress) -> Iterable[Result]:
        found = generation.candidates(model, texts, wanted, progress.add)
        if not wanted.log_probs:
            return ({"prediction": group[0].text} for group in found)
        groups = list(found)
        scored = (
            [{"prediction": one.text, "log_prob": value} for one, value in zip(*pair, strict=True)]
            for pair in zip(groups, generation.log_probs(model, texts, groups), strict=True)
        )
        return (every[0] | ({"candidates": every} if wanted.count > 1 else {}) for every in scored)

    return Predictor(decode, wanted.count * repeats, repeats)


def _chooser(trained: TrainedModel, choices: Sequence[str], form: Format) -> Predictor:
    model = trained.model
    choosing.require_distinct_tokens(model, choices)

    def choose(texts: list[str], progress: Progress) -> Iterator[Result]:
        found = choosing.probabilities(model, texts, choices)
        best = [choosing.likeliest(probabilities) for probabilities in found]
        results: list[Result] = [{"prediction": choice} for choice in best]
        if trained.settings.launch.log_probs:
            examples = model.examples_after_predicting(list(zip(texts, best, strict=True)))
            for result, value in zip(results, model.score(examples), strict=True):
                result["log_prob"] = value
        progress.add(len(texts))
        for result, probabilities in zip(results, found, strict=True):
            if form is Format.CSV:
                yield result | {f"probability_{name}": p for name, p in probabilities.items()}
            else:
                yield result | {"probabilities": probabilities}

    return Predictor(choose, choosing.weight_in_a_window(choices))
