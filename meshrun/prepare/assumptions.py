"""Stand-ins for the vocabulary and the data that a plan may have to do without."""

from meshrun.checkpoints.weights import Weights
from meshrun.data.batches import packing
from meshrun.data.tokenizers.vocabulary import Bytes, Vocabularies
from meshrun.errors import UsageError
from meshrun.graph.tasks import tasks
from meshrun.io import console
from meshrun.libraries.compat import mesh_transformer
from meshrun.models.huggingface import HuggingFaceModel
from meshrun.prepare import row_lengths, training_data
from meshrun.prepare.configure import Config
from meshrun.prepare.training_data import Data
from meshrun.prepare.vocabulary_choice import choose_vocabularies

_T5_VOCABULARY_SIZE = 32100


def assumed_data(config: Config, weights: Weights | None, context: row_lengths.Context) -> Data:
    bindings = config.bindings
    name = bindings.peek("mesh_train_dataset_fn.mixture_or_task_name")
    is_task = bindings.refers_to(training_data.DATASET_FN, mesh_transformer.mesh_train_dataset_fn)
    task = tasks.find(name, "") if is_task and tasks.is_registered(name) else None
    try:
        vocabularies = choose_vocabularies(config, task, weights)
    except UsageError:
        if bindings.origin("meshrun/vocabulary").is_users or config.settings.launch.add_tokens:
            raise
        stand_in = Bytes()  # Only its size is ever asked for.
        stand_in.size = _T5_VOCABULARY_SIZE
        if isinstance(weights, HuggingFaceModel):
            stand_in.size = weights.config["vocab_size"]
        console.notice(
            f"Assuming a vocabulary of {stand_in.size:,} ids. --vocabulary names the real one."
        )
        return _shapes_alone(config, Vocabularies.shared(stand_in), is_task)
    if training_data.shapes_depend_on_files(config):
        return training_data.settle_data(config, vocabularies, context)
    return _shapes_alone(config, vocabularies, is_task)


def _shapes_alone(config: Config, vocabularies: Vocabularies, is_task: bool) -> Data:
    lengths = training_data.lengths_for_objective(config)
    if config.values.model_type == "lm":
        lengths = {"targets": lengths["targets"]}
    is_packed = not is_task or config.bindings.get("mesh_train_dataset_fn.pack", True)
    features = packing.feature_names(lengths) if is_packed else frozenset(lengths)
    return Data(vocabularies, features, lengths, None, None, {})
