"""Finds the weights that a name stands for: a checkpoint, a folder, or a model on the hub."""

import functools
import os
import re

from meshrun import console, storage
from meshrun.checkpoints import bundle, huggingface
from meshrun.errors import UsageError, summarize

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_BUNDLE_FILE = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_SMALL_FILES = ("config.json", "spiece.model", "tokenizer_config.json")


def open_weights(
    name: str, with_weights: bool = True
) -> bundle.Bundle | huggingface.HuggingFaceModel:
    """Without `with_weights`, a Hugging Face model has only its config and its vocabulary."""
    path = os.path.expanduser(name)
    prefix = _BUNDLE_FILE.sub("", path)
    if storage.is_file(f"{prefix}.index"):
        return bundle.Bundle(prefix)
    if storage.gfile.isdir(path):
        if steps := bundle.steps_in(path):
            return bundle.Bundle(bundle.prefix_of(path, steps[-1]))
        if storage.is_file(os.path.join(path, huggingface.CONFIG)):
            return huggingface.HuggingFaceModel(path, name, with_weights)
        raise UsageError(f"{name} holds no model.ckpt-* files and no config.json. Check the path.")
    if is_hub_name(name):
        return huggingface.HuggingFaceModel(download(name, with_weights), name, with_weights)
    steps = bundle.steps_in(os.path.dirname(path) or ".")
    present = f" That folder has steps {console.listed(steps, 20)}." if steps else ""
    raise UsageError(f"There is no checkpoint at {name}.{present} Check the path.")


def folder_of(weights: bundle.Weights) -> str:
    if isinstance(weights, huggingface.HuggingFaceModel):
        return weights.folder
    return os.path.dirname(weights.name) or "."


def is_hub_name(name: str) -> bool:
    looks_like_a_file = "ckpt" in name or name.endswith(".model")
    return bool(_HUB_NAME.fullmatch(name)) and not looks_like_a_file and not os.path.exists(name)


@functools.cache
def download(name: str, with_weights: bool) -> str:
    """The local folder of a model on the hub. A copy from an earlier run is used as it is."""
    import huggingface_hub  # Slow to import, and most runs do not need it.

    def fetch(filename: str) -> str | None:
        cached = huggingface_hub.try_to_load_from_cache(name, filename)
        if cached is not None:  # Either a path, or a mark that the hub has no such file.
            return cached if isinstance(cached, str) else None
        try:
            return huggingface_hub.hf_hub_download(name, filename)
        except huggingface_hub.errors.EntryNotFoundError as error:
            if filename == huggingface.CONFIG or isinstance(error, FileNotFoundError):
                raise
            return None

    try:
        config, *_ = [fetch(filename) for filename in _SMALL_FILES]
        if with_weights and not fetch("model.safetensors"):
            index = fetch("model.safetensors.index.json")
            for filename in set(storage.read_json(index)["weight_map"].values()) if index else ():
                fetch(filename)
    except Exception as error:
        raise UsageError(
            f"{name} is not a local path, and the Hugging Face hub did not supply it "
            f"({summarize(error)[:160]}). Check the name and the connection."
        ) from error
    return os.path.dirname(str(config))
