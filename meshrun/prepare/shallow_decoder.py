"""--keep_decoder_layers: a model that starts with some of a trained one's decoder layers."""

import re
from collections.abc import Mapping

from meshrun.checkpoints import Weights
from meshrun.config.bindings import Bindings
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.settings import PREFIX, Settings

_COUNT = "decoder/make_layer_stack.num_layers"
_BLOCK = re.compile(r"^decoder/block_(\d+)")


def bind(bindings: Bindings, settings: Settings) -> None:
    if not (count := settings.run.keep_decoder_layers):
        return
    if settings.run.lora_rank:
        raise UsageError(
            "LoRA's adapters need their base as it is stored. Drop --keep_decoder_layers, or "
            "--lora_rank."
        )
    if bindings.peek("run.model_type") not in (None, "bitransformer"):
        raise UsageError("--keep_decoder_layers is for model_type 'bitransformer'. Leave it out.")
    bindings.bind(_COUNT, count, bindings.origin(f"{PREFIX}keep_decoder_layers"))


def evenly_spaced(count: int, of: int) -> list[int]:
    """Returns the first layer, which holds the relative bias, the last, and those between."""
    return [round(index * (of - 1) / max(1, count - 1)) for index in range(count)]


def stored_names(names: Mapping[str, str], weights: Weights, count: int) -> dict[str, str]:
    """Returns each variable's name in `weights`, where its layer has another number."""
    stored = len({found[1] for name in weights.shapes if (found := _BLOCK.match(name))})
    if count > stored:
        raise UsageError(
            f"{weights.name} has {console.counted(stored, 'decoder layer')}. "
            "Give --keep_decoder_layers no more than that."
        )
    kept = evenly_spaced(count, stored)
    numbers = ", ".join(str(index + 1) for index in kept)
    console.say(f"Of the {stored} decoder layers of {weights.name}, keeping {numbers}.")

    def renumbered(found: re.Match[str]) -> str:
        return f"decoder/block_{kept[int(found[1])]:03d}"

    return {variable: _BLOCK.sub(renumbered, name) for variable, name in names.items()}
