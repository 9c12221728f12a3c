"""Log-probabilities of targets, given their inputs."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from meshrun import console, hosts
from meshrun.compat import mtf_utils
from meshrun.data import line_output, text_lines
from meshrun.data.pairs import ExampleReader
from meshrun.errors import UsageError, blame_input
from meshrun.modes import inference_setup, task_examples, training_data
from meshrun.modes.predict import lines_of
from meshrun.modes.runner import Example
from meshrun.modes.session import Session
from meshrun.modes.text_model import TextModel


def score(session: Session, input_file: str, target_file: str | None, output_file: str) -> None:
    """`meshrun score`: from a file of pairs, or from two files of lines."""
    pairs: Iterable[tuple[str, str]]
    if target_file:
        pairs = _in_step(lines_of(session, input_file), lines_of(session, target_file))
    else:
        pairs = pairs_of(session, input_file)
    run = inference_setup.set_up(session, "score", only_one=True)
    for _ in run.each_checkpoint():
        count = 0
        with line_output.line_writer(output_file, filter(None, [input_file, target_file])) as write:
            for window in run.model.runner.windows(run.model.scoring(use_predict_fn=True), pairs):
                scores = run.model.score(run.model.scored_examples(window), use_predict_fn=True)
                write(str(np.float32(value)) for value in scores)
                count += len(window)
            line_output.require_some(count, input_file)
        line_output.report_written(count, "score", output_file)


def pairs_of(session: Session, pattern: str) -> Iterator[tuple[str, str]]:
    if pattern == text_lines.STANDARD_INPUT:
        raise UsageError(
            "A file of pairs is read twice, so it cannot be standard input. Name a file."
        )
    reader = ExampleReader(training_data.read_options(session))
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


def score_from_strings(session: Session) -> Any:
    bindings = session.bindings

    def texts(name: str) -> list[str] | None:
        value = bindings.get(f"score_from_strings.{name}")
        if isinstance(value, str):
            return list(lines_of(session, session.config.path(f"score_from_strings.{name}")))
        return None if value is None else list(value)

    pairs = _matched(texts("inputs"), texts("targets") or [])
    save = session.config.function("score_from_strings.score_postprocess_fn", mtf_utils.save_scores)
    score_eos = bindings.get("score_from_strings.score_eos", True)
    run = inference_setup.set_up(session, "score", only_one=True)
    if bindings.peek("score_from_strings.inputs") is None and not run.model.model.is_language_model:
        raise UsageError("This model scores targets given inputs. Bind score_from_strings.inputs.")
    return _saved(run, run.model.scored_examples(pairs, score_eos), save)


def score_from_dataset(session: Session) -> Any:
    config = session.config
    source = task_examples.Source.bound_to(session, "score_from_dataset.score_dataset_fn")
    save = config.function("score_from_dataset.score_postprocess_fn", mtf_utils.save_scores)
    run = inference_setup.set_up(session, "score", source.task, only_one=True)
    tasks = source.load(run.model, config.text("run.dataset_split") or "train")
    features = list(run.model.scoring().limits)
    return _saved(run, [example for task in tasks for example in task.ids(features)], save)


def _saved(run: inference_setup.Inference, examples: Sequence[Example], save: Any) -> Any:
    """Hands the results to Mesh-TF's `save_scores`, or to the user's function in its place."""
    bindings, model = run.job.session.bindings, run.model
    bindings.mark_read("save_scores.save_example_text", "save_scores_to_tfrecords.scores_filename")
    if bindings.get("save_scores.scores_filename") is not None:
        run.job.session.config.path("save_scores.scores_filename")
    saved = None
    for _ in run.each_checkpoint():
        results = [
            {"scores": value, "targets": _padded(model, example["targets"])}
            for example, value in zip(
                examples, model.score(examples, use_predict_fn=True), strict=True
            )
        ]
        with blame_input("Cannot save the scores"):
            saved = save(results, model.vocabularies.for_mesh_tf) if hosts.is_first() else None
        console.say(f"Scored {console.counted(len(results), 'example')}.")
    return saved


def _padded(model: TextModel, ids: Sequence[int]) -> np.ndarray:
    return np.pad(np.array(ids, np.int32), (0, model.lengths["targets"] - len(ids)))


def _matched(inputs: list[str] | None, targets: list[str]) -> list[tuple[str, str]]:
    """The original's rule: each input may have several targets, or all may share one."""
    if not targets or inputs == []:
        raise UsageError("There is nothing to score. Check the inputs and the targets.")
    inputs = inputs or [""]
    if len(targets) == 1:
        targets = targets * len(inputs)
    each, left_over = divmod(len(targets), len(inputs))
    if left_over:
        raise UsageError(
            f"There are {len(inputs):,} inputs and {len(targets):,} targets. "
            "Give one target, or the same number of them for each input."
        )
    return [(inputs[index // each], target) for index, target in enumerate(targets)]


def _in_step(inputs: Iterator[str], targets: Iterator[str]) -> Iterator[tuple[str, str]]:
    for number, (text, target) in enumerate(itertools.zip_longest(inputs, targets)):
        if text is None or target is None:
            shorter = "--input_file" if text is None else "--target_file"
            raise UsageError(f"{shorter} ends after line {number:,}. Give both as many lines.")
        yield text, target
