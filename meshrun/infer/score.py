"""Log-probabilities of targets, given their inputs."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from meshrun import console
from meshrun.data import line_output, text_lines
from meshrun.data.pairs import ExampleReader, ReadOptions
from meshrun.errors import UsageError
from meshrun.infer.predict import lines_of
from meshrun.infer.trained_model import TrainedModel
from meshrun.settings import Settings


def score_file(
    trained: TrainedModel, input_file: str, target_file: str | None, output_file: str
) -> None:
    """From a file of pairs, or from two files of lines."""
    model, encoding = trained.model, trained.settings.encoding
    pairs: Iterable[tuple[str, str]]
    if target_file:
        pairs = _in_step(lines_of(input_file, encoding), lines_of(target_file, encoding))
    else:
        pairs = pairs_of(input_file, trained.settings)
    for _ in trained.each_checkpoint():
        count = 0
        with line_output.line_writer(output_file, filter(None, [input_file, target_file])) as write:
            for window in model.runner.windows(pairs):
                scores = model.score(model.scored_examples(window), use_predict_fn=True)
                write(str(np.float32(value)) for value in scores)
                count += len(window)
            line_output.require_some(count, input_file)
        line_output.report_written(count, "score", output_file)


def pairs_of(pattern: str, settings: Settings) -> Iterator[tuple[str, str]]:
    if pattern == text_lines.STANDARD_INPUT:
        raise UsageError(
            "A file of pairs is read twice, so it cannot be standard input. Name a file."
        )
    reader = ExampleReader(ReadOptions.of(settings))
    paths = text_lines.expand(pattern)

    def read() -> Iterator[tuple[str, str]]:
        count = 0
        for pair in itertools.chain.from_iterable(map(reader.pairs, paths)):
            count += 1
            yield pair
        for note in reader.notes:
            console.notice(note)
        if not count:
            raise UsageError(f"No examples in {pattern}. Check the file.")

    return read()


def _in_step(inputs: Iterator[str], targets: Iterator[str]) -> Iterator[tuple[str, str]]:
    for number, (text, target) in enumerate(itertools.zip_longest(inputs, targets)):
        if text is None or target is None:
            shorter = "--input_file" if text is None else "--target_file"
            raise UsageError(f"{shorter} ends after line {number:,}. Give both as many lines.")
        yield text, target
