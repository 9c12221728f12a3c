"""`meshrun report`."""

from meshrun.commands.requests import Flags
from meshrun.report import page


def run(flags: Flags) -> None:
    page.write([*flags.model_dirs, *flags.model_dir], flags.output_file)
