"""Fetches a model, or a PEFT adapter, from the Hugging Face hub, into its library's cache."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from meshrun.errors import MeshrunError, UsageError, summarize
from meshrun.io.observations import observed
from meshrun.models import (
    byte_level_bpe,
    huggingface_tokenizer,
    huggingface_weights,
    sentence_modules,
)
from meshrun.models.huggingface import CONFIG
from meshrun.models.huggingface_weights import INDEX, PICKLE, SAFETENSORS

_USAGE_FILES = ("generation_config.json", "meshrun_usage.json", "meshrun_base.json")
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# In Transformers' order of choice. Many models have both kinds, and one is enough.
_WEIGHTS = (SAFETENSORS, SAFETENSORS + INDEX, PICKLE, PICKLE + INDEX)
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
_folders: dict[tuple[str, str | None], str] | None = None


def split_revision(name: str) -> tuple[str, str | None]:
    """Returns the repository and the branch, tag or commit of NAME@REVISION."""
    repository, _, revision = name.partition("@")
    return repository, revision or None


@contextlib.contextmanager
def asking_once() -> Iterator[None]:
    """Asks the hub once for each name in this block, which so sees one version of each model."""
    global _folders
    before, _folders = _folders, {} if _folders is None else _folders
    try:
        yield
    finally:
        _folders = before


@observed
def download(name: str, with_weights: bool) -> str:
    """Returns the local folder of a model on the hub."""
    from huggingface_hub import errors  # Slow to import, and most runs do not need it.

    repository, revision = split_revision(name)
    try:
        return _fetch_model(repository, revision, with_weights)
    except MeshrunError:
        raise
    except errors.GatedRepoError as error:
        raise UsageError(
            f"{name} is gated. Accept its terms on its page on the Hugging Face hub, and {_LOG_IN}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UsageError(
            f"{repository} has no branch, tag or commit {revision!r}. Check the revision."
        ) from error
    except Exception as error:
        fix = "Check the name and the connection. HF_HUB_OFFLINE=1 uses a cached copy as it is."
        if isinstance(error, errors.RepositoryNotFoundError):
            fix = f"Check the name. If it is private, {_LOG_IN}."
        raise UsageError(
            f"{name} is not a local path, and the Hugging Face hub did not supply it "
            f"({summarize(error)[:160]}). {fix}"
        ) from error


def _fetch_description(repository: str, revision: str | None) -> str:
    """Fetches all but the weights, and returns their folder, which is named after its commit."""
    small = (_ADAPTER_CONFIG, *huggingface_tokenizer.FILES)
    first = _fetch_first(repository, revision, (CONFIG, *small))
    if first is None:
        raise FileNotFoundError(f"it has no {CONFIG}, or is not in the cache")
    folder = os.path.dirname(first)
    commit = os.path.basename(folder)
    for name in (*small, *_USAGE_FILES, sentence_modules.MODULES):
        _fetch(repository, commit, name)
    for name in () if huggingface_tokenizer.is_in(folder) else byte_level_bpe.FILES:
        _fetch(repository, commit, name)
    for name in sentence_modules.descriptions(folder):
        _fetch(repository, commit, name)
    return folder


def _fetch_model(repository: str, revision: str | None, with_weights: bool) -> str:
    known, key = {} if _folders is None else _folders, (repository, revision)
    folder = known[key] = known.get(key) or _fetch_description(repository, revision)
    commit = os.path.basename(folder)  # So that all files are of one version.
    if with_weights and os.path.exists(os.path.join(folder, _ADAPTER_CONFIG)):
        _fetch(repository, commit, _ADAPTER_WEIGHTS)
    elif with_weights and _fetch_first(repository, commit, _WEIGHTS):
        for name in huggingface_weights.file_names(folder):
            _fetch(repository, commit, name)
        for names in sentence_modules.weight_files(folder):
            _fetch_first(repository, commit, names)
    return folder


def _fetch_first(repository: str, revision: str | None, names: Iterable[str]) -> str | None:
    return next(filter(None, (_fetch(repository, revision, name) for name in names)), None)


def _fetch(repository: str, revision: str | None, name: str) -> str | None:
    """Returns the file's path, or None if the model has no such file."""
    import huggingface_hub
    from huggingface_hub import errors

    # hf_hub_download would ask again for each absent file, and fail while the hub is down.
    cached = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
    if cached is huggingface_hub._CACHED_NO_EXIST:
        return None
    try:
        return str(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        cause = error.__cause__  # A mirror may answer a plain 403 or 404 for an absent file.
        status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
        if status in (403, 404) or isinstance(cause, errors.OfflineModeIsEnabled):
            return None
        raise
