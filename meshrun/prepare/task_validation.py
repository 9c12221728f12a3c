"""Validation on a split of the run's task, with the task's own metrics."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from meshrun.errors import UsageError
from meshrun.inference import evaluate
from meshrun.inference.evaluate import Metrics
from meshrun.inference.metrics import spelling, text_metrics
from meshrun.inference.metrics.text_metrics import Selection
from meshrun.inference.text_model import TextModel
from meshrun.io import console
from meshrun.libraries.compat import mesh_transformer
from meshrun.prepare import training_data
from meshrun.prepare.configure import Config
from meshrun.prepare.task_examples import EVAL_DATASET_FN, DatasetFunction, TaskExamples
from meshrun.training.held_out import HeldOut, Triple, spread


def validation_function(config: Config) -> DatasetFunction:
    if task := training_data.training_task(config):
        function = functools.partial(mesh_transformer.mesh_eval_dataset_fn, task.name)
        found = DatasetFunction(function, task)
    elif config.bindings.origin(EVAL_DATASET_FN).is_users:
        found = DatasetFunction.bound_to(config, EVAL_DATASET_FN)
    else:
        raise UsageError("There is nothing to validate on. Give --eval_file or --hold_out.")
    return dataclasses.replace(found, split_setting="--validation_split, or give --eval_file")


def held_out(config: Config, model: TextModel) -> HeldOut:
    split, limit = config.settings.run.validation_split, config.settings.run.eval_examples
    tasks = [
        dataclasses.replace(one, examples=spread(one.examples, limit, one.name))
        for one in validation_function(config).load(model.vocabularies, split, model.lengths)
    ]
    scored = [ids for one in tasks for ids in one.ids(model.scoring().features)]
    decoded = tasks if model.model.model_type != "lm" else []  # Its examples have no inputs.

    def metrics_of(predictions: Sequence[list[str]]) -> Metrics:
        return {
            (f"{one.name}/{name}" if len(tasks) > 1 else name): value
            for one, texts in zip(decoded, predictions, strict=True)
            for name, value in _task_metrics(one, texts).items()
        }

    def measure() -> tuple[Metrics, list[Triple]]:
        predictions = [one.predictions(model) for one in decoded]
        triples = [
            zip(one.texts("inputs"), one.texts("targets"), texts, strict=True)
            for one, texts in zip(decoded, predictions, strict=True)
        ]
        values = {"loss": evaluate.loss_per_token(model, scored), **metrics_of(predictions)}
        return values, list(itertools.chain(*triples))

    names = console.listed(one.name for one in tasks)
    return HeldOut(
        f"{console.counted(len(scored), 'example')} of the split {split!r} of {names}",
        scored,
        lambda: ["loss", *metrics_of([one.texts("targets") for one in decoded])],
        measure,
    )


def _task_metrics(task: TaskExamples, predictions: list[str]) -> Metrics:
    if not task.metric_functions:
        written = spelling.of_vocabulary(task.vocabularies.targets)
        return text_metrics.measure(task.texts("targets"), predictions, Selection(), written).values
    return task.metrics(task.postprocessed(predictions), are_scores=False)[0]
