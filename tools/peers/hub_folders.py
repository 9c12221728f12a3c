"""Remakes tests/fixtures/hub: tiny folders that Transformers saves, with its token ids and scores.

    .venv-peers/bin/python tools/peers/hub_folders.py
    .venv-peers/bin/pip install --target /tmp/four transformers==4.57.1
    PYTHONPATH=/tmp/four .venv-peers/bin/python tools/peers/hub_folders.py

Each version writes the folders whose names begin with its number.
"""

import io
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
import torch
import transformers

DATA = Path(__file__).resolve().parents[2] / "tests" / "fixtures"
VERSION = transformers.__version__.partition(".")[0]
PAIRS = [
    ("spell: 6 0", "six zero"),
    ("red (<extra_id_0>) lamp<extra_id_1>. <extra_id_2> one", "<extra_id_0> tiger</s> two"),
    ("reverse: caf\u00e9 \u00fcber \uff21\u00b2 \u4e2d", "one < two {three}<sep>four"),
    ("Blue  RIVER\tstone </s> north <unk>", "seven\neight"),
]
SIZES = {"d_model": 8, "d_ff": 16, "d_kv": 4, "num_heads": 2, "num_layers": 1, "vocab_size": 128}
V1_1 = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
SENTINELS = 10


def corpus() -> list[str]:
    return (DATA / "reference" / "train.tsv").read_text().replace("\t", "\n").splitlines()


def t5_tokenizer(scratch: Path, has_own_sentinels: bool = False) -> Any:
    """T5's normalization rules take 230 kB, so this one has four."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "rules.tsv").write_text("9\t20\nA\t20\nFF21\t61\nB2\t32\n")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()),
        model_writer=model,
        vocab_size=80,
        hard_vocab_limit=False,
        character_coverage=1,
        normalization_rule_tsv=str(folder / "rules.tsv"),
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "minloglevel": 2},
    )
    proto = sentencepiece_proto(model.getvalue())
    if has_own_sentinels:  # As mT5 has them.
        for number in reversed(range(SENTINELS)):
            proto.pieces.add(piece=f"\u2581<extra_id_{number}>", score=0.0)
    (folder / "spiece.model").write_bytes(proto.SerializeToString())
    config = {"tokenizer_class": "T5Tokenizer", "extra_ids": 0 if has_own_sentinels else SENTINELS}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def sentencepiece_proto(content: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(content)
    proto.normalizer_spec.ClearField("normalization_rule_tsv")  # A scratch path.
    return proto


def own_tokenizer() -> Any:
    """As people train one for a new language: no SentencePiece file, and steps of its own."""
    special = ["<pad>", "</s>", "<unk>"]
    made = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    made.normalizer = tokenizers.normalizers.Lowercase()
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    made.decoder = tokenizers.decoders.Metaspace()
    made.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", 1)]
    )
    made.train_from_iterator(
        corpus(), tokenizers.trainers.BpeTrainer(vocab_size=100, special_tokens=special)
    )
    roles = dict(zip(("pad_token", "eos_token", "unk_token"), special, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, **roles)


def with_added_tokens(tokenizer: Any) -> Any:
    tokenizer.add_tokens(["<", "{", "}"])
    tokenizer.add_tokens(["<sep>"], special_tokens=True)
    return tokenizer


def made(family: str = "T5", own_head: bool = True, **settings: Any) -> Any:
    config = getattr(transformers, f"{family}Config")(**SIZES | settings, decoder_start_token_id=0)
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config)
    if own_head and "tie_word_embeddings" in settings:  # As when it loads Google's weights.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model


@torch.no_grad()
def record(name: str, model: Any, tokenizer: Any, **options: Any) -> None:
    folder = DATA / "hub" / f"{VERSION}_{name}"
    shutil.rmtree(folder, ignore_errors=True)
    is_legacy = options.pop("legacy", False)
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    if is_legacy:  # The format before PyTorch 1.6, which the oldest models on the hub have.
        path = folder / "pytorch_model.bin"
        torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False)
    is_slow = not (folder / "tokenizer.json").exists()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, use_fast=not is_slow)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32).eval()
    cases = []
    for pair in PAIRS:
        inputs, targets = (tokenizer(text).input_ids for text in pair)
        loss = model(torch.tensor([inputs]), labels=torch.tensor([targets])).loss
        cases.append(
            {"texts": pair, "ids": [inputs, targets], "score": -loss.item() * len(targets)}
        )
    expected = {"transformers": transformers.__version__, "cases": cases}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def main(scratch: Path) -> None:
    torch.manual_seed(0)
    load = transformers.AutoTokenizer.from_pretrained
    t5, mt5 = t5_tokenizer(scratch), t5_tokenizer(scratch, has_own_sentinels=True)
    record("t5_1_0", made(), load(t5))
    record("t5_1_1_sharded", made(**V1_1), load(t5), max_shard_size="8KB")
    record("mt5", made("MT5", **V1_1), load(mt5))
    byt5 = with_added_tokens(transformers.ByT5Tokenizer(extra_ids=SENTINELS))
    record("byt5", made(**V1_1, vocab_size=384), byt5)
    added = with_added_tokens(load(t5))
    record("added_tokens", made(**V1_1, vocab_size=len(added) + 64), added)
    if VERSION == "4":
        pickled = {"safe_serialization": False}
        slow = with_added_tokens(load(t5, use_fast=False))
        record("bin_slow_tokenizer", made(), slow, **pickled)
        record("bin_legacy", made().half(), load(t5), legacy=True, **pickled)
        record("bin_sharded", made(**V1_1).bfloat16(), load(t5), max_shard_size="4KB", **pickled)
    else:
        record("from_a_config", made(own_head=False, **V1_1), load(t5))
        record("own_tokenizer", made(**V1_1), own_tokenizer())
        record("gated_silu", made(**V1_1 | {"feed_forward_proj": "gated-silu"}), load(t5))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
