"""T5 models in Hugging Face's format, read as Mesh-TF variables and gin bindings."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from meshrun.checkpoints import digests
from meshrun.errors import UsageError, blame_input
from meshrun.io import console, storage
from meshrun.models import families, huggingface_weights, token_config
from meshrun.models.family import MESH_TFS_MAX_DISTANCE

CONFIG = "config.json"
EMBEDDING = "shared/embedding"
LOGITS = "decoder/logits/kernel"
# Mesh-TF's activation for each `feed_forward_proj`. Its GELU is Transformers' gelu_new.
ACTIVATIONS: dict[str, Any] = {
    "relu": "relu",
    "gated-gelu": ["gelu", "linear"],
    "gated-relu": ["relu", "linear"],
    "gated-silu": ["swish", "linear"],
    "gelu_new": "gelu",
    "silu": "swish",
}
# These two are meshrun's additions to Mesh-TF, and are bound only where they differ from T5's.
MAX_DISTANCE, START_ID = "relative_position_bucket.max_distance", "decoder_start.token_id"
OUTSIDE_LAYERS = {
    "shared.weight": EMBEDDING,
    "lm_head.weight": LOGITS,
    "encoder.final_layer_norm.weight": "encoder/rms_norm/scale",
    "decoder.final_layer_norm.weight": "decoder/rms_norm/scale",
}
_PUBLISHED_TABLES = (384, 32128, 250112)  # ByT5's, T5's and mT5's tokens, rounded up to 128.
_TIED = "Unitransformer.shared_embedding_and_softmax_weights"
_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_IN_LAYER = re.compile(r"(encoder|decoder)\.block\.(\d+)\.layer\.(\d+)\.(.+)\.weight")


def variable_name(key: str) -> str | None:
    """Returns Mesh-TF's name for a T5 weight, or None if it has none."""
    if match := _IN_LAYER.fullmatch(key):
        stack, block, layer, rest = match.groups()
        rest = "rms_norm/scale" if rest == "layer_norm" else rest.replace(".", "/")
        kernel = "/kernel" if rest.startswith("DenseReluDense") else ""
        return f"{stack}/block_{int(block):03d}/layer_{int(layer):03d}/{rest}{kernel}"
    return OUTSIDE_LAYERS.get(key)


def bindings_for(config: Mapping[str, Any], macro: Callable[[str], Any]) -> dict[str, Any]:
    """Returns the gin bindings that build this config's model. `macro` refers to a gin macro."""
    family = families.family_of(config)
    config = family.t5_config(config)
    sizes = {name: config[name] for name in ("d_model", "d_ff", "d_kv", "num_heads")}
    layers, vocab_size = config["num_layers"], config["vocab_size"]
    decoder_layers = config.get("num_decoder_layers") or layers
    ids, distance = (
        token_config.read(config, "The model"),
        config["relative_attention_max_distance"],
    )
    (start,) = ids.special.to_mesh_tf([ids.start])
    return sizes | {
        "num_layers": layers,
        "decoder/make_layer_stack.num_layers": (
            macro("num_layers") if decoder_layers == layers else decoder_layers
        ),
        "dropout_rate": config["dropout_rate"],
        "DenseReluDense.activation": ACTIVATIONS[_activation(config)],
        "SelfAttention.relative_attention_type": "bias_shared",
        "SelfAttention.relative_attention_num_buckets": config["relative_attention_num_buckets"],
        "sublayer_rms_norm.epsilon": config["layer_norm_epsilon"],
        "Unitransformer.positional_embedding": False,
        _TIED: family.is_tied(config),
        # Rounding up to the table's own size also fits a table that was resized or padded.
        "Unitransformer.vocab_divisor": 128 if vocab_size in _PUBLISHED_TABLES else vocab_size,
        **({MAX_DISTANCE: distance} if distance != MESH_TFS_MAX_DISTANCE else {}),
        **({START_ID: start} if start else {}),
        **family.bindings,
    }


def no_decoder(name: str) -> UsageError:
    return UsageError(
        f"{name} is an encoder alone, which does not write, score, train or export. Get its "
        "vectors with `meshrun embed` or `model.embed`."
    )


def _activation(config: Mapping[str, Any]) -> str:
    named = config["feed_forward_proj"]
    # Where these two are written, Transformers follows them, as for Flan-UL2.
    gate = "gated-" if config.get("is_gated_act", named.startswith("gated-")) else ""
    function = config.get("dense_act_fn", named.removeprefix("gated-"))
    function = "gelu_new" if function == "gelu_pytorch_tanh" else function
    return f"{gate}{function}".replace("gated-gelu_new", "gated-gelu").replace("swish", "silu")


class HuggingFaceModel:
    """A model's folder. Its weights are opened on first use, as preparing needs only the config."""

    step = 0

    def __init__(self, folder: str, name: str) -> None:
        self.folder = folder
        self.name = name
        stored = storage.read_json(os.path.join(folder, CONFIG))
        self.family = families.family_of(stored, name)
        self.config = self.family.t5_config(stored)
        self._is_tied = self.family.is_tied(self.config)
        self.is_encoder_alone = families.is_encoder_alone(self.config)
        self.token_ids = token_config.read(self.config, name)
        self._check_config()

    def bindings(self, macro: Callable[[str], Any]) -> dict[str, Any]:
        """Returns the model's gin bindings. A head with weights of its own is never tied."""
        has_weights = self._is_tied and huggingface_weights.file_names(self.folder)
        untied = {_TIED: False} if has_weights and LOGITS in self._entries else {}
        return bindings_for(self.config, macro) | untied

    @functools.cached_property
    def _entries(self) -> dict[str, huggingface_weights.Tensor]:
        tensors = {self.family.weight_name(key): one for key, one in self._tensors().items()}
        entries = {variable_name(key) or key: tensor for key, tensor in tensors.items()}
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
        """A hash of every weight's first row, which tells any two trained models apart."""
        digest = hashlib.sha256()
        for variable in sorted(self._entries):
            digest.update(self._entries[variable].read(1).tobytes())
        return digest.hexdigest()

    @functools.cached_property
    def digest(self) -> str:
        """A hash of every value. It reads the whole model, whose files hold no checksums."""
        return digests.of_all_values(self)

    @property
    def rescales_head(self) -> bool:
        """Whether `read` multiplies the head by the factor that Transformers applies to its inputs.

        Transformers scales a head that is called tied even if it differs. Mesh-TF does not.
        """
        return self._is_tied and self.family.scales_own_head and LOGITS in self._entries

    def read(self, variable: str) -> np.ndarray:
        value = self._entries[variable].read()
        if variable == LOGITS and self.rescales_head:
            value = np.asarray(value, np.float32) * np.float32(self.config["d_model"] ** -0.5)
        if variable in (EMBEDDING, LOGITS):
            value = self.token_ids.special.rows_to_mesh_tf(value)
        return value if variable == EMBEDDING else value.T

    def _check_config(self) -> None:
        with blame_input(f"{self.name} has a bad feed_forward_proj in its {CONFIG}"):
            found = self.config | {"feed_forward_proj": _activation(self.config)}
        supported: dict[str, list[Any]] = {
            "feed_forward_proj": list(ACTIVATIONS),
            "is_encoder_decoder": [True, False] if self.is_encoder_alone else [True],
        }
        for key, values in supported.items():
            if found.get(key) not in (None, *values):
                raise families.unsupported_value(self.name, key, found[key], values)
        buckets, distance = (
            found[f"relative_attention_{n}"] for n in ("num_buckets", "max_distance")
        )
        if not (type(buckets) is type(distance) is int and distance > buckets // 2):
            raise UsageError(
                f"{self.name} has relative_attention_max_distance {distance!r}, which must be a "
                f"whole number above half of its {buckets!r} buckets. Correct its {CONFIG}."
            )

    def _tensors(self) -> dict[str, huggingface_weights.Tensor]:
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
        tensors: dict[str, huggingface_weights.Tensor] = {}
        for name in names:
            with blame_input(f"Cannot read the weights of {self.name} in {name}", fix):
                # Only local files can be mapped into memory.
                path = storage.local_copy(os.path.join(self.folder, name), owner=self)
                tensors |= huggingface_weights.tensors_in(path, f"{self.name}'s {name}")
        return tensors

    def _drop_copies(self, entries: dict[str, huggingface_weights.Tensor]) -> None:
        """Keeps one entry for the embedding, which a file may hold under several names."""
        for alias in filter(entries.__contains__, _COPIES):
            copy = entries.pop(alias)
            if not np.array_equal(entries.setdefault(EMBEDDING, copy).read(1), copy.read(1)):
                raise UsageError(
                    f"{self.name} stores different weights for {alias} and for the shared "
                    "embedding. meshrun imports only models whose encoder and decoder share one."
                )
        if self._is_tied and LOGITS in entries:
            head = entries.pop(LOGITS)
            table = entries.setdefault(EMBEDDING, head)
            if table is not head and not np.array_equal(table.read(), head.read()):
                entries[LOGITS] = head  # Transformers 5 then leaves the two apart.
        shares_unscaled = self.config.get("tie_word_embeddings") and not self._is_tied
        lacks_head = EMBEDDING in entries and LOGITS not in entries and not self.is_encoder_alone
        if shares_unscaled and lacks_head:
            # Transformers 5 ties a T5 1.1 that it makes from a config. Mesh-TF has no such form.
            console.say(
                f"{self.name} has one table for its embedding and its lm_head. "
                "Here each starts as a copy of it, and they train apart."
            )
            entries[LOGITS] = entries[EMBEDDING]
        # Early conversions of T5 1.0 carry this table, which no model reads.
        entries.pop("decoder/block_000/layer_001/EncDecAttention/relative_attention_bias", None)
