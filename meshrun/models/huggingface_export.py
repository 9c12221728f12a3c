"""Writes Mesh-TF variables as a Hugging Face T5 folder."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from meshrun.io import storage
from meshrun.job.spec import VocabularySpec
from meshrun.job.special_ids import SpecialIds
from meshrun.layout import TensorSpec
from meshrun.models import families, huggingface, huggingface_tokenizer, huggingface_weights
from meshrun.models.huggingface import EMBEDDING, LOGITS

NOT_A_T5 = (
    "Transformers has only T5 1.0, T5 1.1 and UMT5 with one vocabulary, and this is none of them. "
    "Export it with --format=saved_model."
)
_IN_LAYER = re.compile(r"(encoder|decoder)/block_(\d+)/layer_(\d+)/(.+?)(/kernel)?")


def key_of(variable: str) -> str | None:
    """Returns Hugging Face's name for a variable, which may have Mesh-TF's spelling of 2019."""
    variable = re.sub(r"(final_)?layer_norm/", "rms_norm/", variable)
    if match := _IN_LAYER.fullmatch(variable):
        stack, block, layer, rest, _ = match.groups()
        rest = "layer_norm" if rest == "rms_norm/scale" else rest.replace("/", ".")
        return f"{stack}.block.{int(block)}.layer.{int(layer)}.{rest}.weight"
    return next((key for key, name in huggingface.OUTSIDE_LAYERS.items() if name == variable), None)


def configs_for(
    variables: Mapping[str, TensorSpec], stated: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Returns the configs with these variables and `stated` keys. At most one is the same model."""
    bias = variables.get("encoder/block_000/layer_000/SelfAttention/relative_attention_bias")
    query = variables.get("encoder/block_000/layer_000/SelfAttention/q")
    output = variables.get("encoder/block_000/layer_001/DenseReluDense/wo/kernel")
    if not (bias and query and output and EMBEDDING in variables) or len(bias.shape) != 2:
        return []
    heads, buckets = bias.shape
    is_gated = any("/wi_0/" in name for name in variables)

    def layers(stack: str) -> int:
        return len({name.split("/")[1] for name in variables if name.startswith(f"{stack}/block_")})

    biases = sum(name.endswith("/relative_attention_bias") for name in variables)
    family = families.UMT5 if biases > 2 else families.T5  # T5 has one for each stack.
    config = {
        "architectures": [f"{family.model_type.upper()}ForConditionalGeneration"],
        "model_type": family.model_type,
        "is_encoder_decoder": True,
        "vocab_size": variables[EMBEDDING].shape[0],
        "d_model": variables[EMBEDDING].shape[1],
        "d_ff": output.shape[0],
        "d_kv": query.shape[1] // heads,
        "num_heads": heads,
        "num_layers": layers("encoder"),
        "num_decoder_layers": layers("decoder"),
        "relative_attention_num_buckets": buckets,
        "tie_word_embeddings": LOGITS not in variables,
        **stated,
    }
    kinds = (kind for kind in huggingface.ACTIVATIONS if kind.startswith("gated-") == is_gated)
    return [config | {"feed_forward_proj": kind} for kind in kinds]


def as_tensors(weights: Mapping[str, np.ndarray], ids: SpecialIds) -> dict[str, np.ndarray]:
    """Returns the variables under Hugging Face's names, in its layout and with their own ids."""
    tensors = {name: value if name == EMBEDDING else value.T for name, value in weights.items()}
    tensors |= {
        name: ids.rows_to_own(tensors[name]) for name in tensors.keys() & {EMBEDDING, LOGITS}
    }
    return {str(key_of(name)): value for name, value in tensors.items()}


def write(
    folder: str, config: Mapping[str, Any], weights: Mapping[str, np.ndarray], words: VocabularySpec
) -> None:
    huggingface_tokenizer.write(folder, words, config["vocab_size"])
    path = os.path.join(folder, huggingface_weights.SAFETENSORS)
    huggingface_weights.write(path, as_tensors(weights, words.special_ids))
    storage.write_json(os.path.join(folder, huggingface.CONFIG), config)
