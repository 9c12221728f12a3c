"""The data stage: which data the config names, and the lengths that follow from it."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from meshrun.checkpoints import Weights
from meshrun.cluster import hosts
from meshrun.data.batches import TrainingData, file_data, hold_out, mixture, packing, row_shapes
from meshrun.data.objectives import objectives
from meshrun.data.readers import ReadOptions, first_look, parallel, text_lines
from meshrun.data.tokenizers import Bytes, Vocabularies
from meshrun.errors import UsageError
from meshrun.graph.model import FEATURES
from meshrun.graph.tasks import seqio_vocabulary, tasks
from meshrun.graph.tasks.function_data import FunctionData
from meshrun.io import console, storage
from meshrun.job.spec import TrainFiles
from meshrun.libraries.compat import mesh_transformer, tf
from meshrun.models.huggingface import HuggingFaceModel
from meshrun.prepare import new_tokens, row_lengths
from meshrun.prepare.configure import Config
from meshrun.prepare.vocabulary_choice import choose_vocabularies
from meshrun.settings import PREFIX, TRAIN_FILE, Settings
from meshrun.settings.statements import leaves

DATASET_FN = "run.train_dataset_fn"
DEFAULT_LENGTH = row_shapes.USUAL_LIMIT
_TASK_NAME = "mesh_train_dataset_fn.mixture_or_task_name"
_T5_VOCABULARY_SIZE = 32100


@dataclasses.dataclass(frozen=True)
class Data:
    vocabularies: Vocabularies
    features: frozenset[str]
    lengths: dict[str, int]
    opened: TrainingData | None  # None for a plan that does without the data.
    files: TrainFiles | None
    resolved: Mapping[str, Any]  # What the saved config must say to find the same rows.
    settings: Settings | None = None  # With what the files have settled, if there are any.


def training_task(config: Config) -> Any:
    """Returns the seqio task or mixture to train on, if the data is one."""
    if not config.bindings.refers_to(DATASET_FN, mesh_transformer.mesh_train_dataset_fn):
        return None
    return named_task(config, _TASK_NAME)


def named_task(config: Config, binding: str) -> Any:
    """Returns the task that a binding names, unless the name is left over from another run."""
    bindings = config.bindings
    name, origin = bindings.get(binding), bindings.origin(binding)
    if origin.is_users:
        return tasks.find(name, origin)
    is_stale = bindings.refers_to(DATASET_FN, mesh_transformer.tsv_dataset_fn)
    task = tasks.find(name, origin) if tasks.is_registered(name) and not is_stale else None
    is_same_run = binding == _TASK_NAME and config.continues_saved_run
    if task is None or (tasks.needs_download(task) and not is_same_run):
        raise UsageError(
            f"The mixture {name!r} is inherited from a config, and meshrun does not download or "
            f"evaluate one unasked. Ask with --gin_param=\"MIXTURE_NAME = '{name}'\" (and "
            "--module_import for your own task), or use --train_file or --eval_file."
        )
    return task


def sequence_lengths(config: Config) -> dict[str, int] | None:
    """Returns the configured lengths, with those of the length flags over them."""
    lengths = config.values.sequence_length
    given, usual = config.settings.run.given_lengths, ("inputs", "targets")
    return (lengths or dict.fromkeys(usual, DEFAULT_LENGTH)) | given if given else lengths


def lengths_for_objective(config: Config) -> dict[str, int]:
    """Returns the training lengths, with the targets' from the objective unless the user chose."""
    lengths, settings = training_lengths(config), config.settings
    target_length = objectives.chosen(settings).target_length
    if (
        not target_length
        or settings.run.target_sequence_length
        or not row_lengths.are_unchosen(config)
    ):
        return lengths
    inputs = lengths.get("inputs", lengths["targets"])
    return {"inputs": inputs, "targets": target_length(inputs, settings)}


def training_lengths(config: Config) -> dict[str, int]:
    lengths = sequence_lengths(config)
    if lengths is None:
        raise UsageError(
            "Training needs run.sequence_length, like {'inputs': 512, 'targets': 128}."
        )
    return lengths


def shapes_depend_on_files(config: Config) -> bool:
    """Whether files that are at hand decide the lengths or the number of steps."""
    patterns = config.bindings.peek(TRAIN_FILE) if _reads_files(config) else None
    if not patterns or not (row_lengths.are_unchosen(config) or config.settings.run.epochs):
        return False
    with contextlib.suppress(UsageError):
        return bool(text_lines.expand(list(leaves(patterns))))
    console.notice("The training files are not here, so the lengths are not fitted to them.")
    return False


def settle_data(config: Config, vocabularies: Vocabularies, context: row_lengths.Context) -> Data:
    if config.values.function(DATASET_FN) is None:
        raise UsageError(
            "There is no training data. Use `meshrun train --train_file FILE`, "
            "or --gin_file=dataset.gin with --gin_param=\"MIXTURE_NAME = 'my_task'\"."
        )
    lengths = training_lengths(config)
    if _reads_files(config):
        return _files(config, vocabularies, context)
    _refuse_settings_for_files(config)
    data = function_data(config, vocabularies, lengths)
    return Data(
        vocabularies, data.features, data.lengths, data, None, changed_lengths(config, lengths)
    )


def changed_lengths(config: Config, lengths: dict[str, int]) -> dict[str, Any]:
    return {} if lengths == config.values.sequence_length else {row_lengths.LENGTHS: lengths}


def function_data(
    config: Config, vocabularies: Vocabularies, lengths: dict[str, int]
) -> FunctionData:
    bindings, seed = config.bindings, config.settings.run.seed
    function = config.values.function(DATASET_FN)
    arguments: dict[str, Any] = {
        "sequence_length": lengths,
        "vocabulary": seqio_vocabulary.for_mesh_tf(vocabularies),
        "dataset_split": config.values.text("run.dataset_split") or "train",
    }
    task = training_task(config)
    if task and bindings.get("mesh_train_dataset_fn.seed") is None:
        arguments["seed"] = seed
    if task and arguments["dataset_split"] != "train":
        console.say(f"Training on the split {arguments['dataset_split']!r}, as bound.")
    name = f"the task {task.name}" if task else getattr(function, "__name__", "train_dataset_fn")

    def make() -> Any:
        tf.random.set_seed(seed)  # For shuffles that have no seed of their own.
        return function(**arguments)

    deciding: dict[str, Any] = {"seed": seed, "split": arguments["dataset_split"]}
    if not task:
        return FunctionData(make, name, lengths, FEATURES, is_seeded=False, settings=deciding)
    deciding["seed"] = arguments.get("seed", bindings.get("mesh_train_dataset_fn.seed"))
    for option, default in (("shuffle", True), ("pack", True), ("use_cached", False)):
        deciding[option] = bindings.get(f"mesh_train_dataset_fn.{option}", default)
    # Without shuffling, the user has fixed each batch, and so every host reads all of it.
    is_sharded = hosts.share().count > 1 and bool(deciding["shuffle"])
    share = hosts.share() if is_sharded else hosts.Share()

    def rows(before_packing: Callable[[Any], Any] = lambda examples: examples) -> Any:
        tf.random.set_seed(seed)
        return tasks.sharded_dataset(
            task, share, lengths, **deciding, before_packing=before_packing
        )

    return FunctionData(
        rows if is_sharded else make,
        name,
        lengths,
        FEATURES,
        is_seeded=True,
        settings=deciding,
        is_sharded=is_sharded,
        shortcut=rows,
    )


def _reads_files(config: Config) -> bool:
    is_tsv = config.bindings.refers_to(DATASET_FN, mesh_transformer.tsv_dataset_fn)
    return is_tsv and not _needs_t5s_reader(config)


def _needs_t5s_reader(config: Config) -> bool:
    """Whether a binding fixes the order, or drops examples, as only t5's own function does."""
    bindings = config.bindings
    keeps_order = bindings.peek("tsv_dataset_fn.shuffle_buffer_size") == 1
    return keeps_order or bool(bindings.peek("packed_parallel_tsv_dataset.max_encoded_len"))


def _refuse_settings_for_files(config: Config) -> None:
    mixes = "Mix tasks with a seqio mixture."
    fixes = {
        "hold_out": "Validate with --validation_split or --eval_file.",
        "target_file": "Leave it out.",
        "train_weights": mixes,
        "mixing_temperature": mixes,
    }
    for name, fix in fixes.items():
        if config.settings[name] in (None, ()):
            continue
        if config.bindings.refers_to(DATASET_FN, mesh_transformer.tsv_dataset_fn):
            raise UsageError(
                f"--{name} needs meshrun's reader, and tsv_dataset_fn.shuffle_buffer_size = 1 or "
                "packed_parallel_tsv_dataset.max_encoded_len asks for t5's. Drop that binding."
            )
        raise UsageError(
            f"--{name} applies to --train_file, and this data comes from a task or a function. "
            f"{fix} {hold_out.how_to_clear(name)}"
        )


def _files(config: Config, vocabularies: Vocabularies, context: row_lengths.Context) -> Data:
    config.values.use_settings("files", "mixing")
    sources = [list(map(storage.absolute, text_lines.expand(one))) for one in _patterns(config)]
    paths = [path for source in sources for path in source]
    is_mixed = mixture.is_asked_for(config.settings)
    if is_mixed and config.settings.launch.engine == "estimator" and config.settings.launch.tpu:
        raise UsageError("On a TPU the estimator engine reads files unmixed. Use --engine=xla.")
    model_type = config.values.model_type
    objective = objectives.chosen(config.settings, model_type)
    sizes = tuple(map(len, sources)) if is_mixed else ()
    content_id = parallel.content_id(paths, ReadOptions.of(config.settings))
    files = TrainFiles(tuple(paths), content_id, objective.name, sizes)
    resolved: dict[str, Any] = {TRAIN_FILE: files.binding}
    bound = lengths_for_objective(config)
    rows = row_lengths.Rows(objective.row_lengths(bound))
    templates = {} if objective.reads_text else first_look.known_templates(paths, config.settings)
    resolved |= {PREFIX + name: template for name, template in templates.items()}
    settings = config.settings.updated(**templates)
    vocabularies = new_tokens.for_files(config, vocabularies, files, settings)
    with contextlib.closing(file_data.training_store(files, vocabularies, settings)) as store:
        if model_type == "aligned":
            _require_aligned(store.summary["histograms"], paths)
            if not settings.launch.lenient_reading:
                row_lengths.require_room(config, store, rows.lengths)
        elif not objective.reads_text:
            rows = row_lengths.settle(config, store, rows.lengths, vocabularies, context)
    resolved |= rows.bindings if rows.are_fitted else changed_lengths(config, bound)
    settings = rows.applied_to(settings)
    data = file_data.open_for_training(files, rows.lengths, vocabularies, settings)
    config.scope.callback(data.close)
    return Data(vocabularies, data.features, rows.lengths, data, files, resolved, settings)


def _patterns(config: Config) -> list[Any]:
    """Returns one item for each --train_file. In a saved mixture, a pattern has become a list."""

    def is_paths(value: Any, depth: int = 2) -> bool:
        if depth and isinstance(value, list | tuple):
            return all(item and is_paths(item, depth - 1) for item in value)
        return isinstance(value, str)

    patterns = config.values.value(
        TRAIN_FILE, None, is_paths, "a path in quotes, or a list of them"
    )
    if not patterns:
        raise UsageError(f"{TRAIN_FILE} has no value. Bind it, or use --train_file.")
    return [patterns] if isinstance(patterns, str) else list(patterns)


def _require_aligned(histograms: list[Any], paths: list[str]) -> None:
    if histograms[0] != histograms[-1]:
        raise UsageError(
            f"model_type 'aligned' needs each target to have as many tokens as its input, and in "
            f"{console.listed(paths)} they differ. Mend the data, or use 'bitransformer'."
        )


def assumed_data(config: Config, weights: Weights | None, context: row_lengths.Context) -> Data:
    bindings = config.bindings
    name = bindings.peek("mesh_train_dataset_fn.mixture_or_task_name")
    is_task = bindings.refers_to(DATASET_FN, mesh_transformer.mesh_train_dataset_fn)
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
    if shapes_depend_on_files(config):
        return settle_data(config, vocabularies, context)
    return _shapes_alone(config, vocabularies, is_task)


def _shapes_alone(config: Config, vocabularies: Vocabularies, is_task: bool) -> Data:
    lengths = lengths_for_objective(config)
    if config.values.model_type == "lm":
        lengths = {"targets": lengths["targets"]}
    is_packed = not is_task or config.bindings.get("mesh_train_dataset_fn.pack", True)
    features = packing.feature_names(lengths) if is_packed else frozenset(lengths)
    return Data(vocabularies, features, lengths, None, None, {})
