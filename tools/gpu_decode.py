"""Times decoding in bfloat16 on a GPU that has only jax and PyTorch, beside Transformers.

    python tools/gpu_decode.py prepare FOLDER [--target H100]   # With all of meshrun.
    python tools/gpu_decode.py run FOLDER                       # On the GPU's host.

The host needs no network. The model has t5-small's shape and vocabulary, and is first trained
there, by tools/peers/copy_model.py.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
import workload
from measure import Program, in_turns

TOOLS = Path(__file__).resolve().parent
MODEL = "google-t5/t5-small"
PASSES, TRAINING_STEPS = 6, 500
SEARCHES = {"greedy": [], "beams": ["--beam_size=4", "--length_penalty=1"]}


def prepare(folder: Path, target: str) -> None:
    (folder / "model").mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "spiece.model", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(huggingface_hub.hf_hub_download(MODEL, name), folder / "model" / name)
    pairs = workload.write_pairs(folder / "pairs.tsv", 100)
    shapes = ["--batch_size=32", "--input_sequence_length=128", "--target_sequence_length=64"]
    flags = [f"--target={target}", f"--pretrained={MODEL}", f"--train_file={pairs}", "--steps=1"]
    flags += [*shapes, "--max_decode_length=64", "--attention=plain"]
    for name, search in SEARCHES.items():
        command = [sys.executable, "-m", "meshrun", "prepare", folder / name, *flags, *search]
        subprocess.run(command, check=True)


def run(folder: Path, scratch: Path) -> None:
    import sentencepiece

    model = shutil.copytree(folder / "model", scratch / "model")
    texts, lessons = scratch / "texts", scratch / "lessons"
    texts.write_text("\n".join(workload.prompts(256)))
    lessons.write_text("\n".join(workload.prompts(20_000, seed=1)))
    teacher = [sys.executable, TOOLS / "peers" / "copy_model.py", model, lessons]
    subprocess.run([*teacher, str(TRAINING_STEPS)], check=True)
    pieces = sentencepiece.SentencePieceProcessor(str(model / "spiece.model"))
    paths = [str(TOOLS.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    for name, beams in zip(SEARCHES, (1, 4), strict=True):
        shared = [model, texts, PASSES, beams]
        commands = {
            "meshrun": [TOOLS / "decode_passes.py", *shared, scratch / "ours", folder / name],
            "Transformers": [TOOLS / "peers" / "decode.py", *shared, scratch / "theirs"],
        }
        programs = {
            who: (Program([sys.executable, *command], environment), "pass done")
            for who, command in commands.items()
        }
        for who, measured in in_turns(programs, 1, PASSES - 1).items():
            ends = measured.times_of("pass done")
            gaps = np.diff(ends)
            print(
                f"{name}, {who}: {statistics.median(gaps):.3f} s ({gaps.min():.3f} to "
                f"{gaps.max():.3f}); from launch to the first pass's end, {ends[0]:.1f} s"
            )
        ours, theirs = (json.loads((scratch / one).read_text()) for one in ("ours", "theirs"))
        equal = sum(map(str.__eq__, ours, pieces.decode(theirs)))
        tokens = statistics.mean(map(len, pieces.encode(ours)))
        print(f"{name}: {equal} of {len(ours)} equal; {tokens:.1f} tokens each", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stage", choices=("prepare", "run"))
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("--target", default="H100")
    flags = parser.parse_args()
    if flags.stage == "prepare":
        prepare(flags.folder, flags.target)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            run(flags.folder, Path(scratch))
