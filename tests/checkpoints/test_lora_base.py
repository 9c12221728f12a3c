"""Adapters and their base: a changed one, a pruned one, a moved one, and its path in exports."""

import json
import shutil

import pytest
import safetensors.numpy
from support import DATA, PAIRS, bind, refuse, succeed, tiny

ONE = "--cpu_devices=1"
COMMAND = ["train", "--pretrained=base", "--model_dir=run", "--train_file=data.tsv", ONE]
COMMAND += ["--lora_rank=2", f"--gin_file={DATA / 'tiny.gin'}"]


@pytest.fixture(scope="module")
def made(tiny_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private") / "project"
    succeed(
        "export", f"--model_dir={tiny_run}", "--format=huggingface", f"--export_dir={folder}/base"
    )
    shutil.copy(PAIRS, folder / "data.tsv")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        succeed(*COMMAND, "--steps=1")
    return folder


@pytest.fixture
def moved(made, tmp_path, monkeypatch):
    folder = shutil.copytree(made, tmp_path / "moved")
    hidden = made.rename(made.with_name("hidden"))
    monkeypatch.chdir(folder)
    yield folder
    hidden.rename(made)


def test_one_changed_weight_in_a_last_row_is_noticed(made, tmp_path):
    base = shutil.copytree(made / "base", tmp_path / "base")
    run = shutil.copytree(made / "run", tmp_path / "run")
    flags = [f"--model_dir={run}", f"--lora_base={base}", ONE]
    assert "Nothing to do" in succeed("train", *flags)
    weights = safetensors.numpy.load_file(base / "model.safetensors")
    weights["encoder.block.0.layer.0.SelfAttention.k.weight"][-1, -1] += 1
    safetensors.numpy.save_file(weights, base / "model.safetensors", {"format": "pt"})
    for steps in ("--steps=1", "--steps=2"):
        assert "trained on other weights" in refuse("train", *flags, steps)


def test_a_moved_project_goes_on_without_being_told_where_its_parts_are(moved):
    succeed("export", "--model_dir=run", "--format=bundle", "--export_dir=merged")
    assert "Nothing to do" in succeed("train", "--model_dir=run", ONE)
    assert "Nothing to do" in succeed(*COMMAND, "--steps=1")


def test_a_moved_project_of_an_earlier_release_resumes_by_the_same_command(moved):
    from meshrun.models import locate

    for path in (moved / "run").glob("*meshrun.json"):
        content = json.loads(path.read_text())
        record = content.get("run", content)
        record.pop("model_dir", None)
        record["lora"]["base_identity"] = locate.open_weights("base").identity
        path.write_text(json.dumps(content))
    out = succeed(*COMMAND, "--steps=2")
    assert "1 to 2, resuming" in out and "starts over" not in out
    older = ["--checkpoint_step=1", "--format=bundle", "--export_dir=merged"]
    assert "Exported step 1 " in succeed("export", "--model_dir=run", *older)


@pytest.mark.parametrize("kind", ["peft", "bundle"])
def test_an_export_holds_no_path(kind, made, tmp_path):
    succeed("export", f"--model_dir={made}/run", f"--format={kind}", f"--export_dir={tmp_path}")
    secret = made.parent.name.encode()
    assert [path.name for path in tmp_path.iterdir() if secret in path.read_bytes()] == []


def test_pruning_spares_a_base(tiny_run, tmp_path):
    base = shutil.copytree(tiny_run, tmp_path / "base")
    succeed(*tiny(tmp_path / "run"), f"--pretrained={base}", "--lora_rank=2", "--steps=1")
    pruning = bind("run.keep_checkpoint_max = 1", "run.save_checkpoints_steps = 1")
    succeed(*tiny(base), "--steps=6", *pruning)
    assert sorted(path.name for path in base.glob("*.index")) == [
        "model.ckpt-4.index",
        "model.ckpt-6.index",
    ]
    export = ["export", f"--model_dir={tmp_path}/run", "--format=bundle"]
    succeed(*export, f"--export_dir={tmp_path}/a")
    moved = base.rename(tmp_path / "elsewhere")
    succeed(*export, f"--export_dir={tmp_path}/b", f"--lora_base={moved}")


def test_adapters_are_not_saved_over_their_own_base(moved):
    assert "hide their base" in refuse(*COMMAND, "--model_dir=base", "--steps=1")
