"""Describes RoBERTa's kind of tokenizer, which CodeT5 has, from vocab.json and merges.txt."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from meshrun.data.tokenizers.tokenizer_json import Description
from meshrun.io import storage

VOCABULARY, MERGES = FILES = ("vocab.json", "merges.txt")
ROLES = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "pad_token": "<pad>",
    "unk_token": "<unk>",
    "mask_token": {"content": "<mask>", "lstrip": True},
}


def is_in(folder: str) -> bool:
    return all(storage.is_file(os.path.join(folder, name)) for name in FILES)


def describe(
    folder: str, config: Mapping[str, Any], added: Sequence[Mapping[str, Any]]
) -> Description:
    """Returns the tokenizer.json that Transformers would make. `added` are in that file's form."""
    import tokenizers

    if not str(kind := config.get("tokenizer_class", "Roberta")).startswith("Roberta"):
        raise ValueError(f"it is a {kind} without a tokenizer.json")
    lines = storage.read_bytes(os.path.join(folder, MERGES)).decode("utf-8-sig").splitlines()
    pairs = (line.split() for line in lines if line and not line.startswith("#version"))
    merges = [(first, second) for first, second in pairs]
    ids = storage.read_json(os.path.join(folder, VOCABULARY))
    made = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges))
    with_space = bool(config.get("add_prefix_space"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=with_space)
    made.decoder = tokenizers.decoders.ByteLevel()

    def token(given: Any) -> Any:
        entry = given if isinstance(given, Mapping) else {"content": given}
        flags = {name: bool(entry.get(name)) for name in ("single_word", "lstrip", "rstrip")}
        return tokenizers.AddedToken(entry["content"], **flags, special=entry.get("special", True))

    roles = {role: token(config.get(role) or usual) for role, usual in ROLES.items()}
    listed = config.get("additional_special_tokens") or config.get("extra_special_tokens") or ()
    numbered = {one.content: one for one in map(token, added)}
    others = (one for one in [*roles.values(), *map(token, listed)] if one.content not in numbered)
    made.add_tokens([*numbered.values(), *others])
    first, last = (roles[role].content for role in ("bos_token", "eos_token"))
    made.post_processor = tokenizers.processors.RobertaProcessing(
        (last, ids[last]), (first, ids[first]), True, with_space
    )
    return dict(json.loads(made.to_str()))
