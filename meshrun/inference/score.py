"""Log-probabilities of targets, given their inputs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from meshrun.data.readers import ReadOptions, line_records, parallel
from meshrun.data.readers.input_files import SeveralInputs, line_record, lines_of, paths_of
from meshrun.data.readers.record import Record
from meshrun.data.readers.text_lines import STANDARD_INPUT
from meshrun.data.writers import line_output
from meshrun.data.writers.record_output import Format, record_writer
from meshrun.inference.progress import Progress
from meshrun.inference.runner import Example
from meshrun.inference.text_model import TextModel
from meshrun.inference.trained_model import TrainedModel
from meshrun.io import console


def score_file(
    trained: TrainedModel, input_files: Sequence[str], target_files: Sequence[str], output_file: str
) -> None:
    """Runs `meshrun score`, on tables of pairs or on inputs and files of targets."""
    model, settings = trained.model, trained.settings
    files = SeveralInputs(input_files, ReadOptions.of(settings), needs_target=not target_files)
    records: Iterable[Record] = files
    if target_files:
        targets = (line for one in target_files for line in lines_of(one, settings.data.encoding))
        sides = [
            (console.listed(input_files), records),
            (console.listed(target_files), map(line_record, targets)),
        ]
        rows = parallel.aligned(sides, line_records.is_blank)
        records = (record._replace(target=line.input) for record, line in rows)
    read = [*files.paths, *(path for one in target_files for path in paths_of(one))]
    form = Format.of(output_file)
    for _ in trained.each_checkpoint():
        with (
            record_writer(output_file, form, files.column_names, read) as writer,
            Progress("score", is_shown=output_file != line_output.STANDARD_OUTPUT) as progress,
        ):
            for window in windows_of(model, records, may_wait=STANDARD_INPUT in read):
                examples = model.scored_examples([(row.input, row.target) for row in window])
                scores = model.score(examples, use_predict_fn=True)
                for record, example, value in zip(window, examples, scores, strict=True):
                    results: dict[str, Any] = {"log_prob": value, "tokens": token_count(example)}
                    if form is Format.LINES:
                        results = {"log_prob": np.float32(value)}  # No digits beyond its precision.
                    elif target_files:
                        results = {"target": record.target, **results}
                    writer.write(record, results)
                progress.add(len(window))
            line_output.require_some(writer.count, console.listed(input_files))
        line_output.report_written(writer.count, "score", output_file)


def windows_of(
    model: TextModel, records: Iterable[Record], results_each: int = 1, **options: bool
) -> Iterator[list[Record]]:
    # Records reach the other hosts as JSON, and so as lists.
    windows = model.runner.windows(records, results_each, **options)
    return ([Record(*row) for row in window] for window in windows)


def token_count(example: Example) -> int:
    """Returns the number of tokens that the example's score sums over."""
    return sum(int(token > 0) for token in example["targets"])
