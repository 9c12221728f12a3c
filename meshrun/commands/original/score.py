"""The modes `score_from_strings` and `score_from_dataset`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from meshrun.cluster import hosts
from meshrun.commands.original.launch import launched
from meshrun.data.readers import input_files
from meshrun.data.writers import line_output
from meshrun.errors import UsageError, blame_input
from meshrun.graph.tasks.seqio_vocabulary import for_mesh_tf
from meshrun.inference.runner import Example
from meshrun.inference.trained_model import TrainedModel
from meshrun.io import console
from meshrun.libraries.compat import mtf_utils
from meshrun.prepare.configure import Config
from meshrun.prepare.task_examples import DatasetFunction
from meshrun.settings import Request


def score_from_strings(request: Request) -> Any:
    with launched(request, "score") as launch:
        config = launch.config
        config.bindings.mark_read("meshrun/encoding")

        def texts(name: str) -> list[str] | None:
            value = config.bindings.get(f"score_from_strings.{name}")
            if isinstance(value, str):
                path = config.values.path(f"score_from_strings.{name}")
                for output in _files_to_be_saved(config):
                    line_output.check_destination(output, [path])
                return list(input_files.lines_of(path, config.settings.data.encoding))
            return None if value is None else list(value)

        inputs = texts("inputs")
        pairs = _matched(inputs, texts("targets") or [])
        save = _score_saver(config, "score_from_strings")
        score_eos = config.bindings.get("score_from_strings.score_eos", True)
        drafted = launch.draft()
        if inputs is None and not drafted.model.is_language_model:
            raise UsageError(
                "This model scores targets given inputs. Bind score_from_strings.inputs."
            )
        trained = launch.start(drafted.for_scoring(), only_one=True)
        return _saved(trained, trained.model.scored_examples(pairs, score_eos), save)


def score_from_dataset(request: Request) -> Any:
    with launched(request, "score") as launch:
        config = launch.config
        function = DatasetFunction.bound_to(config, "score_from_dataset.score_dataset_fn")
        save = _score_saver(config, "score_from_dataset")
        drafted = launch.draft(function.task)
        split = config.values.text("run.dataset_split") or "train"
        tasks = function.load(drafted.vocabularies, split, drafted.lengths)
        trained = launch.start(drafted.for_scoring(), only_one=True)
        features = trained.model.scoring().features
        return _saved(trained, [example for task in tasks for example in task.ids(features)], save)


def _files_to_be_saved(config: Config) -> list[str]:
    stem = config.bindings.peek("save_scores.scores_filename")
    has_text = config.bindings.peek("save_scores.save_example_text") is not False
    endings = ("scores", "targets", "lengths") if has_text else ("scores",)
    return [f"{stem}.{ending}" for ending in endings] if isinstance(stem, str) else []


def _score_saver(config: Config, mode: str) -> Callable[..., Any]:
    """Returns Mesh-TF's `save_scores`, or the user's function in its place."""
    bindings = config.bindings
    bindings.mark_read("save_scores.save_example_text", "save_scores_to_tfrecords.scores_filename")
    if bindings.get("save_scores.scores_filename") is not None:
        config.values.path("save_scores.scores_filename")
    save: Callable[..., Any] = config.values.function(
        f"{mode}.score_postprocess_fn", mtf_utils.save_scores
    )
    return save


def _saved(trained: TrainedModel, examples: Sequence[Example], save: Callable[..., Any]) -> Any:
    model, saved = trained.model, None
    targets = [np.array(example["targets"], np.int32) for example in examples]
    for _ in trained.each_checkpoint():
        scores = model.score(examples, use_predict_fn=True)
        results = [
            {"scores": value, "targets": np.pad(ids, (0, model.lengths["targets"] - len(ids)))}
            for ids, value in zip(targets, scores, strict=True)
        ]
        with blame_input("Cannot save the scores"):
            saved = save(results, for_mesh_tf(model.vocabularies)) if hosts.is_first() else None
        console.say(f"Scored {console.counted(len(results), 'example')}.")
    return saved


def _matched(inputs: list[str] | None, targets: list[str]) -> list[tuple[str, str]]:
    """Pairs texts as the original does: an input may have several targets, or all share one."""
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
