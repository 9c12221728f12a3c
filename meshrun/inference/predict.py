"""Predictions for the rows of a table, or the lines of a file."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from meshrun.data.readers import ReadOptions, input_files
from meshrun.data.readers.pairs import Record
from meshrun.data.writers import line_output
from meshrun.data.writers.record_output import Format, RecordWriter, record_writer
from meshrun.errors import UsageError
from meshrun.inference import choices as choosing
from meshrun.inference import score
from meshrun.inference.decoding import search_rules
from meshrun.inference.runner import chunks
from meshrun.inference.text_model import TextModel
from meshrun.inference.trained_model import TrainedModel
from meshrun.io import console
from meshrun.settings import Settings

Result = dict[str, Any]
Predictor = Callable[[list[str]], Iterable[Result]]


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
    for _ in trained.each_checkpoint():
        with record_writer(output_file, form, files.column_names, files.paths) as writer:
            empty = _write_predictions(trained, predictor, files, writer)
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
            empty = _write_predictions(trained, predictor, records, writer, repeats)
            line_output.require_some(writer.count, input_file)
        _report(writer.count, empty, path)


def _write_predictions(
    trained: TrainedModel,
    predictor: Predictor,
    records: Iterable[Record],
    writer: RecordWriter,
    repeats: int = 1,
) -> int:
    """Writes a prediction for each record, and returns how many were empty."""
    empty = 0
    each = trained.settings.launch.num_samples * trained.settings.launch.n_best * repeats
    for window in score.windows_of(trained.model, records, each):
        results = predictor([record.input for record in window])
        repeated = (record for record in window for _ in range(repeats))
        for record, result in zip(repeated, results, strict=True):
            writer.write(record, result)
            empty += not result["prediction"].strip()
    return empty


def _report(count: int, empty: int, path: str) -> None:
    line_output.report_written(count, "prediction", path)
    if empty > count / 2:
        console.warn(f"{empty:,} of them are empty. Check the checkpoint and the task prefix.")


def _has_candidates(settings: Settings) -> bool:
    return settings.launch.n_best > 1 or settings.launch.num_samples > 1


def _format_for(form: Format, settings: Settings) -> Format:
    """Returns JSON in place of plain lines, if a result has more than the prediction."""
    has_more = settings.launch.log_probs or _has_candidates(settings)
    return Format.JSON if form is Format.LINES and has_more else form


def _decoder(trained: TrainedModel, repeats: int = 1) -> Predictor:
    model, launch = trained.model, trained.settings.launch
    if launch.n_best > model.search.beam_size:
        raise UsageError(f"--n_best={launch.n_best} needs as many beams. Raise --beam_size.")
    search_rules.check_samples(launch.num_samples, model.search.temperature)
    console.say(f"Decoding: {model.search}")

    def decode(texts: list[str]) -> Iterable[Result]:
        together = model.stream(texts, launch.n_best, launch.num_samples * repeats)
        found = (own for every in together for own in chunks(every, len(every) // repeats))
        if not (launch.log_probs or _has_candidates(trained.settings)):
            return ({"prediction": candidates[0]} for candidates in found)
        scored = _with_log_probs(model, [t for t in texts for _ in range(repeats)], list(found))
        if _has_candidates(trained.settings):
            return ({**group[0], "candidates": group} for group in scored)
        return (group[0] for group in scored)

    return decode


def _chooser(trained: TrainedModel, choices: Sequence[str], form: Format) -> Predictor:
    model = trained.model
    choosing.require_distinct_tokens(model, choices)

    def choose(texts: list[str]) -> Iterator[Result]:
        found = choosing.probabilities(model, texts, choices)
        best = [choosing.likeliest(probabilities) for probabilities in found]
        results: list[Result] = [{"prediction": choice} for choice in best]
        if trained.settings.launch.log_probs:
            results = [group[0] for group in _with_log_probs(model, texts, [[b] for b in best])]
        for result, probabilities in zip(results, found, strict=True):
            if form is Format.CSV:
                yield result | {f"probability_{name}": p for name, p in probabilities.items()}
            else:
                yield result | {"probabilities": probabilities}

    return choose


def _with_log_probs(
    model: TextModel, texts: Sequence[str], candidates: list[list[str]]
) -> Iterator[list[Result]]:
    # Scoring the text, not the decoded ids, is what makes it equal to `meshrun score`.
    pairs = [(text, one) for text, found in zip(texts, candidates, strict=True) for one in found]
    scores = model.score(score.examples_after_predicting(model, pairs))
    results = ({"prediction": p[1], "log_prob": s} for p, s in zip(pairs, scores, strict=True))
    return (list(itertools.islice(results, len(found))) for found in candidates)
