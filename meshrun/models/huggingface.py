"""T5 models in Hugging Face's format, read as Mesh-TF variables and gin bindings."""

import functools
import hashlib
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from meshrun.errors import UsageError, blame_input
from meshrun.io import console, storage
from meshrun.models import huggingface_weights
from meshrun.models.huggingface_weights import Tensor

CONFIG = "config.json"
EMBEDDING = "shared/embedding"
LOGITS = "decoder/logits/kernel"
# Mesh-TF's for each `feed_forward_proj`. Its GELU is the tanh form, Transformers' gelu_new.
ACTIVATIONS: dict[str, Any] = {
    "relu": "relu",
    "gated-gelu": ["gelu", "linear"],
    "gated-relu": ["relu", "linear"],
    "gated-silu": ["swish", "linear"],
    "gelu_new": "gelu",
    "silu": "swish",
}
MAX_DISTANCE = 128  # Of relative positions; Mesh-TF has it built in.
OUTSIDE_LAYERS = {
    "shared.weight": EMBEDDING,
    "lm_head.weight": LOGITS,
    "encoder.final_layer_norm.weight": "encoder/rms_norm/scale",
    "decoder.final_layer_norm.weight": "decoder/rms_norm/scale",
}
_OTHER_MODELS = {
    "longt5": "LongT5, whose encoder has local attention",
    "umt5": "UMT5, which has a relative bias in every layer",
    "switch_transformers": "a Switch Transformer, whose experts are not Mesh-TF's",
}
_OTHER_HEADS = {
    "EncoderModel": "an encoder alone",
    "ForSequenceClassification": "a classifier",
    "ForTokenClassification": "a token classifier",
    "ForQuestionAnswering": "a model that marks spans",
}
_PUBLISHED_TABLES = (384, 32128, 250112)  # ByT5's, T5's and mT5's tokens, rounded up to 128.
# Transformers takes these for T5's own names.
_ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
    "head_dim": "d_kv",
}
_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_IN_LAYER = re.compile(r"(encoder|decoder)\.block\.(\d+)\.layer\.(\d+)\.(.+)\.weight")


def variable_name(key: str) -> str | None:
    """Mesh-TF's name for one of Hugging Face's weights."""
    if match := _IN_LAYER.fullmatch(key):
        stack, block, layer, rest = match.groups()
        rest = "rms_norm/scale" if rest == "layer_norm" else rest.replace(".", "/")
        kernel = "/kernel" if rest.startswith("DenseReluDense") else ""
        return f"{stack}/block_{int(block):03d}/layer_{int(layer):03d}/{rest}{kernel}"
    return OUTSIDE_LAYERS.get(key)


def bindings_for(config: Mapping[str, Any], macro: Callable[[str], Any]) -> dict[str, Any]:
    """What makes Mesh-TF's defaults into the model of this config. `macro` refers to one."""
    sizes = {name: config[name] for name in ("d_model", "d_ff", "d_kv", "num_heads")}
    layers, vocab_size = config["num_layers"], config["vocab_size"]
    decoder_layers = config.get("num_decoder_layers") or layers
    return sizes | {
        "num_layers": layers,
        "decoder/make_layer_stack.num_layers": (
            macro("num_layers") if decoder_layers == layers else decoder_layers
        ),
        "dropout_rate": config.get("dropout_rate", 0.1),
        "DenseReluDense.activation": ACTIVATIONS[_activation(config)],
        "SelfAttention.relative_attention_type": "bias_shared",
        "SelfAttention.relative_attention_num_buckets": config.get(
            "relative_attention_num_buckets", 32
        ),
        "sublayer_rms_norm.epsilon": config.get("layer_norm_epsilon", 1e-6),
        "Unitransformer.positional_embedding": False,
        "Unitransformer.shared_embedding_and_softmax_weights": _is_tied(config),
        # Rounding up to the table's own size also fits a table that was resized or padded.
        "Unitransformer.vocab_divisor": 128 if vocab_size in _PUBLISHED_TABLES else vocab_size,
    }


def _activation(config: Mapping[str, Any]) -> str:
    named = config.get("feed_forward_proj", "gated-gelu" if _is_mt5(config) else "relu")
    # Where these two are written, Transformers follows them, as for Flan-UL2.
    gate = "gated-" if config.get("is_gated_act", named.startswith("gated-")) else ""
    function = config.get("dense_act_fn", named.removeprefix("gated-"))
    return f"{gate}{function}".replace("gated-gelu_new", "gated-gelu").replace("swish", "silu")


def _is_mt5(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") == "mt5"


def _is_tied(config: Mapping[str, Any]) -> bool:
    """As Mesh-TF means it: one table, and outputs that are scaled down before it."""
    if _is_mt5(config):  # Transformers 5 marks every mT5 as tied, and scales none.
        is_from_4 = str(config.get("transformers_version", "4.")).startswith("4.")
        return is_from_4 and bool(config.get("tie_word_embeddings"))
    # It marks every T5 as tied too, and writes the truth under this name.
    return bool(config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True)))


class HuggingFaceModel:
    """Its weights are opened on first use, since preparing needs only the config."""

    step = 0

    def __init__(self, folder: str, name: str) -> None:
        self.folder = folder
        self.name = name
        self.config = storage.read_json(os.path.join(folder, CONFIG))
        self.config |= {ours: self.config[n] for n, ours in _ALIASES.items() if n in self.config}
        self._check_architecture()

    def bindings(self, macro: Callable[[str], Any]) -> dict[str, Any]:
        """Returns `bindings_for` its config, as far as any weights at hand bear that out."""
        untied = {"tie_word_embeddings": False, "scale_decoder_outputs": False}
        has_weights = _is_tied(self.config) and huggingface_weights.file_names(self.folder)
        has_own_head = has_weights and LOGITS in self._entries
        return bindings_for(self.config | untied if has_own_head else self.config, macro)

    @functools.cached_property
    def _entries(self) -> dict[str, Tensor]:
        entries = {variable_name(key) or key: tensor for key, tensor in self._tensors().items()}
        self._drop_copies(entries)
        return entries

    @functools.cached_property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {
            variable: tensor.shape[:: 1 if variable == EMBEDDING else -1]
            for variable, tensor in self._entries.items()
        }

    @property
    def identity(self) -> str:
        """From the first row of every weight, which tells any two trained models apart."""
        digest = hashlib.sha256()
        for variable in sorted(self._entries):
            digest.update(self._entries[variable].read(1).tobytes())
        return digest.hexdigest()

    @property
    def rescales_head(self) -> bool:
        """Transformers scales what goes into a head that is called tied, even if it differs.

        Mesh-TF scales only what goes into a shared table, so the factor moves into the weights.
        """
        return _is_tied(self.config) and not _is_mt5(self.config) and LOGITS in self._entries

    def read(self, variable: str) -> np.ndarray:
        value = self._entries[variable].read()
        if variable == LOGITS and self.rescales_head:
            value = np.asarray(value, np.float32) * np.float32(self.config["d_model"] ** -0.5)
        return value if variable == EMBEDDING else value.T

    def _check_architecture(self) -> None:
        config = self.config
        kind = _OTHER_MODELS.get(str(config.get("model_type")))
        for name in config.get("architectures") or ():
            if head := _OTHER_HEADS.get(str(name).partition("T5")[2]):
                kind = kind or f"{head} ({name})"
        if config.get("quantization_config"):
            kind = kind or "quantized"
        fix = "Choose a T5 1.0 or 1.1, Flan-T5, mT5 or ByT5 that writes text."
        if kind:
            raise UsageError(f"{self.name} is {kind}, and meshrun cannot run it. {fix}")
        with blame_input(f"{self.name} has a bad feed_forward_proj in its {CONFIG}"):
            found = config | {"feed_forward_proj": _activation(config)}
        for setting, supported in (
            ("model_type", ("t5", "mt5")),
            ("feed_forward_proj", tuple(ACTIVATIONS)),
            ("relative_attention_max_distance", (MAX_DISTANCE,)),
            ("decoder_start_token_id", (0,)),
            ("pad_token_id", (0,)),
            ("eos_token_id", (1, [1])),
            ("is_encoder_decoder", (True,)),
        ):
            if found.get(setting) not in (None, *supported):
                raise UsageError(
                    f"{self.name} has {setting} {found[setting]!r}, and meshrun imports only "
                    f"{' or '.join(map(repr, supported))}. {fix}"
                )

    def _tensors(self) -> dict[str, Tensor]:
        names = huggingface_weights.file_names(self.folder)
        if not names:
            raise UsageError(
                f"{self.name} has no {huggingface_weights.SAFETENSORS} or "
                f"{huggingface_weights.PICKLE}. If it has Flax or TensorFlow weights, load them "
                "in Transformers 4 and call save_pretrained."
            )
        fix = "Download or copy it again."
        if absent := sorted(set(names) - set(storage.names_in(self.folder))):
            raise UsageError(f"{self.name} lacks the shards {console.listed(absent, 3)}. {fix}")
        tensors: dict[str, Tensor] = {}
        for name in names:
            with blame_input(f"Cannot read the weights of {self.name} in {name}", fix):
                tensors |= huggingface_weights.tensors_in(
                    self._local(name), f"{self.name}'s {name}"
                )
        return tensors

    def _local(self, name: str) -> str:
        path = os.path.join(self.folder, name)
        if storage.is_local(path):
            return storage.absolute(path)
        folder = tempfile.mkdtemp(prefix="meshrun-")  # Only local files can be mapped.
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        storage.download(path, os.path.join(folder, name))
        return os.path.join(folder, name)

    def _drop_copies(self, entries: dict[str, Tensor]) -> None:
        """A file may hold the embedding under any of the names that share it."""
        for alias in filter(entries.__contains__, _COPIES):
            copy = entries.pop(alias)
            if not np.array_equal(entries.setdefault(EMBEDDING, copy).read(1), copy.read(1)):
                raise UsageError(
                    f"{self.name} stores different weights for {alias} and for the shared "
                    "embedding. meshrun imports only models whose encoder and decoder share one."
                )
        if _is_tied(self.config) and LOGITS in entries:
            head = entries.pop(LOGITS)
            table = entries.setdefault(EMBEDDING, head)
            if table is not head and not np.array_equal(table.read(), head.read()):
                entries[LOGITS] = head  # Transformers 5 then leaves the two apart.
        shares_unscaled = self.config.get("tie_word_embeddings") and not _is_tied(self.config)
        if shares_unscaled and EMBEDDING in entries and LOGITS not in entries:
            # Transformers 5 ties a T5 1.1 that it makes from a config. Mesh-TF has no such form.
            console.say(
                f"{self.name} has one table for its embedding and its lm_head. "
                "Here each starts as a copy of it, and they train apart."
            )
            entries[LOGITS] = entries[EMBEDDING]
        # Early conversions of T5 1.0 carry this table, which no model reads.
        entries.pop("decoder/block_000/layer_001/EncDecAttention/relative_attention_bias", None)
