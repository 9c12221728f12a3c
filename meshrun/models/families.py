"""The table of model families, which Hugging Face folders name by `model_type`."""

from typing import Any

from meshrun.errors import UsageError
from meshrun.models.family import Config, Family


def _is_mt5_tied(config: Config) -> bool:
    """Trusts only Transformers 4, since version 5 marks every mT5 as tied and scales none."""
    is_from_4 = str(config.get("transformers_version", "4.")).startswith("4.")
    return is_from_4 and bool(config.get("tie_word_embeddings"))


T5 = Family("t5")  # With Flan, ByT5, MADLAD-400, CodeT5, ProtT5, Sentence-T5 and GTR.
MT5 = Family(
    "mt5", {"feed_forward_proj": "gated-gelu"}, is_tied=_is_mt5_tied, scales_own_head=False
)
UMT5 = Family(  # With Pile-T5.
    "umt5",
    {"feed_forward_proj": "gated-gelu"},
    bindings={"SelfAttention.relative_attention_type": "bias"},  # Each layer has its own.
)
FAMILIES = [
    T5,
    MT5,
    UMT5,
]

# What meshrun cannot run, by `model_type`. A row in FAMILIES overrides these.
REFUSED = {
    "longt5": "LongT5, whose encoder has local attention",
    "switch_transformers": "a Switch Transformer, whose experts are not Mesh-TF's",
    "t5gemma": "T5Gemma, whose layers are Gemma's",
    "t5gemma2": "T5Gemma 2, whose layers are Gemma's",
    "codet5p": "a large CodeT5+, whose layers are CodeGen's",
}
_REFUSED_HEADS = {  # By what follows "T5" in the name of the model's class.
    "ForSequenceClassification": "a classifier",
    "ForTokenClassification": "a token classifier",
    "ForQuestionAnswering": "a model that marks spans",
}
_FIX = "Choose one of the models in docs/models.md, such as T5, Flan-T5, mT5 or UMT5."


def family_of(config: Config, name: str = "The model") -> Family:
    """Returns a config's family, or refuses the model. A config without a type is a T5's."""
    rows = {family.model_type: family for family in FAMILIES}
    model_type = config.get("model_type")
    family = T5 if model_type is None else rows.get(str(model_type))
    kind = None if family else REFUSED.get(str(model_type))
    for architecture in config.get("architectures") or ():
        if head := _REFUSED_HEADS.get(str(architecture).partition("T5")[2]):
            kind = kind or f"{head} ({architecture})"
    if kind or config.get("quantization_config"):
        raise UsageError(f"{name} is {kind or 'quantized'}, and meshrun cannot run it. {_FIX}")
    if family is None:
        raise unsupported_value(name, "model_type", model_type, list(rows))
    return family


def is_encoder_alone(config: Config) -> bool:
    return any(str(name).endswith("EncoderModel") for name in config.get("architectures") or ())


def unsupported_value(name: str, key: str, value: object, supported: list[Any]) -> UsageError:
    choices = " or ".join(map(repr, supported))
    return UsageError(f"{name} has {key} {value!r}, and meshrun imports only {choices}. {_FIX}")
