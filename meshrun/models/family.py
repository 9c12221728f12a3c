"""The record that describes a model family by how it differs from T5."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

Config = Mapping[str, Any]

MESH_TFS_MAX_DISTANCE = 128  # Relative positions beyond it share one bias.
_T5_DEFAULTS = {
    "feed_forward_proj": "relu",
    "dropout_rate": 0.1,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": MESH_TFS_MAX_DISTANCE,
    "layer_norm_epsilon": 1e-6,
}
_T5_ALIASES = {  # Transformers accepts these names in any T5's config.
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
    "head_dim": "d_kv",
}


def _is_t5_tied(config: Config) -> bool:
    """Reads the newer key first, since Transformers 5 marks every T5 as tied."""
    return bool(config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True)))


@dataclasses.dataclass(frozen=True)
class Family:
    """The models whose config.json has one `model_type`. A field that is left out is T5's."""

    model_type: str
    # Values for the keys that a config leaves out, under T5's names.
    defaults: Config = dataclasses.field(default_factory=dict)
    # T5's name for each config key that the family names otherwise.
    config_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Returns T5's name for a weight in the family's files.
    weight_name: Callable[[str], str] = lambda name: name
    # Whether the head shares the embedding and its inputs are scaled, as Mesh-TF ties them.
    is_tied: Callable[[Config], bool] = _is_t5_tied
    # Whether Transformers scales the inputs of a "tied" head that has weights of its own.
    scales_own_head: bool = True
    # Gin bindings that replace T5's, such as for a relative bias in every layer.
    bindings: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def t5_config(self, config: Config) -> dict[str, Any]:
        """Returns the config under T5's key names, with the defaults filled in."""
        names = {**_T5_ALIASES, **self.config_names}
        renamed = {names[key]: config[key] for key in names if key in config}
        return {**_T5_DEFAULTS, **self.defaults, **config, **renamed}
