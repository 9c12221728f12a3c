"""Stand-ins for the weights, the vocabulary and the data that a plan may have to do without."""

import dataclasses
import types
from collections.abc import Iterator
from typing import Any

from meshrun import console, storage
from meshrun.checkpoints.huggingface import HuggingFaceModel
from meshrun.compat import mesh_transformer
from meshrun.data import packing, tasks
from meshrun.data.batches import Batch, TrainingData
from meshrun.data.vocabulary import Vocabularies
from meshrun.errors import UsageError
from meshrun.modes import resume, training_data
from meshrun.modes.session import Session
from meshrun.modes.vocabulary_choice import choose_vocabularies

_T5_VOCABULARY_SIZE = 32100


@dataclasses.dataclass
class _Shapes:
    features: frozenset[str]
    lengths: dict[str, int]

    def describe(self) -> dict[str, Any]:
        return {}

    def batches(self, size: int, position: dict[str, Any] | None) -> Iterator[Batch]:
        return iter(())


def resumed(session: Session) -> resume.Resumed | None:
    """A run that has begun keeps its global batch, so its plan must too."""
    directory = session.directory
    if not (directory and storage.is_local(directory.path)):
        return None
    return resume.newest_whole_checkpoint(directory)


def vocabularies_and_data(session: Session) -> tuple[Vocabularies, TrainingData]:
    bindings = session.bindings
    name = bindings.peek("mesh_train_dataset_fn.mixture_or_task_name")
    is_task = bindings.refers_to(training_data.DATASET_FN, mesh_transformer.mesh_train_dataset_fn)
    task = tasks.find(name, "") if is_task and tasks.is_registered(name) else None
    try:
        vocabularies = choose_vocabularies(session, task, session.initial_weights)
    except UsageError:
        if bindings.origin("meshrun/vocabulary").is_users:
            raise
        weights = session.initial_weights
        size = (
            weights.config["vocab_size"]
            if isinstance(weights, HuggingFaceModel)
            else _T5_VOCABULARY_SIZE
        )
        console.notice(f"Assuming a vocabulary of {size:,} ids. --vocabulary names the real one.")
        return Vocabularies.of(types.SimpleNamespace(vocab_size=size)), _shapes(session, is_task)
    if training_data.shapes_depend_on_files(session):
        return vocabularies, training_data.open_training_data(session, vocabularies)
    return vocabularies, _shapes(session, is_task)


def _shapes(session: Session, is_task: bool) -> _Shapes:
    lengths = training_data.training_lengths(session)
    if session.config.model_type == "lm":
        lengths = {"targets": lengths["targets"]}
    is_packed = not is_task or session.bindings.get("mesh_train_dataset_fn.pack", True)
    return _Shapes(packing.feature_names(lengths) if is_packed else frozenset(lengths), lengths)
