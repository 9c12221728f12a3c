"""Metrics of a file of predictions, whatever made them. No model takes part."""

from typing import Any

from meshrun import console
from meshrun.data import line_output, record_output
from meshrun.data.cells import References, references
from meshrun.data.input_files import InputFiles, line_record, lines_of
from meshrun.data.pairs import ColumnError, ReadOptions, Record, has_table_name
from meshrun.errors import UsageError
from meshrun.infer import metric_report, text_metrics
from meshrun.infer.text_metrics import Selection
from meshrun.settings import Settings

_COLUMN = "prediction"


def evaluate_predictions(
    predictions_file: str, eval_file: str, settings: Settings, selection: Selection
) -> dict[str, Any]:
    """`meshrun eval --predictions_file`. The flags for files describe the `eval_file`."""
    gold = list(InputFiles(eval_file, ReadOptions.of(settings), needs_target=True).to_measure_on())
    given = _read(predictions_file)
    if len(given) != len(gold):
        raise UsageError(
            f"{predictions_file} has {console.counted(len(given), 'prediction')}, and {eval_file} "
            f"has {console.counted(len(gold), 'example')}. Give one for each, in the same order."
        )
    targets, predictions = [row.target for row in gold], [row.input for row in given]
    if record_output.Format.of(predictions_file) is record_output.Format.CSV:
        # On both sides, since one saved table may be both files.
        unguarded = (map(record_output.without_formula_guard, references(t)) for t in targets)
        targets = [References.of(list(texts)) for texts in unguarded]
        predictions = list(map(record_output.without_formula_guard, predictions))
    _warn_of_other_inputs(predictions_file, given, gold)
    measured = text_metrics.measure(targets, predictions, selection)
    metric_report.note_pitfalls(targets, predictions, selection)
    metric_report.show(f"{predictions_file} ({console.counted(len(gold), 'example')})", measured)
    return {"examples": len(gold), **measured.as_json()}


def _read(pattern: str) -> list[Record]:
    """Each record's `input` is the prediction."""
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
    """`predict` writes bare lines to a .tsv file, as it does to a .txt file."""
    if not pattern.lower().endswith(".tsv"):
        return not has_table_name(pattern)
    lines = list(lines_of(pattern, None))
    return lines[:1] != [_COLUMN] and not any("\t" in line for line in lines)


def _is_part(cell: Any, text: str) -> bool:
    return type(cell) is str and bool(cell.strip()) and cell.strip() in text


def _warn_of_other_inputs(pattern: str, given: list[Record], gold: list[Record]) -> None:
    """Rows are matched by their order, so a sorted file would get wrong figures in silence."""
    if _is_plain(pattern):
        return
    for number, (row, example) in enumerate(zip(given, gold, strict=True), 1):
        shared = (row.columns.keys() & example.columns.keys()) - {_COLUMN}
        # A template's input is no one column, but holds the text of each that it is made from.
        held = (name for name in shared if _is_part(example.columns[name], example.input))
        for name in sorted(held):
            found, wanted = (
                record_output.without_formula_guard(str(text).strip())
                for text in (row.columns[name], example.columns[name])
            )
            if found not in (wanted, example.input):
                console.warn(
                    f"Prediction {number:,} is for {console.quoted(found)}, and that example is "
                    f"{console.quoted(wanted)}. Check that both files have the same order."
                )
                return
