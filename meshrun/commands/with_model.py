"""Opens the trained model for a command that reads files and writes results."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from meshrun.commands import requests
from meshrun.data.readers.text_lines import STANDARD_INPUT
from meshrun.data.writers import line_output
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.launch import route

if TYPE_CHECKING:
    from meshrun.inference.trained_model import TrainedModel


def input_files(flags: requests.Flags, purpose: str) -> list[str]:
    """Returns --input_file's, or else standard input."""
    files: list[str] = flags.input_file or [STANDARD_INPUT]
    if STANDARD_INPUT in files and sys.stdin.isatty():
        raise UsageError(f"There is nothing to {purpose}. Give --input_file, or pipe lines in.")
    return files


@contextlib.contextmanager
def trained_model(
    flags: requests.Flags, mode: str, files: Sequence[str], reads_pairs: bool
) -> Iterator["TrainedModel"]:
    if flags.output_file:
        line_output.check_destination(flags.output_file, files)
    with (
        console.stdout_reserved(flags.output_file == line_output.STANDARD_OUTPUT),
        route.trained_model(requests.inference(flags, mode, files, reads_pairs)) as trained,
    ):
        yield trained
