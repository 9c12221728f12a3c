"""Metrics of a file of predictions, whatever made them. No model takes part."""

from collections.abc import Iterator
from typing import Any

from meshrun.data.readers import ReadOptions
from meshrun.data.readers.columns.cells import References, references
from meshrun.data.readers.columns.columns import ColumnError
from meshrun.data.readers.formats.formats import has_table_name
from meshrun.data.readers.input_files import InputFiles, line_record, lines_of
from meshrun.data.readers.record import Record
from meshrun.data.writers import line_output, record_output
from meshrun.errors import UsageError
from meshrun.inference.metrics import (
    metric_report,
    own_metrics,
    reference_rows,
    spelling,
    text_metrics,
)
from meshrun.inference.metrics.text_metrics import Selection
from meshrun.io import console
from meshrun.settings import Settings

_COLUMN = "prediction"


def evaluate_predictions(
    predictions_file: str, eval_file: str, settings: Settings, selection: Selection | None
) -> dict[str, Any]:
    """Runs `meshrun eval --predictions_file`. The flags for files describe the `eval_file`."""
    gold = list(InputFiles(eval_file, ReadOptions.of(settings), needs_target=True).to_measure_on())
    pairs = [(row.input, row.target) for row in gold]
    numbers = reference_rows.example_numbers(pairs).tolist()
    examples = reference_rows.merge(pairs, numbers)
    metric_report.say_how_merged(len(gold), len(examples))
    given = _read(predictions_file)
    if len(given) == len(examples):
        first_rows = dict(zip(reversed(numbers), reversed(gold), strict=True))
        numbers = sorted(first_rows)
        gold = [first_rows[number] for number in numbers]
    if len(given) != len(gold):
        rows = f" in {len(gold):,} rows" if len(gold) > len(examples) else ""
        raise UsageError(
            f"{predictions_file} has {console.counted(len(given), 'prediction')}, and {eval_file} "
            f"has {console.counted(len(examples), 'example')}{rows}. Give one for each, in the "
            "same order."
        )
    if not _is_plain(predictions_file):
        _check_order(predictions_file, given, gold)
    # An example's rows have one prediction, unless they were sampled. Then each sample counts.
    answers = dict.fromkeys(zip(numbers, (row.input.strip() for row in given), strict=True))
    targets = [examples[number][1] for number, _ in answers]
    predictions = [text for _, text in answers]
    if record_output.Format.of(predictions_file) is record_output.Format.CSV:
        # On both sides, since one saved table may be both files.
        unguarded = (map(record_output.without_formula_guard, references(t)) for t in targets)
        targets = [References.of(list(texts)) for texts in unguarded]
        predictions = list(map(record_output.without_formula_guard, predictions))
    metric_report.check_classes(targets, predictions)
    chosen = (selection or Selection.suiting(targets)).for_targets(targets, settings.model.labels)
    as_written = spelling.of_predictions(predictions)
    measured = text_metrics.measure(targets, predictions, chosen, as_written)
    inputs = [examples[number][0] for number, _ in answers]
    answered = list(zip(inputs, targets, strict=True))
    measured.values |= own_metrics.measure(chosen.own, answered, predictions)
    metric_report.show(f"{predictions_file} ({console.counted(len(answers), 'example')})", measured)
    return {"examples": len(answers), **measured.as_json()}


def _read(pattern: str) -> list[Record]:
    """Reads the predictions, each as a record's `input`."""
    if _is_plain(pattern):
        return [line_record(line_output.unescaped(line)) for line in lines_of(pattern, None)]
    options = ReadOptions(input_column=_COLUMN)
    try:
        with console.muted():  # The reader's notes are about a model's inputs.
            return list(InputFiles(pattern, options, needs_target=False))
    except ColumnError as error:
        raise UsageError(
            f"{pattern} has no column named {_COLUMN!r}. Name it so, or give a .txt file with one "
            "prediction on each line."
        ) from error


def _is_plain(pattern: str) -> bool:
    """Returns whether the file has bare lines, which `predict` also writes to a .tsv file."""
    if not pattern.lower().endswith(".tsv"):
        return not has_table_name(pattern)
    lines = list(lines_of(pattern, None))
    return lines[:1] != [_COLUMN] and not any("\t" in line for line in lines)


def _check_order(pattern: str, given: list[Record], gold: list[Record]) -> None:
    """Checks by the columns that both files have that their rows are in the same order."""
    for found, wanted, is_input in _shared_columns(given, gold):
        is_reordered = sorted(found) == sorted(wanted)
        for number, (theirs, ours) in enumerate(zip(found, wanted, strict=True), 1):
            # A template may have put more words around an input.
            if (is_reordered and theirs != ours) or (is_input and ours not in theirs):
                raise UsageError(
                    f"Prediction {number:,} of {pattern} is for {console.quoted(theirs)}, and that "
                    f"example is {console.quoted(ours)}. Give the predictions for the --eval_file, "
                    "in the same order."
                )


def _shared_columns(
    given: list[Record], gold: list[Record]
) -> Iterator[tuple[list[str], list[str], bool]]:
    """Yields a column of each file, and whether the examples' inputs are made from it."""
    inputs = [_cell_text(row.input) for row in gold]
    for name in given[0].columns:
        found = [_cell_text(row.columns.get(name)) for row in given]
        if name != _COLUMN and name in gold[0].columns:
            wanted = [_cell_text(row.columns.get(name)) for row in gold]
            is_input = all(map(str.__contains__, inputs, wanted))
            yield found, wanted, is_input and wanted != [_cell_text(row.target) for row in gold]
        elif name == "input":  # `predict` writes it, whatever the column was called.
            yield found, inputs, False


def _cell_text(cell: Any) -> str:
    return record_output.without_formula_guard(" ".join(str("" if cell is None else cell).split()))
