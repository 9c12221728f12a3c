"""Finds the weights that a name stands for: a checkpoint, a folder, or a model on the hub."""

import os
import re

from meshrun.checkpoints import ModelDirectory, Weights, adapters, moves, selection, stores
from meshrun.errors import UsageError, blame_input
from meshrun.io import console, storage
from meshrun.models import huggingface, huggingface_tokenizer, peft
from meshrun.models.hub import download
from meshrun.models.huggingface import HuggingFaceModel

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?")
_CHECKPOINT_FILE = re.compile(r"\.(index|meta|orbax/?|data-\d+-of-\d+)$")


def open_weights(name: str, with_weights: bool = True, base: str | None = None) -> Weights:
    """Opens the weights that `name` stands for. `base` is the new place of LoRA adapters' base.

    Without `with_weights`, only the config and the vocabulary of a hub model are fetched.
    """
    return with_base(_open_stored(name, with_weights), base)


def with_base(stored: Weights, moved_to: str | None = None) -> Weights:
    """Returns LoRA adapters joined to their base, and any other weights as they are."""
    record = _adapter_record(stored)
    if record is None:
        return stored

    def open_base(with_weights: bool) -> Weights:
        name = moves.same_checkpoint(moved_to, record.base) if moved_to else record.base
        if not name:
            raise UsageError(f"{stored.name} names no base model. Name it with --lora_base.")
        try:
            base = _open_stored(name, with_weights)
        except UsageError as error:
            raise UsageError(
                f"{stored.name} holds adapters for {name}, which cannot be opened. {error} "
                "If it has moved, name it with --lora_base."
            ) from error
        if _adapter_record(base):
            raise UsageError(f"{name} holds adapters too. Give a whole model as --lora_base.")
        if isinstance(base, HuggingFaceModel) and isinstance(stored, peft.PeftAdapters):
            peft.check_numbering(base.token_ids.special, stored.shapes, record.token_ids)
        if with_weights and isinstance(stored, peft.PeftAdapters):
            peft.check_head(base, stored.shapes)
        return base

    return adapters.Adapted(stored, record, open_base)


def owner_of_config(weights: Weights | None) -> Weights | None:
    """Returns the weights whose folder has the vocabulary. For PEFT's that may be the base."""
    if isinstance(weights, adapters.Adapted) and isinstance(weights.adapters, peft.PeftAdapters):
        return weights if huggingface_tokenizer.is_in(weights.folder) else weights.open_base(False)
    return weights


def is_encoder_alone(weights: Weights) -> bool:
    if isinstance(weights, adapters.Adapted) and isinstance(weights.adapters, peft.PeftAdapters):
        weights = weights.open_base(False)
    return isinstance(weights, HuggingFaceModel) and weights.is_encoder_alone


def _adapter_record(stored: Weights) -> adapters.AdapterRecord | None:
    if isinstance(stored, peft.PeftAdapters):
        return stored.record
    if isinstance(stored, HuggingFaceModel) or not adapters.adapted_matrices(stored.shapes):
        return None
    directory = ModelDirectory(stored.folder)
    record = directory.record(stored.step) or directory.run_record()
    fix = f"Copy its {stores.RECORD_SUFFIX} file with it."
    with blame_input(f"{stored.name} holds adapters, and nothing says for which model", fix):
        return moves.adapter_record(directory, record)


def _open_huggingface(folder: str, name: str) -> Weights:
    if not storage.is_file(os.path.join(folder, peft.CONFIG)):
        return HuggingFaceModel(folder, name)
    if is_hub_name(name):  # Adapters are small, and say themselves which matrices they adapt.
        folder = download(name, True)
    return peft.PeftAdapters(folder, name)


def _open_stored(name: str, with_weights: bool) -> Weights:
    path = os.path.expanduser(name)
    prefix = _CHECKPOINT_FILE.sub("", path)
    if stores.exists(prefix):
        return stores.open_checkpoint(prefix)
    if storage.is_folder(path):
        if stores.steps_in(path):
            return stores.open_checkpoint(selection.default_checkpoint(path))
        if {huggingface.CONFIG, peft.CONFIG} & set(storage.names_in(path)):
            return _open_huggingface(path, name)
        stores.refuse_if_index_is_missing(path)
        raise UsageError(f"{name} holds no model.ckpt-* files and no config.json. Check the path.")
    if is_hub_name(name):
        return _open_huggingface(download(name, with_weights), name)
    stores.refuse_if_index_is_missing(os.path.dirname(path) or ".", prefix)
    steps = stores.steps_in(os.path.dirname(path) or ".")
    present = f" That folder has steps {console.listed(steps, 20)}." if steps else ""
    raise UsageError(f"There is no checkpoint at {name}.{present} Check the path.")


def absolute_name(name: str) -> str:
    """Returns a name that finds the same weights from any working folder."""
    is_path = storage.is_local(name) and (stores.exists(name) or storage.exists(name))
    return storage.absolute(name) if is_path else name


def is_hub_name(name: str) -> bool:
    looks_like_a_file = "ckpt" in name or name.endswith(".model")
    return bool(_HUB_NAME.fullmatch(name)) and not looks_like_a_file and not storage.exists(name)
