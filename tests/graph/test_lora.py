"""LoRA: against PEFT's recorded losses and scores, on meshes, and with every command."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import support
from hub_folders import peft_folder
from support import DATA, PAIRS, REFERENCE, bind, losses, refuse, succeed, thorough

EXPECTED = json.loads((DATA / "peft" / "expected.json").read_text())
RECIPE = [*EXPECTED["flags"], "--dropout=0", "--steps=10", "--log_every=1", f"--train_file={PAIRS}"]
ONE = "--cpu_devices=1"
SAVES = bind("run.save_checkpoints_steps = 4")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A base, the adapters that PEFT began it with, and a run from those."""
    home = tmp_path_factory.mktemp("lora")
    fresh = peft_folder(home / "fresh", support.tiny_huggingface_model(home / "base"))
    (home / "few.tsv").write_text("".join(f"{line}\n" for line in support.lines(PAIRS)[:16]))
    flags = [*RECIPE, *SAVES, f"--eval_file={home}/few.tsv", "--eval_every=10", ONE]
    out = succeed("train", f"--pretrained={fresh}", f"--model_dir={home}/run", *flags)
    (home / "out.txt").write_text(out)
    return home


def scores(home, *model):
    files = [f"--input_file={home}/few.tsv", f"--output_file={home}/scores.txt"]
    succeed("score", *model, *files, ONE)
    return np.loadtxt(home / "scores.txt")


def test_it_has_pefts_losses_and_scores(home):
    np.testing.assert_allclose(losses(home / "run"), EXPECTED["LoRA losses"], atol=1e-4)
    ours = scores(home, f"--model_dir={home}/run")
    np.testing.assert_allclose(ours, EXPECTED["Scores in PEFT"], atol=1e-3)
    assert np.abs(ours - scores(home, f"--pretrained={home}/base")).min() > 0.1
    out = (home / "out.txt").read_text()
    assert "LoRA of rank 4, alpha 12" in out and "AdamW at" in out and "no effect" not in out


def test_a_checkpoint_holds_the_adapters_alone(home):
    names = support.weights(home / "run/model.ckpt-10").keys() - {"global_step"}
    assert names and all("/lora_" in name for name in names)
    assert json.loads((home / "run/meshrun.json").read_text())["format_version"] == 3


def test_validation_sees_what_eval_will(home):
    files = [f"--eval_file={home}/few.tsv", f"--output_file={home}/eval.json"]
    out = succeed("eval", f"--model_dir={home}/run", *files, ONE)
    loss = float(next(line for line in out.splitlines() if " loss " in line).split()[1])
    assert support.validations(home / "run")[-1]["metrics"]["loss"] == pytest.approx(loss, rel=1e-4)
    succeed("report", home / "run")


def test_it_resumes_exactly_and_follows_a_moved_base(home, tmp_path):
    later = shutil.ignore_patterns("*ckpt-8*", "*ckpt-10*")
    run = shutil.copytree(home / "run", tmp_path / "run", ignore=later)
    for record in run.glob("*meshrun.json"):
        record.write_text(record.read_text().replace(str(home / "base"), str(tmp_path / "gone")))
    assert "name it with --lora_base" in refuse("train", f"--model_dir={run}", ONE)
    assert "4 to 10" in succeed("train", f"--model_dir={run}", f"--lora_base={home}/base", ONE)
    support.assert_same_weights(home / "run/model.ckpt-10", run / "model.ckpt-10")


@pytest.mark.parametrize(
    "more",
    [
        ["--recompute=yes", "--shard_state=yes", "--checkpoint_format=orbax"],
        thorough([]),
        thorough(["--rewrites=no"]),
    ],
)
def test_it_has_pefts_losses_on_a_mesh_with_microbatches(home, tmp_path, more):
    split = [*support.mesh("batch:2,model:2", 4), *bind(f"{support.MICROBATCH} = 64"), *more]
    start = [f"--pretrained={home}/fresh", f"--model_dir={tmp_path}"]
    assert "2 microbatches" in succeed("train", *start, *RECIPE, *split)
    np.testing.assert_allclose(losses(tmp_path), EXPECTED["LoRA losses"], atol=1e-4)
    ours = scores(home, f"--model_dir={tmp_path}")
    np.testing.assert_allclose(ours, EXPECTED["Scores in PEFT"], atol=1e-3)


@pytest.mark.parametrize("kind", ["peft", "huggingface", "bundle"])
def test_an_export_scores_alike(home, tmp_path, kind):
    succeed("export", f"--model_dir={home}/run", f"--format={kind}", f"--export_dir={tmp_path}")
    base = [f"--lora_base={home}/base"] if kind == "peft" else []
    ours = scores(home, f"--pretrained={tmp_path}", *base)
    np.testing.assert_allclose(ours, EXPECTED["Scores in PEFT"], atol=1e-3)
    if kind == "peft":
        found, pefts = (
            {k: v.shape for k, v in safetensors.numpy.load_file(path).items()}
            for path in (f / "adapter_model.safetensors" for f in (tmp_path, DATA / "peft"))
        )
        assert found == pefts
    if kind == "bundle":
        assert "meshrun/lora_rank = 0" in (tmp_path / "operative_config.gin").read_text()


def test_another_base_is_refused(home, tmp_path):
    other = [f"--lora_base={REFERENCE / 't5_1_1'}", f"--input_file={home}/few.tsv", ONE]
    other.append(f"--output_file={tmp_path}/scores.txt")
    assert "trained on other weights" in refuse("score", f"--model_dir={home}/run", *other)
    wrong = peft_folder(tmp_path / "wrong", home / "base", r=5)
    assert "do not fit" in refuse("score", f"--pretrained={wrong}", *other[1:])


def started(home, folder, *flags):
    return support.training_step(f"--model_dir={folder}", *RECIPE, ONE, *flags)


def test_frozen_weights_are_narrow_and_have_no_gradient_or_slot(home, tmp_path):
    flags = [f"--pretrained={home}/base", "--lora_rank=2", "--precision=bfloat16"]
    with started(home, tmp_path, *flags, "--lora_targets=all", "--freeze=encoder") as run:
        variables, gradients = run.training.variables, run.training.footprint.gradients
    frozen = {name: v for name, v in variables.items() if "/lora_" not in name}
    assert {v.dtype for v in frozen.values()} == {"bfloat16"}
    assert frozen.keys() <= set(run.training.weight_names)
    adapters = variables.keys() - frozen.keys()
    assert all(n.startswith("decoder/block") and variables[n].dtype == "float32" for n in adapters)
    assert gradients and all("lora_rank" in gradient.names for gradient in gradients)


def test_new_adapters_learn_with_dropout_and_adafactor_in_bfloat16(home, tmp_path):
    flags = ["--lora_rank=2", "--lora_dropout=0.2", "--optimizer=adafactor", "--precision=bfloat16"]
    start = [f"--pretrained={home}/base", f"--model_dir={tmp_path}", "--lora_targets=wi_.,o"]
    succeed("train", *start, *RECIPE, *flags, ONE, "--learning_rate=0.05")
    found = losses(tmp_path)
    assert found[0] == pytest.approx(EXPECTED["LoRA losses"][0], rel=0.02)
    assert found[-1] < found[0] - 0.5


def test_a_rank_of_zero_merges_and_trains_everything(home, tmp_path):
    with started(home, tmp_path, f"--pretrained={home}/run", "--lora_rank=0") as run:
        name = "encoder/block_000/layer_000/SelfAttention/q"
        first = dict(run.sources.values({name: run.training.variables[name]}))[name]
        assert run.training.trained_count == len(run.training.weights)
    base = support.weights(REFERENCE / "t5_1_1" / "model.ckpt-0")[name]
    stored = support.weights(home / "run/model.ckpt-10")
    change = 3 * stored[f"{name}/lora_a"] @ stored[f"{name}/lora_b"]
    np.testing.assert_allclose(first, base + change, atol=1e-6)


@pytest.mark.parametrize(
    ("start", "flags", "words"),
    [
        ("base", ["--lora_rank=2", "--lora_targets=q,value"], "no such matrix. It has q, k, v, o"),
        ("base", ["--lora_alpha=2"], "no effect without --lora_rank"),
        ("run", ["--lora_rank=2"], "have --lora_rank=4 and --lora_alpha=12"),
        ("run", ["--lora_targets=q"], "adapters for other matrices"),
    ],
)
def test_bad_settings_get_one_message(home, tmp_path, start, flags, words):
    places = [f"--pretrained={home / start}", f"--model_dir={tmp_path}"]
    assert words in refuse("train", *places, *RECIPE, ONE, *flags)


def test_a_directory_holds_adapters_or_whole_models(home, tiny_run, tmp_path):
    run = shutil.copytree(home / "run", tmp_path / "run")
    more = ["--steps=20", ONE]
    assert "holds adapters" in refuse("train", f"--model_dir={run}", "--lora_rank=0", *more)
    whole = shutil.copytree(tiny_run, tmp_path / "whole")
    assert "a whole model" in refuse("train", f"--model_dir={whole}", "--lora_rank=2", *more)
    export = ["--format=peft", f"--export_dir={tmp_path}/out"]
    assert "no LoRA adapters" in refuse("export", f"--model_dir={whole}", *export)
    new = support.tiny(tmp_path / "new")
    assert "Name one with --pretrained" in refuse(*new, "--lora_rank=2", "--steps=1")


@pytest.mark.parametrize("changes", [{"use_dora": True}, {"peft_type": "IA3"}])
def test_other_kinds_of_adapter_are_refused_by_name(home, tmp_path, changes):
    folder = peft_folder(tmp_path / "other", home / "base", **changes)
    message = refuse("score", f"--pretrained={folder}", f"--input_file={home}/few.tsv")
    assert ("use_dora" if "use_dora" in changes else "IA3") in message
