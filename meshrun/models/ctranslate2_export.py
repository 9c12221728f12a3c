"""Writes a T5 as a CTranslate2 model, through that library's specs, which need no PyTorch."""

import os
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshrun.io import storage
from meshrun.job import Search
from meshrun.settings import Settings

_ACTIVATIONS = {"relu": "RELU", "gelu": "GELUTanh", "gelu_new": "GELUTanh", "silu": "SWISH"}
_CARD = """\
# A T5 for CTranslate2

Exported by meshrun, in {quantization}. Decoding: {search}.
{template}
```python
import ctranslate2
from transformers import AutoTokenizer

translator, tokenizer = ctranslate2.Translator("."), AutoTokenizer.from_pretrained(".")
tokens = tokenizer.convert_ids_to_tokens(tokenizer("your text").input_ids)
options = {options!r}
(result,) = translator.translate_batch([tokens], **options)
print(tokenizer.decode(tokenizer.convert_tokens_to_ids(result.hypotheses[0])))
```
"""


def write(
    folder: str,
    config: Mapping[str, Any],
    tensors: Mapping[str, np.ndarray],
    tokens: Sequence[str],
    unknown: str,
    quantization: str,
) -> None:
    """Writes the model into a local folder. `config` and `tensors` are as Transformers has them."""
    from ctranslate2 import specs

    def weight(*keys: str) -> np.ndarray:
        """Stacks these weights, as a copy, since CTranslate2 quantizes in place."""
        return np.ascontiguousarray(np.concatenate([tensors[f"{key}.weight"] for key in keys]))

    activation = config["feed_forward_proj"].removeprefix("gated-")
    model = specs.TransformerSpec.from_config(
        (config["num_layers"], config["num_decoder_layers"]),
        config["num_heads"],
        activation=getattr(specs.Activation, _ACTIVATIONS[activation]),
        ffn_glu=activation != config["feed_forward_proj"],
        pre_norm=True,
        rms_norm=True,
        relative_attention_bias=True,
    )
    for name, stack in {"encoder": model.encoder, "decoder": model.decoder}.items():
        table = stack.embeddings[0] if name == "encoder" else stack.embeddings
        table.weight, stack.scale_embeddings = weight("shared"), False
        stack.layer_norm.gamma = weight(f"{name}.final_layer_norm")
        for number, layer in enumerate(stack.layer):
            _fill_layer(layer, f"{name}.block.{number}.layer", weight)
            key = f"{name}.block.{number}.layer.0.SelfAttention.relative_attention_bias"
            if f"{key}.weight" in tensors:  # T5's later layers share the first one's.
                bias = weight(key)
            layer.self_attention.relative_attention_bias = bias
            farthest = np.int32(config["relative_attention_max_distance"])
            layer.self_attention.relative_attention_max_distance = farthest
    model.decoder.projection.weight = weight(
        "shared" if config["tie_word_embeddings"] else "lm_head"
    )
    if config["tie_word_embeddings"]:
        model.decoder.scale_outputs = config["d_model"] ** -0.5
    model.config.layer_norm_epsilon = config["layer_norm_epsilon"]
    start = tokens[config["decoder_start_token_id"]]
    model.config.decoder_start_token = model.config.bos_token = start
    model.config.eos_token, model.config.unk_token = tokens[config["eos_token_id"]], unknown
    model.register_source_vocabulary(list(tokens))
    model.register_target_vocabulary(list(tokens))
    model.validate()
    model.optimize(quantization=quantization)
    model.save(folder)


def _fill_layer(layer: Any, key: str, weight: Any) -> None:
    """Sets a block's weights. CTranslate2 takes the products that share an input as one matrix."""
    attentions = [(layer.self_attention, "SelfAttention", ["qkv", "o"])]
    if hasattr(layer, "attention"):
        attentions.append((layer.attention, "EncDecAttention", ["q", "kv", "o"]))
    for number, (spec, kind, groups) in enumerate(attentions):
        spec.layer_norm.gamma, spec.queries_scale = weight(f"{key}.{number}.layer_norm"), 1.0
        for linear, letters in zip(spec.linear, groups, strict=True):
            linear.weight = weight(*(f"{key}.{number}.{kind}.{letter}" for letter in letters))
    last, dense = f"{key}.{len(attentions)}", layer.ffn
    dense.layer_norm.gamma = weight(f"{last}.layer_norm")
    matrices = {"wi": dense.linear_0}
    if hasattr(dense, "linear_0_noact"):
        matrices = {"wi_0": dense.linear_0, "wi_1": dense.linear_0_noact}
    for name, linear in (matrices | {"wo": dense.linear_1}).items():
        linear.weight = weight(f"{last}.DenseReluDense.{name}")


def write_card(folder: str, used: Settings, search: Search, quantization: str) -> None:
    """Writes a README, since the format itself holds no settings for decoding."""
    options: dict[str, Any] = {
        "beam_size": search.beam_size,
        "max_input_length": 0,  # It would cut at 1,024 tokens without a word.
        "max_decoding_length": search.max_length,
        "min_decoding_length": search.min_length,
        "repetition_penalty": search.repetition_penalty,
        "no_repeat_ngram_size": search.no_repeat_ngram_size,
    }
    if search.beam_size > 1:
        options["length_penalty"] = search.length_penalty
    if search.temperature:
        options |= {"sampling_temperature": search.temperature, "sampling_topp": search.top_p}
        options["sampling_topk"] = max(0, search.top_k)
    template = ""
    if form := used.model.input_template:  # Indented, since a user's text could close a fence.
        template = f"\nIts inputs have this form:\n\n{textwrap.indent(form, '    ')}\n"
    card = _CARD.format(
        quantization=quantization, search=search, template=template, options=options
    )
    storage.write(os.path.join(folder, "README.md"), card)
