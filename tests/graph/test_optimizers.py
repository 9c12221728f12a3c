"""AdamW, schedules, clipping, dropout and frozen weights."""

import json
import math
import shutil

import numpy as np
import pytest
import support
from support import DATA, PAIRS, REFERENCE, bind, losses, refuse, succeed, thorough, tiny

from meshrun.settings.sections import Settings
from meshrun.training import schedules

EXPECTED = json.loads((DATA / "peft" / "expected.json").read_text())
RECIPE = [*EXPECTED["flags"], "--optimizer=adamw", "--dropout=0", "--steps=10", "--log_every=1"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return support.tiny_huggingface_model(tmp_path_factory.mktemp("adamw") / "base")


def train(base, folder, *flags):
    data = f"--train_file={PAIRS}"
    return succeed("train", f"--pretrained={base}", f"--model_dir={folder}", data, *flags)


def test_adamw_has_pytorchs_losses_and_resumes_exactly(base, tmp_path):
    saves = bind("run.save_checkpoints_steps = 4")
    out = train(base, tmp_path / "a", *RECIPE, *saves, "--cpu_devices=1")
    np.testing.assert_allclose(losses(tmp_path / "a"), EXPECTED["AdamW losses"], atol=1e-4)
    assert (
        "AdamW at 0.01, 3 steps of warm-up, cosine decay, weight decay 1, gradients clipped to "
        "0.3, label smoothing 0.1; dropout 0" in " ".join(out.split())
    )
    assert "no effect" not in out
    assert all(r["loss"] == r["loss_per_token"] for r in support.metrics(tmp_path / "a"))
    shutil.copytree(
        tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("*ckpt-8*", "*ckpt-10*")
    )
    assert "4 to 10" in succeed("train", f"--model_dir={tmp_path}/b", "--cpu_devices=1")
    support.assert_same_weights(tmp_path / "a/model.ckpt-10", tmp_path / "b/model.ckpt-10")


@pytest.mark.parametrize("more", ["--shard_state=no", thorough("--shard_state=yes")])
def test_adamw_has_them_on_a_mesh_with_microbatches(base, tmp_path, more):
    split = [*support.mesh("batch:2,model:2", 4), *bind(f"{support.MICROBATCH} = 64"), more]
    assert "2 microbatches" in train(base, tmp_path, *RECIPE, *split)
    np.testing.assert_allclose(losses(tmp_path), EXPECTED["AdamW losses"], atol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("without", ["weight_decay", "max_grad_norm", "label_smoothing"])
def test_the_recorded_losses_would_show_a_part_left_out(base, tmp_path, without):
    train(base, tmp_path, *RECIPE, f"--{without}=0", "--cpu_devices=1")
    assert np.abs(losses(tmp_path) - EXPECTED["AdamW losses"]).max() > 1e-3


@pytest.mark.parametrize(
    ("name", "warmup", "factors"),
    [
        ("constant", 2, [0, 0.5, 1, 1, 1, 1]),
        ("linear", 2, [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ("linear", 0, [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
        ("cosine", 2, [0, 0.5, 1, (1 + 0.5**0.5) / 2, 0.5, (1 - 0.5**0.5) / 2]),
        ("rsqrt", 2, [0, 0.5, 1, *(math.sqrt(2 / n) for n in (3, 4, 5))]),
        ("rsqrt", 0, [math.sqrt(1e4 / (1e4 + n)) for n in range(6)]),
    ],
)
def test_a_schedule_counts_from_the_start_of_the_run(name, warmup, factors):
    settings = Settings.of(schedule=name, warmup_steps=warmup).optimizer
    found = [0.1 * schedules.factor(settings, done, 6) for done in range(6)]
    np.testing.assert_allclose(found, 0.1 * np.array(factors), atol=1e-7)


def from_step_1200(folder):
    start = [f"--pretrained={REFERENCE / 't5_1_1'}", f"--vocabulary={support.VOCABULARY}"]
    data = [f"--train_file={PAIRS}", "--batch_size=4", "--steps=4", "--cpu_devices=1"]
    return [*start, f"--model_dir={folder}", *data]


def test_a_warm_up_from_a_checkpoint_with_frozen_parts_and_adafactors_decay(tmp_path):
    flags = ["--warmup_steps=2", "--learning_rate=0.02", "--freeze=encoder", "--freeze=embeddings"]
    succeed("train", *from_step_1200(tmp_path), *flags, "--weight_decay=5", "--log_every=1")
    rates = [record["learning_rate"] for record in support.metrics(tmp_path)]
    np.testing.assert_allclose(rates, [0, 0.01, 0.02, 0.02], rtol=1e-6)
    before = support.weights(REFERENCE / "t5_1_1" / "model.ckpt-1200")
    after = support.weights(tmp_path / "model.ckpt-1204")
    frozen = [name for name in after if name.startswith(("encoder/", "shared/"))]
    assert frozen and not any("slot" in name for name in frozen)
    assert all(np.array_equal(before[name], after[name]) for name in frozen)

    def shrinkage(name):
        return np.linalg.norm(after[name]) / np.linalg.norm(before[name])

    assert shrinkage("decoder/logits/kernel") == pytest.approx(0.95 * 0.9 * 0.9, abs=0.02)
    assert shrinkage("decoder/rms_norm/scale") == pytest.approx(1, abs=0.04)


def prepared(*arguments):
    with support.training_step(*arguments) as started:
        return started.job


def test_a_gin_schedule_keeps_its_meaning_with_a_notice(tmp_path, capsys):
    schedule = bind("run.learning_rate_schedule = @learning_rate_schedule_noam")
    prepared(*from_step_1200(tmp_path), *schedule)
    assert "this run begins at step 1,200" in " ".join(capsys.readouterr().out.split())
    assert "need a peak rate" in refuse(
        "train", *from_step_1200(tmp_path), *schedule, "--warmup_steps=2"
    )


def test_dropout_reaches_layers_that_a_config_gives_numbers(tmp_path):
    (tmp_path / "old.gin").write_text("decoder/DenseReluDense.dropout_rate = 0.3")
    job = prepared(*tiny(tmp_path), f"--gin_file={tmp_path}/old.gin", "--dropout=0.25", "--steps=1")
    assert "\ndropout_rate = 0.25" in job.config_text and "meshrun/dropout" not in job.config_text
    assert "decoder/DenseReluDense.dropout_rate = 0.25" in job.config_text


def test_adamws_slots_are_in_the_plans_memory(tmp_path):
    def state(*flags):
        job = prepared(*tiny(tmp_path), "--steps=1", *flags)
        weights = sum(v.size for v in job.training.weights.values())
        return sum(spec.size for spec in job.training.footprint.state) / weights

    assert state("--optimizer=adamw") == pytest.approx(3, abs=0.01) and state() < 2.01


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--dropout=1"], "dropout must be at most"),
        (["--weight_decay=nan"], "at least 0"),
        (["--adam_beta2=0.9"], "no effect without --optimizer=adamw"),
        (["--freeze=("], "a regular expression"),
        (["--freeze=encodr"], "matches no variable"),
        (["--freeze=."], "leaves nothing to train"),
    ],
)
def test_bad_settings_get_one_message(tmp_path, flags, words):
    assert words in refuse(*tiny(tmp_path), "--steps=1", *flags)


def test_the_model_api_tunes_a_hugging_face_model_at_the_commands_rate(base, tmp_path, monkeypatch):
    from meshrun import mtf_model

    requests = []
    monkeypatch.setattr(mtf_model, "run_mode", lambda _, request: requests.append(request))
    for start in (base, REFERENCE / "t5_1_1"):
        mtf_model.MtfModel(str(tmp_path), None).finetune("toy", 1, start)
    ours, originals = (
        next(a.value for a in r.defaults if a.name == "run.learning_rate_schedule")
        for r in requests
    )
    assert ours == 0.001 and originals.name == "learning_rate_schedule_noam"
