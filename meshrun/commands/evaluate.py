"""`meshrun eval`: of a model on files or a task, or of a file of predictions."""

from collections.abc import Mapping
from typing import Any

from meshrun.commands import requests
from meshrun.commands.with_model import trained_model
from meshrun.data.readers import SAVED_WITH_MODEL
from meshrun.data.writers import line_output
from meshrun.errors import UsageError
from meshrun.inference.metrics.text_metrics import DEFAULT, LOSS, Selection
from meshrun.io import console
from meshrun.libraries import versions
from meshrun.settings import Section, sections

Given = Mapping[str, Any]
_FOR_ONE_FILE = ("save_predictions", "predictions_file")
_FOR_METRICS = ("metrics", "bleu_tokenizer", "positive_class")
_FOR_FILES = (*_FOR_METRICS, *_FOR_ONE_FILE)
_WITHOUT_MODEL = {
    *("eval_file", "eval_target_file", "predictions_file", "output_file", "verbose"),
    *_FOR_METRICS,
    *sections.names_in(Section.DATA),
    *SAVED_WITH_MODEL,
    *("device", "cpu_devices"),  # A script may give these to every command.
}


def run(flags: requests.Flags) -> None:
    _check(requests.given(flags))
    with console.stdout_reserved(flags.output_file == line_output.STANDARD_OUTPUT):
        records = _measure(flags)
    if flags.output_file:
        line_output.write_lines(flags.output_file, map(line_output.json_line, records))


def _measure(flags: requests.Flags) -> list[dict[str, Any]]:
    if flags.predictions_file:
        from meshrun.inference.metrics.given_predictions import evaluate_predictions

        if LOSS in (flags.metrics or []):
            raise UsageError("The loss needs a model. Leave it out, or --predictions_file.")
        files, selection = (flags.predictions_file, flags.eval_file[0]), _selection(flags)
        return [evaluate_predictions(*files, requests.settings_of(flags), selection)]
    if flags.eval_file:
        selection = _selection(flags)
        with trained_model(flags, "eval", flags.eval_file, reads_pairs=True) as trained:
            from meshrun.inference.evaluate import evaluate_files

            return evaluate_files(trained, flags.eval_file, selection, flags.save_predictions)
    if flags.job or not versions.can_prepare():
        raise UsageError(
            "A task needs all of meshrun, and no --job. Use --eval_file, or install it."
        )
    from meshrun.commands.original import modes

    return list(modes.run_mode("eval", requests.inference(flags, "eval")))


def _check(given: Given) -> None:
    files, saved = given.get("eval_file", []), given.get("save_predictions")
    if "eval_target_file" in given and not files:
        raise UsageError("A task has its own targets. --target_file goes with --eval_file.")
    for name in filter(given.__contains__, _FOR_FILES):
        if not files:
            raise UsageError(
                f"A task has its own metrics. --{name} needs --eval_file in its place."
            )
        if len(files) > 1 and name in _FOR_ONE_FILE:
            raise UsageError(f"--{name} goes with one --eval_file. Run the command for each.")
    if "predictions_file" in given and (unused := sorted(given.keys() - _WITHOUT_MODEL)):
        raise UsageError(
            f"--predictions_file is measured without a model, so --{unused[0]} does not apply. "
            "Leave out one of the two."
        )
    if saved == line_output.STANDARD_OUTPUT:
        raise UsageError("--save_predictions cannot be standard output. Name a file.")
    if output := given.get("output_file"):
        others = [given[name] for name in _FOR_ONE_FILE if name in given]
        line_output.check_destination(output, others)


def _selection(flags: requests.Flags) -> Selection | None:
    """Returns the metrics that the flags ask for, or None if they leave that open."""
    if flags.metrics is None and not (flags.bleu_tokenizer or flags.positive_class):
        return None
    names = DEFAULT if flags.metrics is None else flags.metrics
    return Selection.from_flags(names, flags.bleu_tokenizer, flags.positive_class)
