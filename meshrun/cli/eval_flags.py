"""The flags of `meshrun eval`: which go together, and the metrics that they select."""

import argparse
from collections.abc import Mapping
from typing import Any

from meshrun.data.readers.read_options import SAVED_WITH_MODEL
from meshrun.data.writers import line_output
from meshrun.errors import UsageError
from meshrun.inference.metrics.text_metrics import DEFAULT, LOSS, Selection
from meshrun.settings import sections
from meshrun.settings.gin_names import Kind

Given = Mapping[str, Any]
_FOR_ONE_FILE = ("save_predictions", "predictions_file")
_FOR_FILES = ("metrics", "bleu_tokenizer", *_FOR_ONE_FILE)
_WITHOUT_MODEL = {
    *("eval_file", "predictions_file", "output_file", "metrics", "bleu_tokenizer", "verbose"),
    *sections.names_of(Kind.DATA),
    *SAVED_WITH_MODEL,
    *("device", "cpu_devices"),  # A script may give these to every command.
}


def check(given: Given) -> None:
    files, saved = given.get("eval_file", []), given.get("save_predictions")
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


def selection(flags: argparse.Namespace) -> Selection | None:
    """None if the flags leave it open."""
    if flags.metrics is None and not flags.bleu_tokenizer:
        return None
    names = DEFAULT if flags.metrics is None else flags.metrics
    return Selection.checked(names, flags.bleu_tokenizer)


def selection_without_model(flags: argparse.Namespace) -> Selection:
    if LOSS in (flags.metrics or []):
        raise UsageError("The loss needs a model. Leave it out, or --predictions_file.")
    return selection(flags) or Selection()
