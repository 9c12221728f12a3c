"""`meshrun rank`."""

import dataclasses

from meshrun.checkpoints.selection import AUTO
from meshrun.commands import requests
from meshrun.commands.with_model import trained_model
from meshrun.data.readers import ReadOptions
from meshrun.data.readers.columns.templates import Template
from meshrun.data.readers.input_files import InputFiles
from meshrun.errors import UsageError
from meshrun.inference import rank_prompt
from meshrun.models import usage


def run(flags: requests.Flags) -> None:
    rank_prompt.check_answers(flags.answers)
    if flags.input_column:
        raise UsageError("Ranking reads two columns. Name them in --input_template.")
    flags.input_template = flags.input_template or _saved_template(flags) or _for_columns(flags)
    rank_prompt.query_field(Template.parse(flags.input_template, "input_template"))
    with trained_model(flags, "score", flags.input_file, reads_pairs=False) as trained:
        from meshrun.inference.rank import rank_file

        rank_file(trained, flags.input_file, flags.output_file, flags.answers)


def _saved_template(flags: requests.Flags) -> str | None:
    if flags.input_template is not None:  # An empty one sets the model's aside.
        return None
    if flags.pretrained:
        return usage.of_model(flags.pretrained, flags.lora_base).get("input_template")
    step = AUTO if flags.checkpoint_step is None else flags.checkpoint_step
    return usage.in_config(flags.model_dir, step).get("input_template") if flags.model_dir else None


def _for_columns(flags: requests.Flags) -> str:
    """Returns monoT5's template, with the names that the first file gives its two columns."""
    options = ReadOptions.of(requests.settings_of(flags))
    files = InputFiles(flags.input_file[0], dataclasses.replace(options, input_column="1"), False)
    first = next(files.records(files.reader()), None)
    return rank_prompt.template_for_columns(list(first.columns) if first else [], files.pattern)
