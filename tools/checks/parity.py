"""Compares meshrun with the original and with Transformers, where CI would take too long.

    python tools/checks/parity.py [losses] [original] [transformers] [controls] [export]

`original` needs tools/original/install; the last three need tools/peers/install.
`transformers` and `controls` also rewrite the tests' extracts in tests/fixtures/transformers.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import numpy as np
import peer_environment
import the_original
import workload

os.environ["JAX_NUM_CPU_DEVICES"] = "4"
sys.path[:0] = [str(the_original.ROOT / "tests" / "helpers"), str(the_original.DATA / "reference")]

import support  # noqa: E402

MAX_TOKENS = 64
# Fields of meshrun's `Search`. tools/peers/controls.py has Transformers' names for them.
CONTROLS = [
    {"repetition_penalty": 1.5},
    {"no_repeat_ngram_size": 2},
    {"min_length": 40},
    {"repetition_penalty": 0.8, "no_repeat_ngram_size": 3, "min_length": 10},
    {"beam_size": 4, "length_penalty": 1.0},
    {"beam_size": 4, "length_penalty": 2.0, "no_repeat_ngram_size": 3, "min_length": 20},
    {"beam_size": 4, "length_penalty": -0.5, "repetition_penalty": 1.3},
]
FILTERS = [
    {"temperature": 1.0, "top_p": 0.6},
    {"temperature": 0.7, "top_k": 5},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.8},
]


def losses(folder: Path) -> bool:
    meshes = {"batch:1": (1, 1), "batch:4": (4, 4), "batch:2,model:2": (4, 2), "model:4": (4, 1)}
    worst = 0.0
    for number, (case, shape, count) in enumerate(
        itertools.product(support.CASES, meshes, (1, 2, 4))
    ):
        devices, replicas = meshes[shape]
        tokens = support.bind(f"{support.MICROBATCH} = {16 * 32 // replicas // count}")
        model_dir = folder / str(number)
        support.succeed(*support.toy(case, model_dir), *support.mesh(shape, devices), *tokens)
        expected = np.loadtxt(support.REFERENCE / case / "losses.txt")
        difference = np.abs(support.losses(model_dir) / expected - 1).max()
        print(f"{case} on {shape} in {count} microbatches: {difference:.1e}", flush=True)
        worst = max(worst, difference)
    print(f"largest relative difference: {worst:.1e}")
    return worst < 1e-4


def original(folder: Path) -> bool:
    """The original predicts from a directory that meshrun trained on a 2x2 mesh."""
    model_dir, inputs = folder / "model", support.REFERENCE / "inputs.txt"
    support.succeed(
        *support.toy("t5_1_1", model_dir, steps=300), *support.mesh("batch:2,model:2", 4)
    )
    support.succeed(
        "predict",
        f"--model_dir={model_dir}",
        f"--input_file={inputs}",
        f"--output_file={folder}/ours",
    )
    the_original.run(
        [
            f"--model_dir={model_dir}",
            f"--gin_file={model_dir}/operative_config.gin",
            "--gin_file=infer.gin",
            *support.mesh("model:1,batch:1", 1),
            *support.bind(f"input_filename = '{inputs}'", f"output_filename = '{folder}/theirs'"),
        ]
    )
    ours = [repr(line.encode()) for line in (folder / "ours").read_text().splitlines()]
    theirs = (folder / "theirs-300").read_text().splitlines()
    print(
        f"{sum(map(str.__eq__, ours, theirs))} of {len(ours)} "
        f"predictions equal; the first is {ours[0]}"
    )
    return ours == theirs


def _from_transformers(model: object, texts: list[str], folder: Path) -> dict[str, np.ndarray]:
    request = {"texts": texts, "max_tokens": MAX_TOKENS, "logit_rows": 8}
    (folder / "request.json").write_text(json.dumps(request))
    files = (folder / "request.json", folder / "result.npz")
    subprocess.run(peer_environment.command("transformers_outputs.py", model, *files), check=True)
    return dict(np.load(files[1]))


def transformers(folder: Path) -> bool:
    texts, agrees = workload.prompts(100), True
    for name in ("google-t5/t5-small", "google/flan-t5-small"):
        theirs = _from_transformers(name, texts, folder)
        with support.text_model(
            f"--pretrained={name}", f"--max_decode_length={MAX_TOKENS}"
        ) as model:
            logits = support.logits(model, theirs["inputs"][:8], theirs["ids"][:8])
            decoded = [beams[0].ids for beams in model.decode(model.encode("inputs", texts))]
        difference = np.abs(logits - theirs["logits"])[theirs["ids"][:8] != 0].max()
        equal = sum(
            support.to_eos(a) == support.to_eos(b)
            for a, b in zip(decoded, theirs["ids"], strict=True)
        )
        print(f"{name}: logits within {difference:.1e}; {equal} of {len(texts)} decodes equal")
        agrees &= difference < 1e-3 and equal == len(texts)
        extract = {key: theirs[key][:8] for key in ("inputs", "ids")}
        destination = the_original.DATA / "transformers" / f"{name.split('/')[1]}.npz"
        destination.parent.mkdir(exist_ok=True)
        np.savez_compressed(destination, **extract, logits=theirs["logits"][:, :, ::1000])
    return agrees


def controls(folder: Path) -> bool:
    """Samples differ between libraries, so for those it compares the tokens that may be drawn."""
    name, texts = "google/flan-t5-small", workload.prompts(48, seed=1)
    request = {"texts": texts, "max_tokens": MAX_TOKENS, "controls": CONTROLS, "filters": FILTERS}
    files = (folder / "request.json", folder / "result.json")
    files[0].write_text(json.dumps(request))
    subprocess.run(peer_environment.command("controls.py", name, *files), check=True)
    theirs, agrees = json.loads(files[1].read_text()), True
    with support.text_model(f"--pretrained={name}", f"--max_decode_length={MAX_TOKENS}") as model:
        for settings, expected in zip(CONTROLS, theirs["ids"], strict=True):
            ours = support.decoded(model, texts, **settings)
            equal = sum(a == b for a, b in zip(ours, expected, strict=True))
            print(f"{settings}: {equal} of {len(texts)} decodes equal", file=sys.stderr)
            agrees &= ours == expected
        for settings, expected in zip(FILTERS, theirs["allowed"], strict=True):
            ours = support.first_tokens_allowed(model, texts, **settings)
            equal = sum(a == b for a, b in zip(ours, expected, strict=True))
            print(
                f"{settings}: {equal} of {len(texts)} sets of first tokens equal", file=sys.stderr
            )
            agrees &= ours == expected
    extract = {key: [each[:8] for each in values] for key, values in theirs.items()}
    destination = the_original.DATA / "transformers" / "controls.json"
    destination.write_text(json.dumps(request | extract | {"texts": texts[:8]}) + "\n")
    return agrees


def export(folder: Path) -> bool:
    """A fine-tuned flan-t5-small predicts alike in meshrun, TensorFlow and Transformers."""
    model = f"--model_dir={folder}/model"
    pairs = workload.write_pairs(folder / "pairs.tsv", 500)
    start = ["--pretrained=google/flan-t5-small", f"--train_file={pairs}", "--batch_size=4"]
    support.succeed("train", model, *start, "--steps=20", "--cpu_devices=1")
    texts = [
        line.split("\t")[0]
        for line in workload.write_pairs(pairs, 32, seed=1).read_text().splitlines()
    ]
    limit = f"--max_decode_length={MAX_TOKENS}"
    with support.text_model(model, limit) as trained:
        ours = trained.predict(texts)
    support.succeed("export", model, limit, f"--export_dir={folder}/tf")
    support.succeed("export", model, f"--export_dir={folder}/hf", "--format=huggingface")
    others = {
        "TensorFlow": support.serve_in_plain_tensorflow(folder / "tf", inputs=texts)["outputs"],
        "Transformers": _from_transformers(folder / "hf", texts, folder)["texts"].tolist(),
    }
    for name, theirs in others.items():
        print(f"{name}: {sum(map(str.__eq__, ours, theirs))} of {len(ours)} predictions equal")
    return all(theirs == ours for theirs in others.values())


if __name__ == "__main__":
    checks = {check.__name__: check for check in (losses, original, transformers, controls, export)}
    failed = []
    for chosen in sys.argv[1:] or checks:
        with tempfile.TemporaryDirectory() as scratch:
            if not checks[chosen](Path(scratch)):
                failed.append(chosen)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
