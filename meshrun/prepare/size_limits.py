"""Refuses a model whose sizes no machine could hold, before Mesh-TF sets about building it."""

from meshrun.config.bindings import Bindings
from meshrun.data.tokenizers.token_ids import MOST_IDS
from meshrun.errors import UsageError

_WIDTHS = ("d_model", "d_ff", "d_kv", "hidden_size", "key_value_size")
_COUNTS = ("num_heads", "num_memory_heads", "num_experts", "relative_attention_num_buckets")
# By a macro's or a parameter's name.
_MOST = {
    "num_layers": 512,
    "vocab_divisor": MOST_IDS,
    **dict.fromkeys(_WIDTHS, 2**20),
    **dict.fromkeys(_COUNTS, 2**16),
}


def check(bindings: Bindings) -> None:
    for key, _ in bindings.items():
        name = str(key)
        most = _MOST.get(key.parameter) or _MOST.get(name)
        size = bindings.peek(name) if most else None
        if most and isinstance(size, int | float) and size > most:
            raise UsageError(
                f"{name} is {size:,} ({bindings.origin(name)}), and the limit is {most:,}. "
                "Correct it."
            )
