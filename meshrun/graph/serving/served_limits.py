"""Keeps a SavedModel, whose shapes are fixed, from cutting texts in silence."""

from collections.abc import Collection
from typing import Any

from meshrun.data.tokenizers.vocabulary import EOS
from meshrun.libraries.compat import tf


def encoded(
    tokenizer: Any, feature: str, texts: Any, length: int, add_eos: bool, cuts: Collection[str]
) -> Any:
    """Returns rows of `length` ids. A longer text fails the call, unless the feature may be cut."""
    if feature in cuts:
        return tokenizer.encode(texts, length, add_eos)
    ids = tokenizer.encode(texts, length + 1, add_eos)
    message = (
        f"One of the {feature} has more than {length} tokens. Export again with "
        f"--{feature[:-1]}_sequence_length, to which longer ones are then cut."
    )
    with tf.control_dependencies([tf.Assert(tf.reduce_all(ids[:, -1] == 0), [message])]):
        return tf.identity(ids[:, :length])


def endings(outputs: Any, cuts: Collection[str]) -> dict[str, Any]:
    """Returns the output `ended`, which is false where a limit that nobody chose was reached."""
    return {} if "outputs" in cuts else {"ended": tf.reduce_any(outputs == EOS, axis=-1)}
