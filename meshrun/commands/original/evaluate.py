"""The modes `eval`, `score_eval` and `perplexity_eval`."""

import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from meshrun.commands.original.launch import Launch, launched
from meshrun.data.writers import line_output
from meshrun.errors import blame_input
from meshrun.graph.model import FEATURES
from meshrun.graph.tasks.seqio_vocabulary import for_mesh_tf
from meshrun.inference import evaluate
from meshrun.io import console, storage
from meshrun.libraries.compat import mtf_dataset
from meshrun.prepare import task_examples, training_data
from meshrun.prepare.inference_job import Draft
from meshrun.prepare.task_examples import EVAL_DATASET_FN, DatasetFunction
from meshrun.settings import Request
from meshrun.telemetry.tensorboard import EventFile


def evaluate_tasks(request: Request, with_scores: bool = False) -> list[dict[str, Any]]:
    """Runs the original's `eval` and `score_eval` modes."""
    with launched(request, "eval") as launch:
        config = launch.config
        function = DatasetFunction.bound_to(config, EVAL_DATASET_FN)
        split = config.values.text("run.dataset_split") or "train"
        folder = launch.folder(config.values.text("run.eval_summary_dir"), f"{split}_eval")
        writes_examples = config.bindings.get("run.output_eval_examples", True)
        drafted = launch.draft(function.task)
        # The task would cut its examples to any lengths that it is given.
        is_whole = training_data.sequence_lengths(config) is None
        if not request.has_originals_limits:
            is_whole = drafted.takes_any_length and not drafted.limits.cuts
        lengths = None if is_whole else drafted.lengths
        tasks = function.load(drafted.vocabularies, split, lengths, needs_metrics=True)
        if is_whole:
            drafted = drafted.holding({n: task_examples.longest(tasks, n) for n in drafted.lengths})
        trained = launch.start(drafted.for_scoring() if with_scores else drafted.for_decoding())
        model = trained.model
        console.say(
            f"Evaluating the split {split!r}" + ("" if with_scores else f": {model.search}")
        )
        records, events = [], EventFile(folder)
        for step, task in ((step, task) for step in trained.each_checkpoint() for task in tasks):
            outputs = task.scores(model) if with_scores else task.predictions(model)
            predictions = task.postprocessed(outputs)
            stem = os.path.join(folder, f"{task.name}_{step}")
            if writes_examples:
                task.write_inputs_and_targets(folder)
                line_output.write_lines(f"{stem}_outputs", outputs)
                line_output.write_lines(f"{stem}_predictions", predictions)
            values, summaries = task.metrics(predictions, with_scores)
            for summary in summaries:
                events.summary(step, summary)
            events.scalars(step, {f"eval/{task.name}/{name}": v for name, v in values.items()})
            events.log.flush()
            storage.write_json(f"{stem}_metrics.json", values)
            evaluate.show(task.name, step, values)
            records.append({"step": step, "task": task.name, **values})
        return records


def evaluate_perplexity(request: Request) -> None:
    with launched(request, "eval") as launch:
        values = launch.config.values
        split = values.text("run.dataset_split") or "train"
        steps = values.count("run.perplexity_eval_steps", 100)
        drafted, datasets = _perplexity_data(launch, split)
        job = drafted.for_perplexity(FEATURES & set(next(iter(datasets.values())).element_spec))
        rows, calls = steps * job.plan.batch_size, steps * job.plan.microbatches
        folders = {name: launch.folder(None, f"eval_{name}_{split}_{rows}") for name in datasets}
        trained = launch.start(job)
        for step in trained.each_checkpoint():
            for name, dataset in datasets.items():
                batches = itertools.islice(_batches(dataset, job.plan.microbatch_size), calls)
                metrics = evaluate.perplexity(trained.model, batches, calls)
                events = EventFile(folders[name])
                events.scalars(step, metrics)
                events.log.flush()
                storage.write_json(
                    os.path.join(folders[name], f"{name}_{step}_metrics.json"), metrics
                )
                evaluate.show(name, step, metrics)


def _perplexity_data(launch: Launch, split: str) -> tuple[Draft, dict[str, Any]]:
    config = launch.config
    if config.bindings.peek(EVAL_DATASET_FN) is None and config.bindings.peek(
        training_data.DATASET_FN
    ):
        console.notice(f"{EVAL_DATASET_FN} has no value, so the training data's function is used.")
        drafted = launch.draft(training_data.training_task(config))
        make = functools.partial(
            config.values.function(training_data.DATASET_FN),
            sequence_length=drafted.lengths,
            vocabulary=for_mesh_tf(drafted.vocabularies),
            dataset_split=split,
        )
        found = [mtf_dataset.EvalDataset("eval", make, None, None)]
    else:
        function = DatasetFunction.bound_to(config, EVAL_DATASET_FN)
        drafted = launch.draft(function.task)
        found = function.datasets(drafted.vocabularies, split, drafted.lengths)
    datasets = {}
    for one in found:
        with blame_input(f"Cannot read {one.name}"):
            datasets[one.name] = one.dataset_fn()
    return drafted, datasets


def _batches(dataset: Any, rows: int) -> Iterator[dict[str, np.ndarray]]:
    names = sorted(FEATURES & set(dataset.element_spec))
    with blame_input("Cannot read the evaluation data"):
        used = dataset.map(lambda example: {name: example[name] for name in names})
        yield from used.batch(rows).as_numpy_iterator()
