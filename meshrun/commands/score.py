"""`meshrun score`."""

from meshrun.commands.requests import Flags
from meshrun.commands.with_model import trained_model


def run(flags: Flags) -> None:
    targets = flags.target_files or ()
    with trained_model(flags, "score", [*flags.input_file, *targets], not targets) as trained:
        from meshrun.inference.score import score_file

        score_file(trained, flags.input_file, targets, flags.output_file)
