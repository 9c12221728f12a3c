"""Predictions for the lines of a file."""

from collections.abc import Iterator, Sequence
from typing import Any

from meshrun import console
from meshrun.data import line_output, text_lines
from meshrun.errors import UsageError
from meshrun.infer.text_model import TextModel
from meshrun.infer.trained_model import TrainedModel
from meshrun.settings import Settings


def lines_of(path: str, encoding: str | None) -> Iterator[str]:
    paths = [path] if path == text_lines.STANDARD_INPUT else text_lines.expand(path)
    return (line.text for p in paths for line in text_lines.read_lines(p, encoding, console.notice))


def predict_file(
    trained: TrainedModel,
    input_file: str,
    output_file: str,
    name_by_step: bool = False,
    repeats: int = 1,
) -> None:
    model, settings = trained.model, trained.settings
    if settings.n_best > model.search.beam_size:
        raise UsageError(f"--n_best={settings.n_best} needs as many beams. Raise --beam_size.")
    if settings.num_samples > 1 and not model.search.temperature:
        raise UsageError("--num_samples would repeat one prediction. Set --temperature above 0.")
    console.say(f"Decoding: {model.search}")
    is_json = settings.log_probs or settings.n_best > 1 or settings.num_samples > 1
    is_json = is_json or output_file.endswith(".jsonl")
    for step in trained.each_checkpoint():
        path = f"{output_file}-{step}" if name_by_step else output_file
        texts = (text for text in lines_of(input_file, settings.encoding) for _ in range(repeats))
        count = empty = 0
        with line_output.line_writer(path, [input_file]) as write:
            for window in model.runner.windows(texts):
                candidates = _candidates(model, window, settings.n_best, settings.num_samples)
                if is_json:
                    write(_records(model, window, candidates, settings))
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
    model: TextModel, texts: Sequence[str], candidates: list[list[str]], settings: Settings
) -> Iterator[str]:
    entries: list[list[dict[str, Any]]] = [
        [{"prediction": t} for t in found] for found in candidates
    ]
    is_list = settings.n_best > 1 or settings.num_samples > 1
    if settings.log_probs or is_list:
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
