"""The held-out examples that a run is validated on: a file, or a split of its task."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from meshrun import console, hosts, storage
from meshrun.compat import mesh_transformer, tf
from meshrun.data import text_lines
from meshrun.data.file_data import FileData
from meshrun.data.token_store import TokenStore
from meshrun.errors import UsageError
from meshrun.modes import evaluate, task_examples, training_data
from meshrun.modes.preflight import Preflight
from meshrun.modes.score import pairs_of
from meshrun.modes.session import Session
from meshrun.modes.text_model import TextModel

Metrics = dict[str, float]
Triple = tuple[str, str, str]  # An input, its target and its prediction.
_EVAL_FILE = "meshrun/eval_file"


@dataclasses.dataclass(frozen=True)
class HeldOut:
    description: str
    content: object  # Equal, in its repr, when the examples are.
    metric_names: Callable[[], list[str]]
    measure: Callable[[], tuple[Metrics, list[Triple]]]


def open_held_out(run: Preflight, model: TextModel) -> HeldOut:
    session = run.job.session
    if not (pattern := session.options.eval_file):
        return _from_tasks(session, model)
    # So that the saved config finds it from any folder.
    session.bindings.bind(
        _EVAL_FILE, storage.absolute(pattern), session.bindings.origin(_EVAL_FILE)
    )
    if isinstance(run.data, FileData) and run.data.is_text:
        return _from_text(session, model, run.data, pattern)
    pairs = list(pairs_of(session, pattern)) if hosts.is_first() else []
    pairs = hosts.from_first(_spread(session, pairs, pattern))

    def measure() -> tuple[Metrics, list[Triple]]:
        values, predictions = evaluate.pair_metrics(model, pairs)
        return values, [(*pair, text) for pair, text in zip(pairs, predictions, strict=True)]

    return HeldOut(
        f"{console.counted(len(pairs), 'example')} of {pattern}",
        pairs,
        lambda: ["loss", *evaluate.text_metrics(["a"], ["a"])],
        measure,
    )


def _spread(session: Session, examples: list[Any], source: str) -> list[Any]:
    """At most --eval_examples, evenly spaced, since files are often sorted."""
    limit = session.options.eval_examples
    if len(examples) <= limit:
        return examples
    console.notice(
        f"Validating on {limit:,} of the {len(examples):,} examples of {source}, evenly spaced. "
        "--eval_examples allows more."
    )
    return [examples[index * len(examples) // limit] for index in range(limit)]


def _from_text(session: Session, model: TextModel, training: FileData, pattern: str) -> HeldOut:
    """Plain text under the run's own objective, with the same noise every time."""
    options = training_data.read_options(session)
    store = TokenStore(text_lines.expand(pattern), [model.vocabularies.targets], options)
    session.cleanup.callback(store.close)
    rows = training.first_rows_of(store, session.options.eval_examples)
    lists = hosts.from_first({name: values.tolist() for name, values in rows.items()})
    dataset = tf.data.Dataset.from_tensor_slices({n: np.int32(v) for n, v in lists.items()})
    count = len(lists["targets"])

    def measure() -> tuple[Metrics, list[Triple]]:
        values, _ = evaluate.perplexity(model, dataset, steps=count)
        loss, accuracy = -values["neg_log_perplexity"], 100 * values["token_accuracy"]
        return {"loss": loss, "token_accuracy": accuracy}, []

    description = f"{console.counted(count, 'packed row')} of {pattern}"
    return HeldOut(description, lists["targets"], lambda: ["loss", "token_accuracy"], measure)


def _from_tasks(session: Session, model: TextModel) -> HeldOut:
    task, split = training_data.training_task(session), session.options.validation_split
    if task:
        function = functools.partial(mesh_transformer.mesh_eval_dataset_fn, task.name)
        source = task_examples.Source(function, task)
    elif session.bindings.origin(evaluate.EVAL_DATASET_FN).is_users:
        source = task_examples.Source.bound_to(session, evaluate.EVAL_DATASET_FN)
    else:
        raise UsageError("There is nothing to validate on. Give --eval_file.")
    source = dataclasses.replace(source, split_setting="--validation_split, or give --eval_file")
    tasks = [
        dataclasses.replace(one, examples=_spread(session, one.examples, one.name))
        for one in source.load(model, split)
    ]
    scored = [ids for one in tasks for ids in one.ids(list(model.scoring().limits))]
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


def _task_metrics(task: task_examples.TaskExamples, predictions: list[str]) -> Metrics:
    if not task.metric_functions:
        return evaluate.text_metrics(task.texts("targets"), predictions)
    return evaluate.task_metrics(task, task.postprocessed(predictions), are_scores=False)[0]
