"""The settings that say how a model is used, in a folder of Hugging Face's or PEFT's format.

They are its templates, its labels, the lengths that its texts are cut to and its defaults for
decoding. A model directory has the same in its operative config.
"""

import os
from typing import Any

from meshrun.checkpoints import OPERATIVE_CONFIG, Adapted, Weights, saved_values, selection
from meshrun.data.readers import SAVED_WITH_MODEL
from meshrun.io import storage
from meshrun.job import Search
from meshrun.models import generation_config, locate, peft, sentence_modules
from meshrun.models.huggingface import HuggingFaceModel
from meshrun.models.token_config import TokenIds
from meshrun.settings import Section, Settings, sections

FILE = "meshrun_usage.json"
_IN_FILE = (*SAVED_WITH_MODEL, "cut_inputs_at", "cut_targets_at")
NAMES = (*_IN_FILE, "generation_config")


def in_folder(folder: str, model: Weights, for_training: bool = False) -> dict[str, Any]:
    """Returns the settings that the folder of `model`, or of PEFT's adapters for it, states."""
    ids = model.token_ids if isinstance(model, HuggingFaceModel) else TokenIds()
    path = os.path.join(folder, FILE)
    stated = storage.read_json(path) if storage.is_file(path) else {}
    values = sections.validate({n: stated[n] for n in _IN_FILE if n in stated}, path)
    is_adapter = storage.is_file(os.path.join(folder, peft.CONFIG))
    if not is_adapter:
        values["generation_config"] = generation_config.read(folder, ids, for_training)
        values.setdefault("cut_inputs_at", sentence_modules.longest_input(folder))
        return {name: value for name, value in values.items() if value is not None}
    if storage.is_file(os.path.join(folder, generation_config.FILE)):
        values["generation_config"] = generation_config.read(folder, ids, for_training)
    return values


def of_model(name: str, lora_base: str | None) -> dict[str, Any]:
    """Returns the settings of any model, without gin. Those that it leaves open are left out."""
    if storage.is_file(os.path.join(name, OPERATIVE_CONFIG)):
        return in_config(name)
    return _of_weights(locate.open_weights(name, with_weights=False, base=lora_base))


def _of_weights(weights: Weights) -> dict[str, Any]:
    if isinstance(weights, Adapted) and isinstance(weights.adapters, peft.PeftAdapters):
        base = weights.open_base(False)
        return _of_weights(base) | in_folder(weights.adapters.folder, base)
    if not isinstance(weights, HuggingFaceModel):
        return in_config(weights.name)
    # Only an export says that it has no template. Other folders cannot tell.
    is_export = storage.is_file(os.path.join(weights.folder, FILE))
    known = NAMES if is_export else set(NAMES) - set(SAVED_WITH_MODEL)
    return dict.fromkeys(known) | in_folder(weights.folder, weights)


def in_config(model: str, step: Any = selection.AUTO) -> dict[str, Any]:
    """Returns the settings of a checkpoint, or of this step of a model directory."""
    saved = saved_values.read(model, step)
    return {n: saved[n] for n in (*NAMES, *sections.names_in(Section.DECODING)) if n in saved}


def write(folder: str, used: Settings, search: Search, ids: TokenIds) -> None:
    generation_config.write(folder, search, ids)
    storage.write_json(os.path.join(folder, FILE), {n: used[n] for n in _IN_FILE})
