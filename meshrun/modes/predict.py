"""Predictions from a file or from a task."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from meshrun import console
from meshrun.compat import mtf_utils
from meshrun.config.origin import CHOSEN
from meshrun.data import line_output, text_lines
from meshrun.errors import UsageError
from meshrun.modes import inference_setup, task_examples
from meshrun.modes.session import Session
from meshrun.modes.text_model import TextModel

_DECODE_FN = "infer_model.decode_fn"


def predict(session: Session, input_file: str, output_file: str) -> None:
    """`meshrun predict`: one checkpoint, and exactly the file that was named."""
    _from_file(session, input_file, output_file, name_by_step=False)


def infer(session: Session) -> None:
    """The original's mode of that name."""
    bindings = session.bindings
    bindings.mark_read(_DECODE_FN)
    if bindings.refers_to(_DECODE_FN, mtf_utils.decode_from_dataset):
        _from_task(session)
        return
    if bindings.peek(_DECODE_FN) and not bindings.refers_to(_DECODE_FN, mtf_utils.decode_from_file):
        raise UsageError(
            f"{_DECODE_FN} is your own function, which needs an Estimator. "
            "Use @decode_from_file or @decode_from_dataset, or bind run.predict_fn."
        )
    files = [session.config.path(f"decode_from_file.{end}_filename") for end in ("input", "output")]
    _from_file(session, files[0], files[1], name_by_step=True)


def lines_of(session: Session, path: str) -> Iterator[str]:
    session.bindings.mark_read("meshrun/encoding")
    paths = [path] if path == text_lines.STANDARD_INPUT else text_lines.expand(path)
    encoding = session.options.encoding
    return (line.text for p in paths for line in text_lines.read_lines(p, encoding, console.notice))


def _from_file(session: Session, input_file: str, output_file: str, name_by_step: bool) -> None:
    session.config.use_options("predictions")
    options, bindings = session.options, session.bindings
    lines_of(session, input_file)  # A wrong path fails before anything slow.
    if options.n_best > 1 and not bindings.origin("Bitransformer.decode.beam_size").is_users:
        bindings.bind("Bitransformer.decode.beam_size", options.n_best, CHOSEN)
    repeats = session.config.count("decode_from_file.repeats", 1)
    run = inference_setup.set_up(session, "predict", only_one=not name_by_step)
    model = run.model
    if options.n_best > model.search.beam_size:
        raise UsageError(f"--n_best={options.n_best} needs as many beams. Raise --beam_size.")
    if options.num_samples > 1 and not model.search.temperature:
        raise UsageError("--num_samples would repeat one prediction. Set --temperature above 0.")
    console.say(f"Decoding: {model.search}")
    is_json = options.log_probs or options.n_best > 1 or options.num_samples > 1
    is_json = is_json or output_file.endswith(".jsonl")
    for step in run.each_checkpoint():
        path = f"{output_file}-{step}" if name_by_step else output_file
        texts = (text for text in lines_of(session, input_file) for _ in range(repeats))
        count = empty = 0
        with line_output.line_writer(path, [input_file]) as write:
            for window in model.runner.windows(model.decoding(all_beams=options.n_best > 1), texts):
                candidates = _candidates(model, window, options.n_best, options.num_samples)
                if is_json:
                    write(_records(model, window, candidates, options))
                else:
                    write(texts[0] for texts in candidates)
                count += len(window)
                empty += sum(not texts[0].strip() for texts in candidates)
            line_output.require_some(count, input_file)
        line_output.report_written(count, "prediction", path)
        if empty > count / 2:
            console.warn(f"{empty:,} of them are empty. Check the checkpoint and the task prefix.")


def _candidates(model: TextModel, texts: Sequence[str], best: int, samples: int) -> list[list[str]]:
    inputs = model.encode("inputs", texts)
    found = model.predict_ids([ids for ids in inputs for _ in range(samples)], best)
    return [
        [text for one in found[start : start + samples] for text in one]
        for start in range(0, len(found), samples)
    ]


def _records(
    model: TextModel, texts: Sequence[str], candidates: list[list[str]], options: Any
) -> Iterator[str]:
    entries: list[list[dict[str, Any]]] = [
        [{"prediction": t} for t in found] for found in candidates
    ]
    is_list = options.n_best > 1 or options.num_samples > 1
    if options.log_probs or is_list:
        # Scoring the text, not the decoded ids, is what makes it equal to `meshrun score`.
        pairs = [(text, t) for text, found in zip(texts, candidates, strict=True) for t in found]
        counted = model.counts["inputs"]
        scores = iter(model.score(model.scored_examples(pairs)))
        model.counts["inputs"] = counted
        for entry in (entry for group in entries for entry in group):
            entry["log_prob"] = next(scores)
    for text, group in zip(texts, entries, strict=True):
        record = {"input": text, **group[0]} | ({"candidates": group} if is_list else {})
        yield line_output.json_line(record)


def _from_task(session: Session) -> None:
    config = session.config
    folder = config.path("decode_from_dataset.decode_output_dir")
    source = task_examples.Source.bound_to(session, "decode_from_dataset.infer_dataset_fn")
    run = inference_setup.set_up(session, "predict", source.task)
    console.say(f"Decoding: {run.model.search}")
    split = config.text("decode_from_dataset.dataset_split") or "validation"
    tasks = source.load(run.model, split)
    for step in run.each_checkpoint():
        for task in tasks:
            task.write_inputs_and_targets(folder)
            path = os.path.join(folder, f"{task.name}_{step}_predictions")
            line_output.write_lines(path, task.predictions(run.model))
            line_output.report_written(len(task.examples), "prediction", path)
