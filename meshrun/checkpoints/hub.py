"""Fetches a model, or a PEFT adapter, from the Hugging Face hub."""

import os

from meshrun import storage
from meshrun.checkpoints import huggingface_tokenizer, huggingface_weights
from meshrun.errors import UsageError, summarize
from meshrun.observations import observed

_CONFIG = "config.json"
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_USAGE = ("generation_config.json", "meshrun_usage.json")
_SMALL_FILES = (_CONFIG, _ADAPTER_CONFIG, *_USAGE, *huggingface_tokenizer.FILES)
_SAFETENSORS = ("model*.safetensors", "model.safetensors.index.json", _ADAPTER_WEIGHTS)
_PICKLES = ("pytorch_model.bin", "pytorch_model-*.bin", "pytorch_model.bin.index.json")


@observed
def download(name: str, with_weights: bool) -> str:
    """The local folder of a model on the hub. A copy from an earlier run is used as it is."""
    try:
        cached = _cached(name)
        if cached and with_weights and not _has_weights(cached):
            cached = None
        if cached and _has_tokenizer(cached):
            return cached
        try:
            return _fetch(name, with_weights)
        except Exception:
            if cached:  # Some models have no tokenizer, and --vocabulary then names one.
                return cached
            raise
    except Exception as error:
        raise UsageError(
            f"{name} is not a local path, and the Hugging Face hub did not supply it "
            f"({summarize(error)[:160]}). Check the name and the connection."
        ) from error


def _cached(name: str) -> str | None:
    """Another library may have fetched only some of this folder's files."""
    import huggingface_hub  # Slow to import, and most runs do not need it.

    paths = (huggingface_hub.try_to_load_from_cache(name, n) for n in (_CONFIG, _ADAPTER_CONFIG))
    return next((os.path.dirname(path) for path in paths if isinstance(path, str)), None)


def _fetch(name: str, with_weights: bool) -> str:
    import huggingface_hub

    patterns = [*_SMALL_FILES, *(_SAFETENSORS if with_weights else ())]
    folder = str(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    if with_weights and not _has_weights(folder):  # Many have both kinds, and one is enough.
        folder = str(huggingface_hub.snapshot_download(name, allow_patterns=[*patterns, *_PICKLES]))
    return folder


def _has_weights(folder: str) -> bool:
    present = storage.names_in(folder)
    if _ADAPTER_CONFIG in present and _ADAPTER_WEIGHTS in present:
        return True
    needed = huggingface_weights.file_names(folder)
    return bool(needed) and set(needed) <= set(present)


def _has_tokenizer(folder: str) -> bool:
    """An adapter may leave that to its base."""
    return _ADAPTER_CONFIG in storage.names_in(folder) or huggingface_tokenizer.is_in(folder)
