"""The tiny folders of each family, and what tests and tools/checks/families.py ask of them."""

import json

import support

import meshrun
from meshrun.job.special_ids import EOS
from meshrun.models import vocabulary_files

FOLDER = support.DATA / "families"
WRITERS = ("umt5", "pile_t5", "madlad", "codet5")
EMBEDDERS = ("sentence_t5", "instructor", "prot_t5", "codet5")
TOLERANCE = 1e-4
_USUAL = [line.split("\t") for line in support.lines(support.REFERENCE / "validation.tsv")[:8]]
PAIRS = [
    *_USUAL,
    [" ".join(text for text, _ in _USUAL), " ".join(text for _, text in _USUAL[:6])],
    ["<2de> café 中 (<extra_id_0>) red  lamp", "<extra_id_0> tiger 中 two"],
    ["def f(x):\n    return x < 1", "one\ttwo"],
]
RECIPE = {
    "learning_rate": 0.003,
    "warmup_steps": 3,
    "schedule": "linear",
    "max_grad_norm": 1.0,
    "weight_decay": 0.1,
    "label_smoothing": 0.0,
}
ON_A_MESH = [*support.mesh("batch:2,model:2", 4), *support.bind(f"{support.MICROBATCH} = 96")]
_V1_1 = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
_KEYS = ("vocab_size", "d_model", "d_ff", "d_kv", "num_heads", "num_layers")
LARGE = {
    "MADLAD-3B": dict(zip(_KEYS, (256000, 1024, 8192, 128, 16, 32), strict=True))
    | {"model_type": "t5", "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0},
    "UMT5-XXL": dict(zip(_KEYS, (256384, 4096, 10240, 64, 64, 24), strict=True))
    | {"model_type": "umt5"},
    "Flan-UL2": dict(zip(_KEYS, (32128, 4096, 16384, 256, 16, 32), strict=True))
    | {"model_type": "t5", "dense_act_fn": "silu", "is_gated_act": True},
}
LARGE_PLANS = [(name, target) for name in LARGE for target in ("8xH100", "v5p-32")]


def expected(name, file="expected.json"):
    return json.loads((FOLDER / name / file).read_text())


def vocabulary(folder):
    return vocabulary_files.in_folder(str(folder), None, None).targets


def own_ids(words, texts):
    return [words.spec.special_ids.to_own([*ids, EOS]) for ids in words.encode(texts)]


def results(folder, **flags):
    model = meshrun.load(folder, cpu_devices=1, max_decode_length=24, **flags)
    inputs, targets = zip(*PAIRS, strict=True)
    return {
        "ids": [own_ids(vocabulary(folder), pair) for pair in PAIRS],
        "scores": model.score(inputs, targets),
        "greedy": model.predict(inputs),
        "beams": model.predict(inputs, beam_size=4, length_penalty=1),
    }


def training(model, model_dir, devices=(), steps=10):
    """Ten steps of AdamW. MADLAD's unknown token, which is also its start, is among the data."""
    file = model_dir.parent / "pairs.tsv"
    lines = support.lines(support.PAIRS)[:400]
    lines[::5] = [line.replace(" ", " 中 ", 1) + " 中" for line in lines[::5]]
    file.write_text("".join(f"{line}\n" for line in lines))
    return [
        *("train", f"--pretrained={model}", f"--model_dir={model_dir}", f"--train_file={file}"),
        *("--batch_size=8", "--input_sequence_length=48", "--target_sequence_length=48"),
        *(f"--steps={steps}", "--log_every=1", "--dropout=0", "--keep_vocabulary"),
        *("--optimizer=adamw", *(f"--{name}={value}" for name, value in RECIPE.items())),
        *(devices or ["--cpu_devices=1"]),
    ]


def texts_for(name):
    if name == "prot_t5":
        return ["M K T A Y I A K Q R", "G", " ".join("ALGVSREDTIPKFQNYMHWCXBOUZ" * 4)]
    return [text for text, _ in PAIRS[:9]]


def plan(name, target, parent):
    folder = parent / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_V1_1 | LARGE[name]))
    flags = [f"--pretrained={folder}", f"--target={target}", "--batch_size=64"]
    return json.loads(support.succeed("plan", *flags, "--estimate", "--json"))
