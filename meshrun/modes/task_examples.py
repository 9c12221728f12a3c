"""The examples of evaluation data sets, as the original's `eval_dataset_fn` supplies them."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from meshrun import console
from meshrun.compat import mesh_transformer, mtf_dataset
from meshrun.data import line_output, vocabulary
from meshrun.errors import UsageError, blame_input
from meshrun.modes import training_data
from meshrun.modes.runner import Example
from meshrun.modes.session import Session
from meshrun.modes.text_model import TextModel

_TASK_FUNCTIONS = ("mesh_eval_dataset_fn", "mesh_inference_dataset_fn")


@dataclasses.dataclass(frozen=True)
class TaskExamples:
    name: str
    examples: list[dict[str, Any]]
    postprocess: Callable[..., Any]
    metric_functions: Sequence[Callable[..., Any]]
    vocabularies: vocabulary.Vocabularies

    def ids(self, features: Sequence[str]) -> list[Example]:
        return [{name: _unpadded(example, name) for name in features} for example in self.examples]

    def texts(self, feature: str) -> list[str]:
        def text(example: Mapping[str, Any]) -> str:
            given = example.get(f"{feature}_pretokenized")
            if given is None:
                return vocabulary.decode(
                    getattr(self.vocabularies, feature), _unpadded(example, feature)
                )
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
        return [texts[0] for texts in model.predict_ids(inputs)]

    def scores(self, model: TextModel) -> list[float]:
        return model.score(self.ids(list(model.scoring().limits)), use_predict_fn=True)

    def write_inputs_and_targets(self, folder: str) -> None:
        line_output.write_lines(os.path.join(folder, f"{self.name}_inputs"), self.texts("inputs"))
        line_output.write_lines(os.path.join(folder, f"{self.name}_targets"), self.targets())


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set function, and the seqio task behind it, if any."""

    function: Callable[..., Any]
    task: Any
    split_setting: str = "run.dataset_split"

    @classmethod
    def bound_to(cls, session: Session, binding: str) -> "Source":
        function = session.config.function(binding)
        if function is None:
            raise UsageError(
                f"{binding} has no value. Add t5's gin file for this mode, such as eval.gin, "
                "or use `meshrun eval --eval_file FILE`."
            )
        task = None
        for name in _TASK_FUNCTIONS:
            if session.bindings.refers_to(binding, getattr(mesh_transformer, name)):
                task = training_data.named_task(session, f"{name}.mixture_or_task_name")
        return cls(function, task)

    def datasets(
        self, model: TextModel, split: str, lengths: Mapping[str, int] | None
    ) -> list[Any]:
        with blame_input("Cannot open the evaluation data"):
            found = self.function(
                sequence_length=lengths,
                vocabulary=model.vocabularies.for_mesh_tf,
                dataset_split=split,
            )
        if not found:
            raise UsageError(
                f"The data has no split {split!r}. Choose one with {self.split_setting}."
            )
        return [mtf_dataset.EvalDataset(*dataset) for dataset in found]

    def load(
        self, model: TextModel, split: str, needs_metrics: bool = False, whole: bool = False
    ) -> list[TaskExamples]:
        """With `whole`, nothing is truncated, and the model's lengths become the data's."""
        tasks = []
        for dataset in self.datasets(model, split, None if whole else model.lengths):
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
                TaskExamples(
                    dataset.name, examples, postprocess, dataset.metric_fns, model.vocabularies
                )
            )
        if not tasks:
            raise UsageError("No task has metric_fns. Add some, or use perplexity_eval.gin.")
        if whole:
            rows = [example for task in tasks for example in task.examples]
            model.fit_lengths(
                {n: max(1, *(len(_unpadded(r, n)) for r in rows)) for n in model.lengths}
            )
        return tasks


def _unpadded(example: Mapping[str, Any], feature: str) -> list[int]:
    return list(np.trim_zeros(np.asarray(example.get(feature, [])), "b").tolist())
