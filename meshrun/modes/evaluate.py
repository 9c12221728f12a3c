"""Metrics of a trained model: on a file of pairs, on tasks, and perplexity."""

import collections
import contextlib
import functools
import inspect
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from meshrun import console, hosts, storage
from meshrun.compat import mtf_dataset, t5, tf1
from meshrun.data import line_output, packing
from meshrun.errors import UsageError, blame_input
from meshrun.modes import inference_setup, task_examples, training_data
from meshrun.modes.runner import Example, Work
from meshrun.modes.score import pairs_of
from meshrun.modes.session import Session
from meshrun.modes.text_model import TextModel
from meshrun.program import inference
from meshrun.program.model import FEATURES, Model
from meshrun.reports.tensorboard import EventFile

EVAL_DATASET_FN = "run.eval_dataset_fn"


def evaluate_file(
    session: Session, eval_file: str, output_file: str | None
) -> list[dict[str, Any]]:
    """`meshrun eval --eval_file`. Returns the metrics of each checkpoint."""
    session.bindings.mark_read("meshrun/eval_file")
    if output_file:
        line_output.check_destination(output_file, [eval_file])
    run = inference_setup.set_up(session, "eval")
    pairs = hosts.from_first(list(pairs_of(session, eval_file)) if hosts.is_first() else [])
    console.say(f"Decoding: {run.model.search}")
    records = []
    for step in run.each_checkpoint():
        values, _ = pair_metrics(run.model, pairs)
        _show(f"{eval_file} ({console.counted(len(pairs), 'example')})", step, values)
        records.append({"step": step, "examples": len(pairs), **values})
    return records


def pair_metrics(
    model: TextModel, pairs: Sequence[tuple[str, str]]
) -> tuple[dict[str, float], list[str]]:
    """The loss per target token and t5's text metrics, with the predictions behind them."""
    predictions = [texts[0] for texts in model.predict([text for text, _ in pairs])]
    truncated_inputs = model.counts["inputs"]
    examples = model.scored_examples(pairs)
    model.counts["inputs"] = truncated_inputs
    values = text_metrics([target for _, target in pairs], predictions)
    return {"loss": loss_per_token(model, examples), **values}, predictions


def loss_per_token(model: TextModel, examples: Sequence[Example]) -> float:
    tokens = sum(token > 0 for example in examples for token in example["targets"])
    return -sum(model.score(examples)) / max(1, tokens)


def text_metrics(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    metrics = t5.evaluation.metrics
    with _seeded_numpy():  # ROUGE is the middle of a bootstrap sample.
        rouge = metrics.rouge(targets, predictions)
    values = {
        "exact_match": metrics.sequence_accuracy(targets, predictions)["sequence_accuracy"],
        **metrics.bleu(targets, predictions),
        **rouge,
    }
    return {name: float(value) for name, value in values.items()}


def evaluate_tasks(session: Session, with_scores: bool = False) -> list[dict[str, Any]]:
    """The original's `eval` and `score_eval` modes."""
    config = session.config
    source = task_examples.Source.bound_to(session, EVAL_DATASET_FN)
    split = config.text("run.dataset_split") or "train"
    folder = _folder(session, config.text("run.eval_summary_dir"), f"{split}_eval")
    writes_examples = session.bindings.get("run.output_eval_examples", True)
    whole = config.sequence_length is None
    run = inference_setup.set_up(session, "eval", source.task)
    tasks = source.load(run.model, split, needs_metrics=True, whole=whole)
    console.say(
        f"Evaluating the split {split!r}" + ("" if with_scores else f": {run.model.search}")
    )
    records = []
    with contextlib.closing(EventFile(folder)) as events:
        for step, task in ((step, task) for step in run.each_checkpoint() for task in tasks):
            outputs = task.scores(run.model) if with_scores else task.predictions(run.model)
            predictions = task.postprocessed(outputs)
            if writes_examples:
                task.write_inputs_and_targets(folder)
                for kind, lines in (("outputs", outputs), ("predictions", predictions)):
                    line_output.write_lines(
                        os.path.join(folder, f"{task.name}_{step}_{kind}"), lines
                    )
            values, summaries = task_metrics(task, predictions, with_scores)
            for summary in summaries:
                events.summary(step, summary)
            events.scalars(step, {f"eval/{task.name}/{name}": v for name, v in values.items()})
            storage.write_json(os.path.join(folder, f"{task.name}_{step}_metrics.json"), values)
            _show(task.name, step, values)
            records.append({"step": step, "task": task.name, **values})
    return records


def task_metrics(
    task: task_examples.TaskExamples, predictions: Sequence[Any], are_scores: bool
) -> tuple[dict[str, float], list[Any]]:
    """The task's numbers, and any ready-made TensorBoard summaries that its metrics return."""
    values: dict[str, float] = {}
    summaries, targets = [], task.targets()
    for function in task.metric_functions:
        name = getattr(function, "__name__", "a metric")
        if not are_scores and "scores" in inspect.signature(function).parameters:
            console.notice(f"Skipping {name} of {task.name}, which needs score_eval.gin.")
            continue
        with blame_input(f"{name} of {task.name} failed"), _seeded_numpy():
            result = function(targets, predictions)
            if isinstance(result, tf1.Summary):
                summaries.append(result)
            else:
                values |= {
                    key: float(getattr(value, "value", value)) for key, value in result.items()
                }
    return values, summaries


def evaluate_perplexity(session: Session) -> None:
    config = session.config
    split = config.text("run.dataset_split") or "train"
    steps = config.count("run.perplexity_eval_steps", 100)
    if session.bindings.peek(EVAL_DATASET_FN) is None and session.bindings.peek(
        training_data.DATASET_FN
    ):
        console.notice(f"{EVAL_DATASET_FN} has no value, so the training data's function is used.")
        run = inference_setup.set_up(session, "eval", training_data.training_task(session))
        arguments = {
            "sequence_length": run.model.lengths,
            "vocabulary": run.model.vocabularies.for_mesh_tf,
        }
        make = functools.partial(
            config.function(training_data.DATASET_FN), **arguments, dataset_split=split
        )
        datasets = [mtf_dataset.EvalDataset("eval", make, None, None)]
    else:
        source = task_examples.Source.bound_to(session, EVAL_DATASET_FN)
        run = inference_setup.set_up(session, "eval", source.task)
        datasets = source.datasets(run.model, split, run.model.lengths)
    for step in run.each_checkpoint():
        for dataset in datasets:
            with blame_input(f"Cannot read {dataset.name}"):
                data = dataset.dataset_fn()
            values, examples = perplexity(run.model, data, steps)
            folder = _folder(session, None, f"eval_{dataset.name}_{split}_{examples}")
            with contextlib.closing(EventFile(folder)) as events:
                events.scalars(step, values)
            storage.write_json(os.path.join(folder, f"{dataset.name}_{step}_metrics.json"), values)
            _show(dataset.name, step, values)


def perplexity(model: TextModel, dataset: Any, steps: int) -> tuple[dict[str, float], int]:
    """The original's metrics, and the number of rows that `steps` batches have room for."""
    names = sorted(FEATURES & set(dataset.element_spec))
    model.model.check_features(names)

    def make(built: Model, rows: int, lengths: Mapping[str, int]) -> Any:
        return inference.perplexity(built, rows, names, lengths)

    limits = {name: length for name, length in model.lengths.items() if name in names}
    work = Work(f"perplexity {names}", make, limits, rows_are_independent=False)
    plan = model.runner.plan(work)
    rows, calls = plan.microbatch_size, steps * plan.microbatches
    parts = collections.defaultdict(list)
    with blame_input("Cannot read the evaluation data"):
        batches = dataset.map(lambda example: {name: example[name] for name in names}).batch(rows)
        for features in itertools.islice(batches.as_numpy_iterator(), calls):
            for name, value in model.runner.run(work, packing.pad_rows(features, rows)).items():
                parts[name].append(np.ravel(value))
    if not parts:
        raise UsageError("The evaluation data is empty. Check its files.")
    sums = {name: np.concatenate(values).astype(np.float64) for name, values in parts.items()}
    tokens = sums["tokens"]
    values = {
        "loss": sums["loss"].sum() / calls,  # The original pads the data out to `steps` batches.
        "neg_log_perplexity": -sums["entropy"].sum() / tokens.sum(),
        "token_accuracy": sums["correct"].sum() / tokens.sum(),
        "sequence_accuracy": (sums["correct"] == tokens)[tokens > 0].mean(),
        "mean_label": sums["labels"].sum() / tokens.sum(),
        "num_eval_tokens": tokens.sum(),
        "max_targets_length": tokens.max(),
    }
    return {name: float(value) for name, value in values.items()}, steps * plan.batch_size


def _folder(session: Session, given: str | None, name: str) -> str:
    suffix = session.config.text("run.eval_dir_suffix")
    return (given or session.model_directory.file(name)) + (f"_{suffix}" if suffix else "")


def _show(name: str, step: int, values: Mapping[str, float]) -> None:
    console.say(f"{name} at step {step:,}:")
    console.table((key, f"{value:.6g}") for key, value in values.items())


@contextlib.contextmanager
def _seeded_numpy() -> Iterator[None]:
    state = np.random.get_state()
    np.random.seed(0)
    try:
        yield
    finally:
        np.random.set_state(state)
