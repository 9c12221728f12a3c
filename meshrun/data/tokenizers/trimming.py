"""Makes a smaller vocabulary that splits certain texts just as the whole one does.

Tokens keep their order. The special ones come first, and so keep their ids too.
"""

import dataclasses
import itertools
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from sentencepiece import sentencepiece_model_pb2

from meshrun.data.tokenizers import tokenizer_json
from meshrun.data.tokenizers.token_ids import SENTINEL
from meshrun.data.tokenizers.vocabulary import Vocabulary, from_spec
from meshrun.errors import UsageError
from meshrun.job.spec import Blob, VocabularySpec

MULTIPLE = 128  # Of a table's rows, so that any mesh divides it.
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_BYTES_IN_BYTE_LEVEL = (
    324  # Byte-level BPE writes every byte as one of the first so many characters.
)


def check(vocabulary: Vocabulary) -> None:
    spec = vocabulary.spec
    model = json.loads(spec.tokenizer.content)["model"] if spec and spec.tokenizer else {}
    is_plain = model.get("type", "Unigram") in ("Unigram", "BPE") and not (
        model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    )
    if not (spec and (spec.tokenizer or spec.sentencepiece) and is_plain):
        raise UsageError(
            "--trim_vocabulary needs a SentencePiece, unigram or BPE vocabulary, and this model's "
            "is of another kind, such as bytes. Leave the flag out."
        )


def trimmed(vocabulary: Vocabulary, used: Collection[int]) -> Vocabulary:
    """Returns a vocabulary with the `used` ids' tokens, and whatever they and other text need."""
    spec = vocabulary.spec
    assert spec is not None
    special = [0, 1, vocabulary.unk_id, *vocabulary.bos_ids]
    first = range(max(spec.special_ids.to_own(special) + special) + 1)
    needed = {*first, *spec.special_ids.to_own(used)}
    return from_spec(_of_json(spec, needed) if spec.tokenizer else _of_sentencepiece(spec, needed))


def _of_sentencepiece(spec: VocabularySpec, needed: set[int]) -> VocabularySpec:
    assert spec.sentencepiece is not None
    model = sentencepiece_model_pb2.ModelProto.FromString(spec.sentencepiece.content)
    pieces = list(model.pieces)
    needed = needed | {number for number, one in enumerate(pieces) if one.type != one.NORMAL}
    is_bpe = model.trainer_spec.model_type == model.trainer_spec.BPE
    kept = _kept_ids([one.piece for one in pieces], needed, is_bpe, 128, spec.extra_ids)
    del model.pieces[:]
    model.pieces.extend(pieces[number] for number in kept)
    model.trainer_spec.vocab_size = len(kept)
    model.ClearField("self_test_data")  # It names pieces that may be gone.
    return dataclasses.replace(spec, sentencepiece=Blob(model.SerializeToString()))


def _of_json(spec: VocabularySpec, needed: set[int]) -> VocabularySpec:
    assert spec.tokenizer is not None
    described = json.loads(spec.tokenizer.content)
    model, added = described["model"], described.get("added_tokens", [])
    names, is_bpe = tokenizer_json.names_by_id(described), "merges" in model
    is_byte_level = (described.get("decoder") or {}).get("type") == "ByteLevel"
    alphabet = _BYTES_IN_BYTE_LEVEL if is_byte_level else 128
    kept = _kept_ids(names, needed | {token["id"] for token in added}, is_bpe, alphabet, 0)
    new_ids = {old: new for new, old in enumerate(kept)}
    described["added_tokens"] = [token | {"id": new_ids[token["id"]]} for token in added]
    if is_bpe:
        vocab = {name: new_ids[old] for name, old in model["vocab"].items() if old in new_ids}
        pairs = (one.split(" ") if isinstance(one, str) else one for one in model["merges"])
        model["merges"] = [[a, b] for a, b in pairs if {a, b, a + b} <= vocab.keys()]
        model["vocab"] = vocab
    else:
        model["vocab"] = [entry for old, entry in enumerate(model["vocab"]) if old in new_ids]
    return dataclasses.replace(spec, tokenizer=Blob(tokenizer_json.as_file(described)))


def _kept_ids(
    names: Sequence[str], needed: set[int], is_bpe: bool, alphabet: int, later_ids: int
) -> list[int]:
    """Returns the needed tokens, their parts, and the first `alphabet` characters.

    The commonest others then fill the table up, so that it has no row that stands for nothing.
    """
    ids = {name: number for number, name in enumerate(names)}
    kept = {number for number in needed if number < len(names)}
    for name, number in ids.items():
        is_basic = len(name) == 1 and ord(name) < alphabet
        if is_basic or name == "▁" or _BYTE.fullmatch(name) or SENTINEL.search(name):
            kept.add(number)
    waiting = list(kept)
    while waiting:
        parts = set(_parts(names[waiting.pop()], ids, is_bpe)) - kept
        kept |= parts
        waiting += parts
    others = (number for number in range(len(names)) if number not in kept)
    return sorted([*kept, *itertools.islice(others, -(len(kept) + later_ids) % MULTIPLE)])


def _parts(name: str, ids: Mapping[str, int], is_bpe: bool) -> Iterable[int]:
    """Returns a token's characters and, for BPE, every two tokens that could merge into it."""
    halves = ((name[:cut], name[cut:]) for cut in range(1, len(name)) if is_bpe)
    parts = [*name, *(half for pair in halves if set(pair) <= ids.keys() for half in pair)]
    return (ids[part] for part in parts if part in ids)
