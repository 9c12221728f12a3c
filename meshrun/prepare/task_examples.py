"""The examples of a task's split, for evaluating and validating with the task's own metrics."""

import dataclasses
import functools
import inspect
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from meshrun.data.tokenizers import Vocabularies
from meshrun.data.writers import line_output
from meshrun.errors import UsageError, blame_input
from meshrun.graph.tasks.seqio_vocabulary import for_mesh_tf
from meshrun.inference import evaluate
from meshrun.inference.metrics import spelling, text_metrics
from meshrun.inference.metrics.text_metrics import Selection, seeded_numpy
from meshrun.inference.runner import Example
from meshrun.inference.text_model import TextModel
from meshrun.io import console
from meshrun.libraries.compat import mesh_transformer, mtf_dataset, tf1
from meshrun.prepare import training_data
from meshrun.prepare.configure import Config
from meshrun.training.held_out import HeldOut, Triple, spread

EVAL_DATASET_FN = "run.eval_dataset_fn"
_TASK_FUNCTIONS = ("mesh_eval_dataset_fn", "mesh_inference_dataset_fn")


@dataclasses.dataclass(frozen=True)
class TaskExamples:
    name: str
    examples: list[dict[str, Any]]
    postprocess: Callable[..., Any]
    metric_functions: Sequence[Callable[..., Any]]
    vocabularies: Vocabularies

    def ids(self, features: Sequence[str]) -> list[Example]:
        return [{name: _unpadded(example, name) for name in features} for example in self.examples]

    def texts(self, feature: str) -> list[str]:
        def text(example: Mapping[str, Any]) -> str:
            given = example.get(f"{feature}_pretokenized")
            if given is None:
                return str(getattr(self.vocabularies, feature).decode(_unpadded(example, feature)))
            return given.decode() if isinstance(given, bytes) else str(given)

        return [text(example) for example in self.examples]

    def postprocessed(self, values: Sequence[Any], **arguments: bool) -> list[Any]:
        with blame_input(f"The postprocessor of {self.name} failed"):
            return [
                self.postprocess(value, example=example, **arguments)
                for value, example in zip(values, self.examples, strict=True)
            ]

    def targets(self) -> list[Any]:
        return self.postprocessed(self.texts("targets"), is_target=True)

    def predictions(self, model: TextModel) -> list[str]:
        inputs = [example["inputs"] for example in self.ids(["inputs"])]
        return model.predict_ids(inputs)

    def scores(self, model: TextModel) -> list[float]:
        return model.score(self.ids(model.scoring().features), use_predict_fn=True)

    def metrics(
        self, predictions: Sequence[Any], are_scores: bool
    ) -> tuple[dict[str, float], list[bytes]]:
        """Returns the task's numbers, and any TensorBoard summaries that its metrics return."""
        values: dict[str, float] = {}
        summaries, targets = [], self.targets()
        for function in self.metric_functions:
            name = getattr(function, "__name__", "a metric")
            if not are_scores and "scores" in inspect.signature(function).parameters:
                console.notice(f"Skipping {name} of {self.name}, which needs score_eval.gin.")
                continue
            with blame_input(f"{name} of {self.name} failed"), seeded_numpy():
                result = function(targets, predictions)
                if isinstance(result, tf1.Summary):
                    summaries.append(result.SerializeToString())
                else:
                    values |= {
                        key: float(getattr(value, "value", value)) for key, value in result.items()
                    }
        return values, summaries

    def write_inputs_and_targets(self, folder: str) -> None:
        line_output.write_lines(os.path.join(folder, f"{self.name}_inputs"), self.texts("inputs"))
        line_output.write_lines(os.path.join(folder, f"{self.name}_targets"), self.targets())


@dataclasses.dataclass(frozen=True)
class DatasetFunction:
    """A data set function, and the seqio task behind it, if any."""

    function: Callable[..., Any]
    task: Any
    split_setting: str = "run.dataset_split"

    @classmethod
    def bound_to(cls, config: Config, binding: str) -> "DatasetFunction":
        function = config.values.function(binding)
        if function is None:
            raise UsageError(
                f"{binding} has no value. Add t5's gin file for this mode, such as eval.gin, "
                "or use `meshrun eval --eval_file FILE`."
            )
        task = None
        for name in _TASK_FUNCTIONS:
            if config.bindings.refers_to(binding, getattr(mesh_transformer, name)):
                task = training_data.named_task(config, f"{name}.mixture_or_task_name")
        return cls(function, task)

    def datasets(
        self, vocabularies: Vocabularies, split: str, lengths: Mapping[str, int] | None
    ) -> list[Any]:
        with blame_input("Cannot open the evaluation data"):
            found = self.function(
                sequence_length=lengths,
                vocabulary=for_mesh_tf(vocabularies),
                dataset_split=split,
            )
        if not found:
            raise UsageError(
                f"The data has no split {split!r}. Choose one with {self.split_setting}."
            )
        return [mtf_dataset.EvalDataset(*dataset) for dataset in found]

    def load(
        self,
        vocabularies: Vocabularies,
        split: str,
        lengths: Mapping[str, int] | None,
        needs_metrics: bool = False,
    ) -> list[TaskExamples]:
        """Reads the examples of each data set. Without `lengths`, nothing is truncated."""
        tasks = []
        for dataset in self.datasets(vocabularies, split, lengths):
            if needs_metrics and not dataset.metric_fns:
                console.notice(f"Skipping {dataset.name}, which has no metrics.")
                continue
            with blame_input(f"Cannot read {dataset.name}"):
                examples = list(dataset.dataset_fn().as_numpy_iterator())
            if not examples:
                raise UsageError(
                    f"The split {split!r} of {dataset.name} is empty. Check its files."
                )
            if "targets_segmentation" in examples[0]:
                raise UsageError("This mode needs one example in each row. Bind pack = False.")
            postprocess = dataset.postprocess_fn or (lambda value, **_: value)
            tasks.append(
                TaskExamples(dataset.name, examples, postprocess, dataset.metric_fns, vocabularies)
            )
        if not tasks:
            raise UsageError("No task has metric_fns. Add some, or use perplexity_eval.gin.")
        return tasks


def longest(tasks: Sequence[TaskExamples], feature: str) -> int:
    return max(
        1, *(len(_unpadded(example, feature)) for task in tasks for example in task.examples)
    )


def _unpadded(example: Mapping[str, Any], feature: str) -> list[int]:
    return list(np.trim_zeros(np.asarray(example.get(feature, [])), "b").tolist())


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

    def metrics_of(predictions: Sequence[list[str]]) -> evaluate.Metrics:
        return {
            (f"{one.name}/{name}" if len(tasks) > 1 else name): value
            for one, texts in zip(decoded, predictions, strict=True)
            for name, value in _task_metrics(one, texts).items()
        }

    def measure() -> tuple[evaluate.Metrics, list[Triple]]:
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


def _task_metrics(task: TaskExamples, predictions: list[str]) -> evaluate.Metrics:
    if not task.metric_functions:
        written = spelling.of_vocabulary(task.vocabularies.targets)
        targets = task.texts("targets")
        return text_metrics.measure(
            targets, predictions, Selection.suiting(targets), written
        ).values
    return task.metrics(task.postprocessed(predictions), are_scores=False)[0]
