"""flan-t5-small before and after --trim_vocabulary to SST-2's files: size, labels and speed.

    python tools/benchmarks/trimming.py FOLDER

FOLDER has the data sets that docs/benchmarks.md lists. It needs a machine with nothing else to do.
"""

import json
import math
import os
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import numpy as np
import peer_environment
from figures import spread
from measure import Program, in_turns, measure, passes_in_turns

from meshrun.models import locate

MESHRUN = [sys.executable, "-m", "meshrun"]
MODEL, TEMPLATE = "google/flan-t5-small", "Is this review positive or negative? {sentence}"
READING = [f"--input_template={TEMPLATE}", "--labels=0=negative,1=positive", "--device=cpu"]
WARM_UP, ROUNDS, PASSES = 2, 8, 3


def main(data: Path, folder: Path) -> None:
    environment = {**os.environ, "MESHRUN_CACHE_DIR": str(folder / "cache")}
    files = train, dev = data / "sst2.train_8000.tsv", data / "sst2.dev.tsv"
    models = {"Whole": MODEL, "Trimmed": str(folder / "trimmed")}
    trimming = [f"--trim_vocabulary={file}" for file in files]
    export = ["export", f"--pretrained={MODEL}", "--format=huggingface", *READING, *trimming]
    measure([*MESHRUN, *export, f"--export_dir={models['Trimmed']}"], environment)

    def show(what: str, cells: list[str]) -> None:
        print(f"| {what} | {' | '.join(cells)} |", flush=True)

    show("", list(models))
    shapes = [locate.open_weights(name).shapes for name in models.values()]
    show("Rows in each table", [f"{one['shared/embedding'][0]:,}" for one in shapes])
    sizes = [sum(map(math.prod, one.values())) for one in shapes]
    show("Parameters", [f"{size / 1e6:.1f} M, {size * 4 / 2**20:.0f} MiB" for size in sizes])

    def labels(model: str) -> list[str]:
        read = [f"--input_file={file}" for file in files]
        command = ["predict", f"--pretrained={model}", READING[0], READING[2], *read]
        measure([*MESHRUN, *command, f"--output_file={folder / 'labels'}"], environment)
        return (folder / "labels").read_text().splitlines()

    whole, trimmed = map(labels, models.values())
    same = sum(map(str.__eq__, whole, trimmed))
    show("Predictions that are the same", [f"{len(whole):,}", f"{same:,}"])

    texts = folder / "texts"
    sentences = (line.split("\t")[0].strip() for line in dev.read_text().splitlines()[1:])
    texts.write_text("".join(TEMPLATE.format(sentence=one) + "\n" for one in sentences))
    script = peer_environment.ROOT / "tools" / "common" / "decode_passes.py"
    commands = {
        name: [sys.executable, script, model, texts, PASSES, 1, folder / "out", "--whole_inputs"]
        for name, model in models.items()
    }
    seconds = passes_in_turns(commands, environment, PASSES).values()
    show("Decoding the 872 dev sentences", [spread(one)[1] for one in seconds])

    def training(name: str) -> tuple[Program, str]:
        flags = [f"--pretrained={models[name]}", f"--model_dir={folder / name}", *READING]
        flags += [f"--train_file={train}", f"--steps={WARM_UP + ROUNDS}", "--log_every=1"]
        return Program([*MESHRUN, "train", *flags], environment), "  loss "

    runs = in_turns({name: training(name) for name in models}, WARM_UP, ROUNDS)
    rates = []
    for name, run in runs.items():
        steps = map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines())
        examples = statistics.mean(step["examples"] for step in steps)
        step = np.diff(run.times_of("  loss "))[WARM_UP - 1 :].mean()
        rates.append(
            f"{examples / step:.1f} examples a second, in {run.peak_bytes / 2**30:.2f} GiB"
        )
    show("Training", rates)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
