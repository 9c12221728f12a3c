"""A Hugging Face folder's tokenizer files, read as a vocabulary and written from one."""

import json
import os
from collections.abc import Collection, Mapping
from typing import Any

from meshrun.data.tokenizers import tokenizer_json
from meshrun.data.tokenizers.token_ids import (
    SENTINEL,
    SPECIAL_TOKENS,
    check_extra_ids,
    check_id,
    sentinel,
)
from meshrun.data.tokenizers.vocabulary import (
    BYTE_IDS,
    Bytes,
    SentencePieces,
    Vocabulary,
    from_spec,
)
from meshrun.errors import blame_input
from meshrun.io import storage
from meshrun.job.spec import AddedToken, Blob, VocabularySpec
from meshrun.job.special_ids import EOS, PAD, T5_IDS, SpecialIds
from meshrun.models import byte_level_bpe, token_config

SENTENCEPIECE, TOKENIZER = "spiece.model", "tokenizer.json"
_CONFIG, _ADDED, _SPECIAL = "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"
FILES = (SENTENCEPIECE, TOKENIZER, _CONFIG, _ADDED, _SPECIAL)
_MODEL_CONFIG = "config.json"
_ROLES = dict(zip(("pad_token", "eos_token", "unk_token"), SPECIAL_TOKENS, strict=True))
_BYT5 = "ByT5Tokenizer"
_BYT5_EXTRA_IDS = 125
_FIX = "Save it again with Transformers, or name another with --vocabulary."
# With these values, Transformers splits text otherwise than the tokenizer's own file says.
_UNSUPPORTED = {"split_special_tokens": True, "add_prefix_space": False}
_NO_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


def is_in(folder: str) -> bool:
    """Whether the folder has a tokenizer."""
    has_file = any(storage.is_file(os.path.join(folder, n)) for n in (SENTENCEPIECE, TOKENIZER))
    is_byt5 = _json(folder, _CONFIG).get("tokenizer_class") == _BYT5
    return has_file or is_byt5 or byte_level_bpe.is_in(folder)


def special_ids(folder: str) -> SpecialIds:
    """Returns the ids of the folder's model or, where it has none, of its tokenizer."""
    if config := _json(folder, _MODEL_CONFIG):
        return token_config.read(config, folder).special
    with blame_input(f"Cannot read the tokenizer of {folder}", _FIX):
        described = _json(folder, TOKENIZER)
        names = tokenizer_json.names_by_id(described) if described else []
        roles = _ROLES | _json(folder, _SPECIAL) | _json(folder, _CONFIG)
        ids = {
            f"{role}_id": names.index(_content(roles[role]))
            for role in ("pad_token", "eos_token")
            if _content(roles[role]) in names
        }
    return token_config.read(ids, folder).special


def read(folder: str, pieces: Vocabulary | None) -> Vocabulary | None:
    """Returns the folder's vocabulary: `pieces`, from its spiece.model, if no file adds to it."""
    config = _json(folder, _SPECIAL) | _json(folder, _CONFIG)
    ids = special_ids(folder)
    with blame_input(f"Cannot read the tokenizer of {folder}", _FIX):
        added = _added_tokens(folder, config)
        if _BYT5 in [one.get("tokenizer_class") for one in (config, _json(folder, _MODEL_CONFIG))]:
            if ids != T5_IDS:
                raise ValueError("it is ByT5's, and the model has other ids for padding and EOS")
            return _byt5(config, added)
        described = _json(folder, TOKENIZER)
        if not (described or pieces) and byte_level_bpe.is_in(folder):
            config = {"tokenizer_class": "RobertaTokenizer"} | config
            described = byte_level_bpe.describe(folder, config, added)
        if described:
            _check_settings(config, described)
            names = tokenizer_json.names_by_id(described)
        elif isinstance(pieces, SentencePieces):
            _check_settings(config, {})
            assert pieces.spec is not None
            names = token_names(pieces.spec, pieces.size)
        else:
            return None
        further = _further_tokens(names, added, config)
        if not described:
            assert isinstance(pieces, SentencePieces)
            if not further:
                _check_roles(config, pieces, ())
                return pieces
            described = tokenizer_json.from_sentencepiece(pieces.model_file, pieces.extra_ids)
            # The slow tokenizer finds them in the text as it is. Normalized, a line break would
            # be a space, and would match every space.
            further = [token | {"normalized": False} for token in added + further]
        if further:
            described = tokenizer_json.with_entries(described, further)
        vocabulary = _from_description(described, pieces, ids)
        _check_roles(config, vocabulary, [one["content"] for one in described["added_tokens"]])
        return vocabulary


def extra_ids(folder: str, default: int | None) -> int | None:
    return _json(folder, _CONFIG).get("extra_ids", default)


def write(folder: str, spec: VocabularySpec, rows: int) -> None:
    """Writes the tokenizer's files, for a model whose embedding has `rows` rows."""
    config: dict[str, Any] = {"clean_up_tokenization_spaces": False, **_ROLES}
    if spec.tokenizer:
        # Transformers 5's T5Tokenizer would put its own steps in the place of the file's.
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config["model_input_names"] = ["input_ids", "attention_mask"]
        config |= tokenizer_json.special_names(json.loads(spec.tokenizer.content), spec.special_ids)
        storage.write(os.path.join(folder, TOKENIZER), spec.tokenizer.content)
    elif spec.sentencepiece:
        config |= {"tokenizer_class": "T5Tokenizer", "extra_ids": spec.extra_ids}
        if spec.special_ids.moves:
            config |= dict(zip(("pad_token", "eos_token"), from_spec(spec).pieces, strict=False))
        model_file = spec.sentencepiece.content
        storage.write(os.path.join(folder, SENTENCEPIECE), model_file)
        if tokenizer_json.can_describe(model_file):
            described = tokenizer_json.from_sentencepiece(model_file, spec.extra_ids)
            storage.write(os.path.join(folder, TOKENIZER), tokenizer_json.as_file(described))
    elif spec.added:
        config |= {"tokenizer_class": _BYT5, "extra_ids": 0, **_byt5_tokens(spec)}
    else:
        config |= {"tokenizer_class": _BYT5, "extra_ids": rows - BYTE_IDS}
    storage.write_json(os.path.join(folder, _CONFIG), config)
    storage.write_json(os.path.join(folder, _SPECIAL), {role: config[role] for role in _ROLES})


def token_names(spec: VocabularySpec, rows: int) -> list[str]:
    """Returns what the tokenizer that `write` saves calls each of an embedding's rows."""
    words = from_spec(spec)
    if spec.tokenizer:
        names = dict(enumerate(tokenizer_json.names_by_id(json.loads(spec.tokenizer.content))))
    elif spec.sentencepiece:
        last = [sentinel(number) for number in reversed(range(spec.extra_ids))]
        own_ids = spec.special_ids.to_own(range(words.size))
        names = dict(zip(own_ids, [*words.pieces, *last], strict=True))
    else:
        names = dict(enumerate([*SPECIAL_TOKENS, *map(chr, range(256))]))
        sentinels = words.sentinels if spec.added else range(BYTE_IDS, rows)
        names |= {token: sentinel(rank) for rank, token in enumerate(sentinels)}
        names |= {token.id: token.text for token in spec.added}
    return [names.get(row) or f"<unused_{row}>" for row in range(rows)]


def _json(folder: str, name: str) -> dict[str, Any]:
    path = os.path.join(folder, name)
    return storage.read_json(path) if storage.is_file(path) else {}


def _check_settings(config: Mapping[str, Any], described: Mapping[str, Any]) -> None:
    """Refuses settings that would override the tokenizer's file, as T5's classes let them."""
    follows_file = described and "T5" not in str(config.get("tokenizer_class", "T5"))
    for name, value in _UNSUPPORTED.items():
        if config.get(name) is value and not (follows_file and name == "add_prefix_space"):
            raise ValueError(f"its {_CONFIG} sets {name} to {value}, which meshrun cannot follow")


def _check_roles(config: Mapping[str, Any], vocabulary: Vocabulary, added: Collection[str]) -> None:
    """Checks that the tokenizer's EOS is the model's, and that its padding is no word."""
    names = (_content(config.get(role) or _ROLES[role]) for role in ("pad_token", "eos_token"))
    pad, eos = map(vocabulary.id_of, names)
    if isinstance(vocabulary, SentencePieces) and eos in (None, EOS):
        return  # It has checked both itself, and may name them otherwise.
    assert vocabulary.spec is not None
    own = vocabulary.spec.special_ids
    if eos != EOS:
        stated = own.to_own([eos])[0] if eos is not None else None
        raise ValueError(f"it has EOS id {stated}, and the model's is {own.eos}")
    if pad != PAD and (name := vocabulary.pieces[PAD]) not in added:
        raise ValueError(f"the model's pad id, {own.pad}, is its ordinary token {name!r}")


def _further_tokens(
    names: list[str], added: list[dict[str, Any]], config: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Returns the tokens that the other files add to `names`, in tokenizer.json's form."""
    further = [t for t in added if t["content"] not in names[t["id"] : t["id"] + 1]]
    known = {name.removeprefix("▁") for name in names} | {token["content"] for token in added}
    listed = config.get("additional_special_tokens") or config.get("extra_special_tokens") or ()
    special = dict.fromkeys(map(_content, listed.values() if isinstance(listed, dict) else listed))
    unnumbered = [text for text in special if text not in known and not SENTINEL.fullmatch(text)]
    first = max([len(names), *(token["id"] + 1 for token in further)])
    flags = _NO_FLAGS | {"special": True}
    return further + [{"id": n, "content": t, **flags} for n, t in enumerate(unnumbered, first)]


def _from_description(
    described: dict[str, Any], pieces: Vocabulary | None, ids: SpecialIds
) -> Vocabulary:
    """Returns a tokenizer.json's vocabulary, if possible as SentencePiece, which tasks can use."""
    sentinels = tokenizer_json.sentinels_if_usual(described)
    if sentinels is None or ids != T5_IDS:
        return from_spec(VocabularySpec(None, 0, Blob(tokenizer_json.as_file(described)), (), ids))
    names = tokenizer_json.names_by_id(described)
    names = names[: len(names) - sentinels]
    if isinstance(pieces, SentencePieces) and pieces.pieces == names:
        return from_spec(VocabularySpec(Blob(pieces.model_file), sentinels))
    model_file = tokenizer_json.to_sentencepiece(described, len(names))
    return from_spec(VocabularySpec(Blob(model_file), sentinels))


def _added_tokens(folder: str, config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the added tokens in tokenizer.json's form, from the config or added_tokens.json."""
    found = {n: {"content": text, "normalized": True} for text, n in _json(folder, _ADDED).items()}
    found |= {int(n): token for n, token in config.get("added_tokens_decoder", {}).items()}
    for number, token in found.items():
        check_id(_content(token), number)
    return [{"id": n, **_NO_FLAGS, **found[n]} for n in sorted(found)]


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _byt5(config: Mapping[str, Any], added: list[dict[str, Any]]) -> Vocabulary:
    tokens = {}
    for number, (role, text) in enumerate(_ROLES.items()):
        given = config.get(role)  # Given as plain text, it swallows the spaces around it.
        flags = _NO_FLAGS | given if isinstance(given, dict) else {"lstrip": True, "rstrip": True}
        tokens[number] = AddedToken(number, text, flags["lstrip"], flags["rstrip"])
    for token in added:
        number, text = token["id"], token["content"]
        if token["single_word"]:
            raise ValueError(f"its token {text!r} is single_word, which ByT5 here lacks")
        tokens[number] = AddedToken(number, text, token["lstrip"], token["rstrip"])
    present = {token.text for token in tokens.values()}
    count = config.get("extra_ids", _BYT5_EXTRA_IDS)
    check_extra_ids(count)
    for number in range(count):
        if sentinel(number) not in present:
            tokens.setdefault(BYTE_IDS + number, AddedToken(BYTE_IDS + number, sentinel(number)))
    return Bytes(0, tuple(tokens[number] for number in sorted(tokens)))


def _byt5_tokens(spec: VocabularySpec) -> dict[str, Any]:
    words = Bytes(spec.extra_ids, spec.added)
    sentinels = [AddedToken(n, sentinel(rank)) for rank, n in enumerate(words.sentinels)]
    special = [*SPECIAL_TOKENS, *(token.text for token in sentinels)]
    tokens = {token.id: token for token in [*sentinels, *spec.added]}
    return {
        "added_tokens_decoder": {
            str(number): _NO_FLAGS
            | {"content": token.text, "special": token.text in special}
            | {"lstrip": token.takes_space_before, "rstrip": token.takes_space_after}
            for number, token in sorted(tokens.items())
        },
        "additional_special_tokens": [token.text for token in sentinels],
    }
