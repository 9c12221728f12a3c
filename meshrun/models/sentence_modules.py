"""What a sentence-transformers folder does around its encoder: prompt, pooling, dense layers."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from meshrun.errors import UsageError, blame_input
from meshrun.io import storage
from meshrun.models import huggingface_weights
from meshrun.settings.sections import MOST_TOKENS

MODULES = "modules.json"
_OF_ENCODER, _OF_MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
_CONFIG, _WEIGHTS = "config.json", (huggingface_weights.SAFETENSORS, huggingface_weights.PICKLE)
# Our name for each of its poolings, and the switch that older configs have for it, in their order.
_POOLINGS = {
    "cls": ("first", "cls_token"),
    "max": ("max", "max_tokens"),
    "mean": ("mean", "mean_tokens"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len", "mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "weightedmean_tokens"),
    "lasttoken": ("last", "lasttoken"),
}
Layer = Callable[[np.ndarray], np.ndarray]  # From [texts, width] to the same.
_ACTIVATIONS: dict[str, Layer] = {
    "Identity": np.asarray,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
}
_FIX = "Save it again with sentence-transformers."


@dataclasses.dataclass(frozen=True, eq=False)
class Dense:
    matrix: np.ndarray  # [inputs, outputs]
    bias: np.ndarray | float
    activation: Layer

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        return self.activation(vectors @ self.matrix + self.bias)


def normalize(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12))


class Modules(NamedTuple):
    """The defaults are for a folder that has none."""

    poolings: tuple[str, ...] = ("mean",)  # Their results stand side by side.
    layers: tuple[Layer, ...] = ()
    prompt: str = ""
    pools_prompt: bool = True
    lowercases: bool = False


class _Module(NamedTuple):
    kind: str
    path: str


def is_in(folder: str) -> bool:
    return storage.is_file(os.path.join(folder, MODULES))


def descriptions(folder: str) -> list[str]:
    """Returns the small files that the folder's modules may have."""
    own = [f"{one.path}/{_CONFIG}" for one in _listed(folder) if one.path]
    return [_OF_ENCODER, _OF_MODEL, *own] if is_in(folder) else []


def weight_files(folder: str) -> list[list[str]]:
    """Returns, for each dense layer, the files of which one has its weights."""
    dense = (one for one in _listed(folder) if one.kind == "Dense")
    return [[f"{one.path}/{name}" for name in _WEIGHTS] for one in dense]


def longest_input(folder: str) -> int | None:
    """Returns the length at which sentence-transformers cuts this model's texts, if it does."""
    if not is_in(folder):
        return None
    length = _json(folder, _OF_ENCODER).get("max_seq_length")
    length = length or _json(folder, "tokenizer_config.json").get("model_max_length")
    return length if type(length) is int and 1 < length <= MOST_TOKENS else None


def check(folder: str, name: str) -> None:
    """Refuses modules that meshrun lacks. It needs none of the weights."""
    kinds = [one.kind for one in _listed(folder)]
    if kinds and not re.fullmatch("Transformer Pooling( Dense| Normalize)*", " ".join(kinds)):
        raise UsageError(
            f"{name} has the modules {', '.join(kinds)}. meshrun runs a Transformer and a Pooling, "
            "and after them only Dense and Normalize. Use sentence-transformers for this one."
        )


def read(folder: str, name: str) -> Modules:
    check(folder, name)
    _, pooling, *rest = _listed(folder)
    with blame_input(f"Cannot read the sentence-transformers modules of {name}", _FIX):
        pooled = storage.read_json(os.path.join(folder, pooling.path, _CONFIG))
        layers: list[Layer] = [
            _dense(folder, one.path) if one.kind == "Dense" else normalize for one in rest
        ]
        whole = _json(folder, _OF_MODEL)
        if width := whole.get("truncate_dim"):
            layers.append(lambda vectors: vectors[:, :width])
        default = whole.get("default_prompt_name")
        return Modules(
            _poolings(pooled),
            tuple(layers),
            whole["prompts"][default] if default else "",
            pooled.get("include_prompt", True),
            bool(_json(folder, _OF_ENCODER).get("do_lower_case")),
        )


def _listed(folder: str) -> list[_Module]:
    if not is_in(folder):
        return []
    path = os.path.join(folder, MODULES)
    with blame_input(f"{path} does not list modules", _FIX):
        listed = msgspec.json.decode(storage.read_bytes(path).decode("utf-8-sig"))
        found = [_Module(one["type"].rpartition(".")[2], one["path"]) for one in listed]
        if outside := [one.path for one in found if not re.fullmatch(r"(\w[\w.-]*)?", one.path)]:
            raise ValueError(f"{outside[0]} is not one of its folders")
    return found


def _json(folder: str, name: str) -> dict[str, Any]:
    path = os.path.join(folder, name)
    return storage.read_json(path) if storage.is_file(path) else {}


def _poolings(config: Mapping[str, Any]) -> tuple[str, ...]:
    switched_on = [
        mode for mode, (_, old) in _POOLINGS.items() if config.get(f"pooling_mode_{old}")
    ]
    modes = config.get("pooling_mode") or switched_on or "mean"
    return tuple(_POOLINGS[mode][0] for mode in ([modes] if isinstance(modes, str) else modes))


def _dense(folder: str, module: str) -> Dense:
    own = os.path.join(folder, module)
    config = storage.read_json(os.path.join(own, _CONFIG))
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    acts_on = {config.get(f"module_{side}_name") for side in ("input", "output")}
    if config.get("use_residual") or not acts_on <= {None, "sentence_embedding"}:
        raise UsageError(f"{own} is no plain dense layer. Use sentence-transformers for it.")
    if activation not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise UsageError(f"{own} has the activation {activation}, and meshrun has only {known}.")
    if not (names := huggingface_weights.file_names(own)):
        raise FileNotFoundError(f"{module} has no weights")
    keeps_the_copy: set[None] = set()
    path = storage.local_copy(os.path.join(own, names[0]), owner=keeps_the_copy)
    stored = huggingface_weights.tensors_in(path, own)
    arrays = {key: np.asarray(tensor.read(), np.float32) for key, tensor in stored.items()}
    bias = arrays["linear.bias"] if config.get("bias", True) else 0.0
    return Dense(arrays["linear.weight"].T, bias, _ACTIVATIONS[activation])
