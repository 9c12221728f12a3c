"""Opens the training data that the config names."""

import contextlib
import functools
import math
from typing import Any

from meshrun import console, hosts, storage
from meshrun.compat import mesh_transformer, tf
from meshrun.config import options
from meshrun.config.origin import CHOSEN, Origin, Source
from meshrun.data import objectives, statistics, tasks, text_lines
from meshrun.data.batches import TrainingData
from meshrun.data.file_data import FileData
from meshrun.data.function_data import FunctionData
from meshrun.data.pairs import ReadOptions
from meshrun.data.token_store import TokenStore
from meshrun.data.vocabulary import Vocabularies
from meshrun.errors import UsageError
from meshrun.modes.session import Session
from meshrun.program.model import FEATURES

DATASET_FN = "run.train_dataset_fn"
FILENAME = "tsv_dataset_fn.filename"
FITTED = options.PREFIX + "fitted_lengths"
_TASK_NAME = "mesh_train_dataset_fn.mixture_or_task_name"
_LENGTH_MULTIPLE = 32


def training_task(session: Session) -> Any:
    """The seqio task or mixture to train on, if the data is one."""
    bindings = session.bindings
    if not bindings.refers_to(DATASET_FN, mesh_transformer.mesh_train_dataset_fn):
        return None
    return named_task(session, _TASK_NAME)


def named_task(session: Session, binding: str) -> Any:
    """The task that a binding names, unless the name is left over from another run."""
    bindings = session.bindings
    name, origin = bindings.get(binding), bindings.origin(binding)
    if origin.is_users:
        return tasks.find(name, origin)
    is_stale = bindings.refers_to(DATASET_FN, mesh_transformer.tsv_dataset_fn)
    task = tasks.find(name, origin) if tasks.is_registered(name) and not is_stale else None
    is_same_run = binding == _TASK_NAME and session.continues_saved_run
    if task is None or (tasks.needs_download(task) and not is_same_run):
        raise UsageError(
            f"The mixture {name!r} is inherited from a config, and meshrun does not download or "
            f"evaluate one unasked. Ask with --gin_param=\"MIXTURE_NAME = '{name}'\" (and "
            "--module_import for your own task), or use --train_file or --eval_file."
        )
    return task


def read_options(session: Session) -> ReadOptions:
    session.config.use_options("files")
    return ReadOptions(**{name: getattr(session.options, name) for name in vars(ReadOptions())})


def sequence_lengths(session: Session) -> dict[str, int] | None:
    """The configured lengths, with those of the length flags over them."""
    lengths = session.config.sequence_length
    flags = dict(zip(("inputs", "targets"), session.request.lengths, strict=True))
    given = {name: length for name, length in flags.items() if length}
    if given:
        lengths = (lengths or dict.fromkeys(flags, 512)) | given
        session.bindings.bind(
            "run.sequence_length", lengths, Origin(Source.COMMAND, "a length flag")
        )
    return lengths


def training_lengths(session: Session) -> dict[str, int]:
    lengths = sequence_lengths(session)
    if lengths is None:
        raise UsageError(
            "Training needs run.sequence_length, like {'inputs': 512, 'targets': 128}."
        )
    return lengths


def shapes_depend_on_files(session: Session) -> bool:
    """Whether files that are at hand decide the lengths or the number of steps."""
    patterns = session.bindings.peek(FILENAME) if _reads_files(session) else None
    if not patterns or not (_lengths_are_unchosen(session) or session.options.epochs):
        return False
    with contextlib.suppress(UsageError):
        return bool(text_lines.expand(patterns))
    console.notice("The training files are not here, so the lengths are not fitted to them.")
    return False


def epochs(session: Session) -> int | None:
    """A saved number of epochs gives way to a number of steps that the user asks for now."""
    origin = session.bindings.origin
    asks_for_steps = origin("meshrun/steps").is_users or origin("run.train_steps").is_users
    if session.options.epochs and origin("meshrun/epochs").is_inherited and asks_for_steps:
        session.bindings.unbind("meshrun/epochs")
    return session.options.epochs if session.bindings.is_bound("meshrun/epochs") else None


def open_training_data(session: Session, vocabularies: Vocabularies) -> TrainingData:
    config, bindings = session.config, session.bindings
    function = config.function(DATASET_FN)
    if function is None:
        raise UsageError(
            "There is no training data. Use `meshrun train --train_file FILE`, "
            "or --gin_file=dataset.gin with --gin_param=\"MIXTURE_NAME = 'my_task'\"."
        )
    may_fit = _lengths_are_unchosen(session)
    lengths = training_lengths(session)
    if _reads_files(session):
        return _file_data(session, vocabularies, lengths, may_fit)
    if epochs(session):
        raise UsageError("--epochs counts passes over a --train_file. For this data, use --steps.")
    arguments: dict[str, Any] = {
        "sequence_length": lengths,
        "vocabulary": vocabularies.for_mesh_tf,
        "dataset_split": config.text("run.dataset_split") or "train",
    }
    task = training_task(session)
    if task and bindings.get("mesh_train_dataset_fn.seed") is None:
        arguments["seed"] = session.options.seed
    if task and arguments["dataset_split"] != "train":
        console.notice(f"Training on the split {arguments['dataset_split']!r}, as bound.")
    tf.random.set_seed(session.options.seed)  # For shuffles that have no seed of their own.
    name = f"the task {task.name}" if task else getattr(function, "__name__", "train_dataset_fn")
    make = functools.partial(function, **arguments)
    # Without shuffling, the user has fixed each batch, and so every host reads all of it.
    if task and hosts.share().count > 1 and bindings.get("mesh_train_dataset_fn.shuffle", True):
        make = functools.partial(
            tasks.sharded_dataset,
            task,
            hosts.share(),
            lengths,
            arguments["dataset_split"],
            seed=arguments.get("seed", bindings.get("mesh_train_dataset_fn.seed")),
            use_cached=bindings.get("mesh_train_dataset_fn.use_cached", False),
            pack=bindings.get("mesh_train_dataset_fn.pack", True),
        )
        return FunctionData(make, name, lengths, FEATURES, is_seeded=True, is_sharded=True)
    return FunctionData(make, name, lengths, FEATURES, is_seeded=task is not None)


def _lengths_are_unchosen(session: Session) -> bool:
    return session.bindings.origin("run.sequence_length").source == Source.DEFAULT


def _reads_files(session: Session) -> bool:
    is_tsv = session.bindings.refers_to(DATASET_FN, mesh_transformer.tsv_dataset_fn)
    return is_tsv and not _needs_t5s_reader(session)


def _needs_t5s_reader(session: Session) -> bool:
    """These bindings fix the order, or drop examples, in ways that only t5's function follows."""
    bindings = session.bindings
    keeps_order = bindings.peek("tsv_dataset_fn.shuffle_buffer_size") == 1
    return keeps_order or bool(bindings.peek("packed_parallel_tsv_dataset.max_encoded_len"))


def _file_data(
    session: Session, vocabularies: Vocabularies, lengths: dict[str, int], may_fit: bool
) -> FileData:
    config, settings = session.config, session.options

    def is_paths(value: Any) -> bool:
        return all(
            isinstance(p, str) for p in (value if isinstance(value, list | tuple) else [value])
        )

    patterns = config.value(FILENAME, None, is_paths, "a path in quotes, or a list of them")
    if not patterns:
        raise UsageError(f"{FILENAME} has no value. Bind it, or use --train_file.")
    paths = text_lines.expand(patterns)
    absolute = [storage.absolute(path) for path in paths]
    origin = session.bindings.origin(FILENAME)
    session.bindings.bind(FILENAME, absolute if len(paths) > 1 else absolute[0], origin)
    kind = settings.objective or ("lm" if config.model_type == "lm" else "pairs")
    used = list(vocabularies) if kind == "pairs" else [vocabularies.targets]
    store = TokenStore(paths, used, read_options(session))
    session.cleanup.callback(store.close)
    objective = None
    if kind == "lm":
        lengths = {"targets": lengths["targets"]}
        objective = objectives.language_model(lengths["targets"])
    else:
        lengths = {name: lengths.get(name, lengths["targets"]) for name in ("inputs", "targets")}
    if kind == "span_corruption":
        noise = (settings.noise_density, settings.mean_noise_span_length)
        objective = objectives.span_corruption(lengths, vocabularies.targets, *noise)
    if config.model_type == "aligned":
        _require_aligned(store, paths)
    elif kind == "pairs" and may_fit:
        lengths = _fitted(session, store, lengths)
    return FileData(store, lengths, settings.seed, objective, epochs(session))


def _fitted(session: Session, store: TokenStore, limits: dict[str, int]) -> dict[str, int]:
    """Nobody chose the defaults' 512, so rows need be no longer than the longest example."""
    lengths = dict(limits)
    histograms = store.summary["histograms"]
    for name, histogram, flag in zip(limits, histograms, session.request.lengths, strict=True):
        rounded = (
            math.ceil(max(hosts.gather(statistics.percentile(histogram, 100))) / _LENGTH_MULTIPLE)
            * _LENGTH_MULTIPLE
        )
        lengths[name] = flag or min(limits[name], rounded)
    if lengths != limits:
        console.notice(f"No sequence lengths were chosen; using {lengths}, which fit the data.")
        session.bindings.bind("run.sequence_length", lengths, CHOSEN)
        session.bindings.bind(FITTED, True, CHOSEN)
    return lengths


def _require_aligned(store: TokenStore, paths: list[str]) -> None:
    inputs, targets = store.summary["histograms"]
    if inputs != targets:
        raise UsageError(
            f"model_type 'aligned' needs each target to have as many tokens as its input, and in "
            f"{console.listed(paths)} they differ. Mend the data, or use 'bitransformer'."
        )
