"""The tiny folders that Transformers saved, and ways to change and to use them."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import safetensors.numpy
from support import DATA, ROOT, succeed

from meshrun.models import vocabulary_files
from meshrun.models.huggingface import HuggingFaceModel

HUB = DATA / "hub"

WEIGHTS = (".bin", ".safetensors")


def cases(name):
    return json.loads((HUB / name / "expected.json").read_text())["cases"]


def vocabulary(folder):
    return vocabulary_files.in_folder(str(folder), None, None).targets


def opened(folder):
    return HuggingFaceModel(str(folder), "model")


def copy(name, tmp_path, **config):
    folder = shutil.copytree(HUB / name, tmp_path / "model")
    edit(folder / "config.json", **config)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def scores(model, pairs, tmp_path):
    file = tmp_path / "pairs.jsonl"
    file.write_text("".join(json.dumps({"input": i, "target": t}) + "\n" for i, t in pairs))
    succeed(
        "score", model, "--cpu_devices=1", f"--input_file={file}", f"--output_file={tmp_path}/s"
    )
    return np.loadtxt(tmp_path / "s")


def in_peers(folder, pairs):
    python = ROOT / ".venv-peers" / "bin" / "python"
    if not python.exists():
        pytest.skip("tools/peers/install has not been run")
    command = [python, ROOT / "tools" / "peers" / "load_export.py", folder]
    done = subprocess.run(command, input=json.dumps(pairs), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


def peft_folder(folder, base, **changes):
    shutil.copytree(DATA / "peft", folder)
    config = json.loads((folder / "adapter_config.json").read_text())
    config |= {"base_model_name_or_path": str(base)} | changes
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def toy_folder(tmp_path):
    folder = copy("5_t5_1_0", tmp_path, model_type="toy_t5")
    config = json.loads((folder / "config.json").read_text())
    config["width"] = config.pop("d_model")
    (folder / "config.json").write_text(json.dumps(config))
    path = folder / "model.safetensors"
    weights = safetensors.numpy.load(path.read_bytes())
    safetensors.numpy.save_file({f"toy.{name}": one for name, one in weights.items()}, path)
    return folder
