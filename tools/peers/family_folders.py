"""Tiny models of each family, with tokenizers of the real kinds, for tools/checks/families.py.

python family_folders.py make FOLDER
python family_folders.py results REQUEST.json RESULT.json

It runs in .venv-peers. The models are trained a little, so that their predictions end.
"""

import io
import json
import random
import shutil
import sys
from pathlib import Path
from typing import Any

import fine_tune
import hub_folders
import sentence_transformers
import sentencepiece
import tokenizers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

SIZES = {"d_model": 16, "d_ff": 32, "d_kv": 16, "num_heads": 2, "num_layers": 2, "vocab_size": 512}
SENTINELS = [f"<extra_id_{number}>" for number in range(10)]
PAIRS = [line.split("\t") for line in (hub_folders.DATA / "reference" / "train.tsv").open()]


def corpus() -> list[str]:
    """The toy task's text, and invented words, so that there are tokens to trim."""
    draw = random.Random(0)
    syllables = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]
    words = ["".join(draw.choices(syllables, k=draw.randint(1, 3))) for _ in range(900)]
    return [*hub_folders.corpus(), *(" ".join(draw.choices(words, k=9)) for _ in range(900))]


def pieces(sentences: list[str], **settings: Any) -> Any:
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=file,
        normalization_rule_name="identity",
        **{"vocab_size": 500, "character_coverage": 1, "minloglevel": 2} | settings,
    )
    return hub_folders.sentencepiece_proto(file.getvalue())


def unigram(proto: Any, special: list[str], **roles: str) -> Any:
    """As Transformers 4 converted it. Version 5's T5Tokenizer knows only T5's ids."""
    trainer, vocab = proto.trainer_spec, [(one.piece, one.score) for one in proto.pieces]
    made = tokenizers.Tokenizer(models.Unigram(vocab, trainer.unk_id, trainer.byte_fallback))
    made.normalizer = normalizers.Replace(tokenizers.Regex(" {2,}"), " ")
    made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    if trainer.byte_fallback:
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    made.add_special_tokens(special)
    ending = [("</s>", trainer.eos_id)]
    made.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=ending)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, eos_token="</s>", unk_token="<unk>", **roles
    )


def umt5(folder: Path) -> tuple[str, dict, Any]:
    proto = pieces(corpus(), byte_fallback=True, pad_id=0, eos_id=1, bos_id=2, unk_id=3)
    buckets = {"relative_attention_num_buckets": 16, "relative_attention_max_distance": 20}
    tokenizer = unigram(proto, ["<pad>", "</s>", "<s>", "<unk>", *SENTINELS], pad_token="<pad>")
    return "UMT5", hub_folders.V1_1 | buckets, tokenizer


def pile_t5(folder: Path) -> tuple[str, dict, Any]:
    proto = pieces(corpus(), model_type="bpe", byte_fallback=True)
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    tokenizer = transformers.LlamaTokenizer.from_pretrained(
        folder, add_bos_token=False, add_eos_token=True, additional_special_tokens=SENTINELS
    )
    (folder / "tokenizer.model").unlink()
    return "UMT5", hub_folders.V1_1 | {"eos_token_id": 2}, tokenizer


def madlad(folder: Path) -> tuple[str, dict, Any]:
    proto = pieces(corpus(), user_defined_symbols=["<2de>", "<2en>"])
    (folder / "spiece.model").write_bytes(proto.SerializeToString())
    tokenizer = unigram(proto, ["<unk>", "<s>", "</s>"], pad_token="<s>")
    return "T5", hub_folders.V1_1 | {"pad_token_id": 1, "eos_token_id": 2}, tokenizer


def codet5(folder: Path) -> tuple[str, dict, Any]:
    made = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "</s>", "<unk>", "<mask>"]
    made.train_from_iterator(corpus(), vocab_size=500, special_tokens=special, show_progress=False)
    made.save_model(str(folder))
    sentinels = [tokenizers.AddedToken(name, lstrip=True, special=True) for name in SENTINELS]
    tokenizer = transformers.RobertaTokenizer.from_pretrained(
        folder, additional_special_tokens=sentinels
    )
    return "T5", {"bos_token_id": 1, "eos_token_id": 2, "vocab_size": len(tokenizer)}, tokenizer


def trained(family: str, settings: dict, tokenizer: Any) -> Any:
    config = getattr(transformers, f"{family}Config")(**SIZES | settings, decoder_start_token_id=0)
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config).eval()
    if "tie_word_embeddings" in settings:
        model.lm_head.weight = torch.nn.Parameter(0.1 * torch.randn_like(model.lm_head.weight))
    for name, parameter in model.named_parameters():
        if "relative_attention_bias" in name:  # So that a wrong bucket shows.
            torch.nn.init.normal_(parameter)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    encoded = [tokenizer([text.strip() for text in pair]).input_ids for pair in PAIRS]
    for step in range(1000):
        model(**fine_tune.tensors(encoded[step % 125 :: 125])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


def encoders(parent: Path) -> None:
    """They have one shape, and so share their programs."""

    def save(name: str, proto: Any, dtype: torch.dtype = torch.float32) -> Path:
        config = transformers.T5Config(**SIZES | {"vocab_size": 128})
        transformers.T5EncoderModel(config).to(dtype).save_pretrained(parent / name)
        (parent / name / "spiece.model").write_bytes(proto.SerializeToString())
        settings = {"tokenizer_class": "T5Tokenizer", "extra_ids": 128 - len(proto.pieces)}
        (parent / name / "tokenizer_config.json").write_text(json.dumps(settings) + "\n")
        return parent / name

    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    residues = [" ".join("ALGVSREDTIPKFQNYMHWCXBOUZ")]
    save("prot_t5", pieces(residues, model_type="word", vocab_size=28, **ids), torch.half)
    plain = save("plain", pieces(corpus(), vocab_size=118, **ids))
    for name, (length, layers, options) in {
        "sentence_t5": (
            24,
            [modules.Pooling(16), modules.Dense(16, 12, False, None), modules.Normalize()],
            {},
        ),
        "instructor": (
            256,
            [modules.Pooling(16, modules.Pooling.POOLING_MODES, False), modules.Dense(96, 8)],
            {"prompts": {"query": "red stone "}, "default_prompt_name": "query"},
        ),
    }.items():
        encoder = modules.Transformer(str(plain), max_seq_length=length)
        whole = sentence_transformers.SentenceTransformer(modules=[encoder, *layers], **options)
        whole.save(str(parent / name), create_model_card=False)
    shutil.rmtree(plain)


def make(parent: Path) -> None:
    shutil.rmtree(parent, ignore_errors=True)
    torch.manual_seed(0)
    for describe in (umt5, pile_t5, madlad, codet5):
        folder = parent / describe.__name__
        folder.mkdir(parents=True)
        family, settings, tokenizer = describe(folder)
        trained(family, settings, tokenizer).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    encoders(parent)


@torch.no_grad()
def of_a_writer(folder: str, pairs: list[list[str]]) -> dict[str, Any]:
    model, tokenizer = fine_tune.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer(pair).input_ids for pair in pairs]

    def predict(inputs: list[int], beams: int) -> str:
        batch = torch.tensor([inputs])
        written = model.generate(
            batch, attention_mask=torch.ones_like(batch), num_beams=beams, max_new_tokens=24
        )
        return tokenizer.decode(written[0], skip_special_tokens=True)

    texts = {name: [predict(one, n) for one, _ in ids] for name, n in (("greedy", 1), ("beams", 4))}
    return {"ids": ids, "scores": fine_tune.scores(model, {"pairs": ids}), **texts}


def result(asked: dict[str, Any]) -> Any:
    if "texts" in asked:
        model = sentence_transformers.SentenceTransformer(asked["folder"], device="cpu").float()
        return model.encode(asked["texts"]).tolist()
    if "batches" in asked:
        return fine_tune.losses(fine_tune.load(asked["folder"], asked.get("adapters")), asked)
    return of_a_writer(asked["folder"], asked["pairs"])


if __name__ == "__main__":
    task, *paths = sys.argv[1:]
    if task == "make":
        make(Path(*paths))
    else:
        found = list(map(result, json.loads(Path(paths[0]).read_text())))
        Path(paths[1]).write_text(json.dumps(found))
