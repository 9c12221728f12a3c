"""Compares each family of models with Transformers, and encoders with sentence-transformers.

    python tools/checks/families.py [make] [writers] [encoders] [plans]

Needs tools/peers/install. `make` remakes the tiny folders in tests/fixtures/families, and the next
two parts rewrite what the tests expect of them. Without arguments, it runs all but `make`.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import in_process
import numpy as np
import peer_environment

os.environ["JAX_NUM_CPU_DEVICES"] = "4"
support = in_process.start()

import family_models as families  # noqa: E402  Of tests/helpers.

import meshrun  # noqa: E402
from meshrun.models import vocabulary_files  # noqa: E402


def from_peer(folder: Path, *requests: dict[str, Any]) -> list[Any]:
    files = folder / "request.json", folder / "result.json"
    files[0].write_text(json.dumps(requests, default=str))
    command = peer_environment.command("family_folders.py", "results", *files)
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    return json.loads(files[1].read_text())


def close(ours: Any, theirs: Any) -> str:
    difference = np.abs(np.subtract(ours, theirs)).max()
    if not difference < families.TOLERANCE:
        raise SystemExit(f"They differ by {difference:.1e}:\n{ours}\n{theirs}")
    return f"{difference:.0e}"


def agreement(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    for key in ("ids", "greedy", "beams"):
        if ours[key] != theirs[key]:
            raise SystemExit(f"The {key} differ:\n{ours[key]}\n{theirs[key]}")
    return f"ids and texts equal, scores within {close(ours['scores'], theirs['scores'])}"


def batches_of(model: Path, folder: Path) -> list[Any]:
    """Returns the examples that each step trains on, in the model's own ids."""
    own = vocabulary_files.in_folder(str(model), None, None).targets.spec.special_ids.to_own
    with support.training_step(*families.training(model, folder / "probe")) as started:
        batches = itertools.islice(started.data.batches(started.job.plan.batch_size, None), 10)
        unpacked = [support.unpacked(batch.features) for batch in batches]
    return [[list(map(own, pair)) for pair in batch] for batch in unpacked]


def make(_: Path) -> None:
    subprocess.run(
        peer_environment.command("family_folders.py", "make", families.FOLDER), check=True
    )


def writers(scratch: Path) -> None:
    for name in families.WRITERS:
        model, folder = families.FOLDER / name, scratch / name
        folder.mkdir()
        on_mesh = families.ON_A_MESH if name == "umt5" else []
        support.succeed(*families.training(model, folder / "tuned", on_mesh))
        tuned, export = f"--model_dir={folder / 'tuned'}", folder / "export"
        support.succeed("export", tuned, "--format=huggingface", f"--export_dir={export}")
        support.succeed(*families.training(export, folder / "again"))
        asked = {"pairs": families.PAIRS}
        steps = families.RECIPE | {"batches": batches_of(model, folder)}
        requests = ({"folder": one} | part for one in (model, export) for part in (asked, steps))
        theirs, losses, exported, later_losses = from_peer(folder, *requests)
        print(f"{name}: {agreement(families.results(model), theirs)}", end="; ")
        print(f"losses within {close(support.losses(folder / 'tuned'), losses)}")
        agreement(families.results(folder / "tuned"), exported)
        print(f"  its export: {agreement(families.results(export), exported)}", end="; ")
        print(f"losses within {close(support.losses(folder / 'again'), later_losses)}", flush=True)
        (model / "expected.json").write_text(json.dumps(theirs | {"losses": losses}) + "\n")


def encoders(folder: Path) -> None:
    texts = {families.FOLDER / name: families.texts_for(name) for name in families.EMBEDDERS}
    sentences = [line for line in support.lines(support.ROOT / "README.md") if line.strip()][:64]
    texts |= dict.fromkeys(
        ["sentence-transformers/sentence-t5-base", "google-t5/t5-small"], sentences
    )
    found = from_peer(folder, *({"folder": model, "texts": one} for model, one in texts.items()))
    for (model, own), theirs in zip(texts.items(), found, strict=True):
        ours = meshrun.load(model, cpu_devices=1).embed(own)
        print(f"{Path(model).name}: vectors within {close(ours, theirs)}", flush=True)
        if isinstance(model, Path):
            (model / "vectors.json").write_text(json.dumps(np.round(theirs, 7).tolist()) + "\n")


def plans(folder: Path) -> None:
    for name, target in families.LARGE_PLANS:
        plan = families.plan(name, target, folder)
        memory = (f"{plan[key] / 2**30:.0f}" for key in ("bytes_per_device", "capacity_bytes"))
        print(
            f"| {name} | {target} | {plan['parameters'] / 1e9:.1f} B | {plan['mesh_shape']} | "
            f"{plan['num_microbatches']} | {' of '.join(memory)} GiB | {plan['attention']} |"
        )


if __name__ == "__main__":
    for chosen in sys.argv[1:] or ("writers", "encoders", "plans"):
        with tempfile.TemporaryDirectory() as temporary:
            parts = (make, writers, encoders, plans)
            {part.__name__: part for part in parts}[chosen](Path(temporary))
