"""Picks the run's vocabulary from the flags, the task and the checkpoint."""

import contextlib
from collections.abc import Iterator
from typing import Any

from meshrun.checkpoints import Weights
from meshrun.data.tokenizers import Bytes, Vocabularies, added_tokens, trimming
from meshrun.errors import UsageError, VocabularyError
from meshrun.graph.tasks import seqio_vocabulary, tasks
from meshrun.io import console, observations
from meshrun.job.spec import ModelSpec
from meshrun.layout import Precision
from meshrun.libraries import compat
from meshrun.libraries.compat import mesh_transformer, t5
from meshrun.models import locate, vocabulary_files
from meshrun.models.huggingface import HuggingFaceModel
from meshrun.prepare import trim_vocabulary
from meshrun.prepare.configure import Config

_DIVISOR = "Unitransformer.vocab_divisor"
_USUAL_DIVISOR = 128
TRIMMED_TABLE = {_DIVISOR: trimming.MULTIPLE}


def choose_vocabularies(config: Config, task: Any, weights: Weights | None) -> Vocabularies:
    """Returns the run's vocabularies, given its task, if any, and the weights it starts from."""
    named = _named(config, weights)
    try:
        stored = _stored(config, weights)
    except UsageError:
        if not (named and isinstance(weights, HuggingFaceModel)):
            raise
        stored = None  # --vocabulary is the way past a tokenizer that cannot be used.
    is_own = bool(stored and weights and config.is_own_folder(weights.folder))
    if named and stored and is_own and all(map(added_tokens.extends, stored, named)):
        named = stored  # The run was given this vocabulary, and added tokens to it.
    if named and is_own and config.request.trains and config.settings.launch.trim_vocabulary:
        named = stored
    if task:
        config.scope.enter_context(_blaming_task(task.name))
        chosen = of_task(config, task, named or stored, weights)
        if named and not chosen.tokenize_like(named):
            raise UsageError(
                f"The task {task.name} tokenizes with a vocabulary of its own, which is not the "
                "one given. Drop --vocabulary, or change the task."
            )
    else:
        chosen = named or stored or of_task(config, _configured_task(config), None, weights)
    if stored and weights and chosen.specs and not chosen.tokenize_like(stored):
        if is_own:
            raise vocabulary_files.another_vocabulary(weights.name)
        whose = f" of the task {task.name}" if task else ""
        problem = f"The vocabulary{whose} is not the one that {weights.name} was trained with."
        if not (named or config.request.is_original):
            raise UsageError(f"{problem} If that is meant, name it with --vocabulary too.")
        console.warn(problem)
    if config.settings.launch.trim_vocabulary:
        chosen = trim_vocabulary.trim(config, chosen, task, config.request.trains and is_own)
    if config.request.trains and config.settings.launch.add_tokens:
        chosen = _with_added_tokens(config, chosen, task, resumes=is_own)
    fit_table(config, chosen)
    return chosen


def before_adding(config: Config, weights: Weights) -> Vocabularies | None:
    """Returns the vocabularies that a new run from these weights began with."""
    owner = locate.owner_of_config(weights)
    with console.muted(), contextlib.suppress(UsageError):  # Choosing has said it all.
        return _named(config, owner) or _stored(config, owner)
    return None


def kept_token_ids(
    config: Config, vocabularies: Vocabularies, weights: Weights | None
) -> tuple[int, ...]:
    """Returns `ModelSpec.kept_token_ids`, for the weights that a new run or an export reads."""
    whole = weights and config.settings.launch.trim_vocabulary and before_adding(config, weights)
    return trim_vocabulary.rows_in(whole, vocabularies) if whole else ()


def fit_table(config: Config, vocabularies: Vocabularies) -> None:
    if table := table_bindings(config, vocabularies):
        config.scope.enter_context(config.bindings.overridden(table))


@contextlib.contextmanager
def _blaming_task(name: str) -> Iterator[None]:
    """Names the task in a vocabulary error, which shows only later, when weights are loaded."""
    try:
        yield
    except VocabularyError as error:
        raise UsageError(
            f"{error.problem} The task {name} brings its own: give its output_features the "
            "checkpoint's vocabulary, or use a checkpoint that has the task's."
        ) from error


def table_bindings(config: Config, vocabularies: Vocabularies) -> dict[str, int]:
    """Returns the bindings that keep one added token from doubling a table, or that trim it.

    A table that Transformers resized is its own divisor.
    """
    if config.settings.launch.trim_vocabulary:
        return TRIMMED_TABLE
    divisor = config.bindings.peek(_DIVISOR)
    is_outgrown = (
        any(map(added_tokens.has_added_tokens, vocabularies))
        and isinstance(divisor, int)
        and _USUAL_DIVISOR < divisor < max(one.size for one in vocabularies) < 2 * divisor
        and not config.bindings.origin(_DIVISOR).is_users
    )
    return {_DIVISOR: _USUAL_DIVISOR} if is_outgrown else {}


def _with_added_tokens(
    config: Config, chosen: Vocabularies, task: Any, resumes: bool
) -> Vocabularies:
    if task:
        raise UsageError(
            f"--add_tokens cannot change how the task {task.name} tokenizes. "
            "Train on files, with --train_file."
        )
    if config.settings.run.lora_rank and not chosen.is_shared:
        raise UsageError("LoRA cannot add tokens to a model with two vocabularies. Drop one flag.")
    tokens = added_tokens.parse(config.settings.launch.add_tokens)
    lacked = {token for one in chosen for token in added_tokens.lacking(one, tokens)}
    new = [token for token in tokens if token in lacked]
    if resumes and new:
        raise UsageError(
            f"{config.request.model_dir} holds a run that began without {_listed(new)}. To add "
            f"tokens, train in a new --model_dir with --pretrained={config.request.model_dir}."
        )
    if not resumes and (known := [token for token in tokens if token not in lacked]):
        console.notice(f"The vocabulary already has {_listed(known)}.")
    if new:
        console.say(f"Adding {_listed(new)} to the vocabulary.")
    targets = added_tokens.with_tokens(chosen.targets, tokens)
    if chosen.is_shared:
        return Vocabularies.shared(targets)
    return Vocabularies(added_tokens.with_tokens(chosen.inputs, tokens), targets)


def _listed(tokens: list[str]) -> str:
    return console.listed(map(repr, tokens), 20)


def of_task(
    config: Config, task: Any, local: Vocabularies | None, weights: Weights | None = None
) -> Vocabularies:
    """Returns a task's vocabularies, or t5's default one.

    The default lies on gs://, so `local` takes its place.
    """
    if task is None:
        wanted = (t5.data.get_default_vocabulary(),) * 2
    else:
        features = task.output_features
        targets = features.get("targets") or next(iter(features.values()))
        wanted = (features.get("inputs", targets).vocabulary, targets.vocabulary)
    if any(map(compat.is_default_vocabulary, wanted)):
        if local:
            if isinstance(local.targets, Bytes) or not local.specs:
                raise UsageError(
                    "t5's built-in tasks need a SentencePiece vocabulary. Define a byte task."
                )
            if added_tokens.has_added_tokens(local.targets):
                raise UsageError(
                    "t5's built-in tasks need a plain SentencePiece vocabulary, and this model's "
                    "has added tokens or rules of its own. Give meshrun files to read."
                )
            replacement = seqio_vocabulary.to_seqio(local.targets)
            config.scope.enter_context(compat.default_vocabulary_from(replacement))
            wanted = tuple(replacement if compat.is_default_vocabulary(v) else v for v in wanted)
        elif isinstance(weights, HuggingFaceModel):
            raise UsageError(
                f"No vocabulary was found with {weights.name}: it has no tokenizer.json or "
                "spiece.model. Save its tokenizer there, or give --vocabulary."
            )
        elif not str(config.request.model_dir).startswith("gs://"):
            raise UsageError(
                "No vocabulary was found with the model. Give --vocabulary: a SentencePiece file, "
                f"or for T5's own, google-t5/t5-small or {t5.data.DEFAULT_SPM_PATH}."
            )
    return seqio_vocabulary.from_mesh_tf(wanted)


def _named(config: Config, weights: Weights | None) -> Vocabularies | None:
    launch, bindings = config.settings.launch, config.bindings
    if launch.vocabulary:
        return vocabulary_files.named(launch.vocabulary, launch.extra_ids, weights)
    if bindings.refers_to("run.vocabulary", mesh_transformer.get_vocabulary):
        bindings.mark_read("run.vocabulary", "get_vocabulary.mixture_or_task_name")
        return None
    own = bindings.get("run.vocabulary")
    if isinstance(own, str):
        raise UsageError(f"run.vocabulary takes an object. For a file, use --vocabulary={own}.")
    return seqio_vocabulary.from_mesh_tf(own) if own else None


def _stored(config: Config, weights: Weights | None) -> Vocabularies | None:
    folders = [weights.folder] if weights else []
    if not isinstance(weights, HuggingFaceModel):  # No other folder can speak for such a model.
        folders += reversed(config.saved_folders)
    for folder in folders:
        # A cached training job is compared with its directory's vocabulary, wherever that is.
        is_compared = config.request.trains and config.is_own_folder(folder)
        with observations.recording(None) if is_compared else contextlib.nullcontext():
            if found := vocabulary_files.in_folder(
                folder, config.settings.launch.extra_ids, weights
            ):
                return found
    return None


def _configured_task(config: Config) -> Any:
    for key in ("get_vocabulary.mixture_or_task_name", "MIXTURE_NAME"):
        if name := config.bindings.get(key):
            origin = config.bindings.origin(key)
            if origin.is_users or tasks.is_registered(name):
                return tasks.find(name, origin)
    return None


def model_spec(config: Config, vocabularies: Vocabularies, precision: Precision) -> ModelSpec:
    sizes = (vocabularies.inputs.size, vocabularies.targets.size)
    return ModelSpec(config.values.model_type, *sizes, precision)
