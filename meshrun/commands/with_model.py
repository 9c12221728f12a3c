"""Opens the trained model for a command that reads files and writes results."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from meshrun.commands import requests
from meshrun.data.writers import line_output
from meshrun.io import console
from meshrun.launch import route

if TYPE_CHECKING:
    from meshrun.inference.trained_model import TrainedModel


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
