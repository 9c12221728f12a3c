"""A run that an earlier release left unfinished ends as that release would have ended it."""

import shutil

import numpy as np
import pytest
import support
from support import DATA, PAIRS, REFERENCE, VOCABULARY, bind, losses, succeed, tiny

SIX_STEPS = ["--steps=6", "--log_every=1", *bind("run.save_checkpoints_steps = 3")]


def left_by_a_release(name, folder):
    shutil.copytree(DATA / "formats" / "mid_run" / name, folder)
    shutil.copy(VOCABULARY, folder)
    return np.loadtxt(folder / "next_losses.txt")


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_run_on_pairs(is_bare, tmp_path, monkeypatch):
    expected = left_by_a_release("pairs", tmp_path / "m")
    support.enter_checkout_of_release(tmp_path, monkeypatch)
    bare = ["train", f"--model_dir={tmp_path}/m", "--cpu_devices=1"]
    out = succeed(*bare) if is_bare else succeed(*tiny(tmp_path / "m"), *SIX_STEPS)
    assert "3 to 6, resuming" in out and "starts over" not in out
    np.testing.assert_allclose(losses(tmp_path / "m"), expected, rtol=1e-6)


def test_a_fine_tuning_run_keeps_the_lengths_and_the_optimizer_that_it_inherited(
    tmp_path, monkeypatch
):
    expected = left_by_a_release("fine_tuned", tmp_path / "m")
    left_by_a_release("pairs", tmp_path / "runs" / "pairs")
    monkeypatch.chdir(tmp_path)
    data = f"--train_file={REFERENCE / 'validation.tsv'}"
    out = succeed(
        "train", "--pretrained=runs/pairs", "--model_dir=m", data, "--cpu_devices=1", *SIX_STEPS
    )
    assert "9 to 12, resuming" in out and "(inputs 32, targets 24)" in out
    np.testing.assert_allclose(losses(tmp_path / "m"), expected, rtol=1e-6)


def test_span_corruption_keeps_its_long_targets_and_its_noise(tmp_path):
    expected = left_by_a_release("span_corruption", tmp_path / "m")
    lines = (DATA / "tiny.gin").read_text().splitlines()
    (tmp_path / "a.gin").write_text("\n".join(line for line in lines if "length" not in line))
    arguments = [a for a in tiny(tmp_path / "m", REFERENCE / "targets.txt") if "tiny.gin" not in a]
    shapes = ["--input_sequence_length=32", "--batch_size=2", "--objective=span_corruption"]
    out = succeed(*arguments, f"--gin_file={tmp_path}/a.gin", *shapes, *SIX_STEPS)
    assert "(inputs 32, targets 512)" in out and "starts over" not in out
    np.testing.assert_allclose(losses(tmp_path / "m"), expected, rtol=1e-6)


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_run_with_round_fitted_lengths_keeps_them_and_its_packing(is_bare, tmp_path, monkeypatch):
    expected = left_by_a_release("fitted", tmp_path / "m")
    support.enter_checkout_of_release(tmp_path, monkeypatch)
    model = [f"--gin_file={DATA}/tiny_without_shapes.gin", f"--train_file={PAIRS}", *SIX_STEPS]
    out = succeed(
        "train", f"--model_dir={tmp_path}/m", "--cpu_devices=1", *([] if is_bare else model)
    )
    assert "(inputs 32, targets 32)" in out and "starts over" not in out
    np.testing.assert_allclose(losses(tmp_path / "m"), expected, rtol=1e-6)


def test_a_seed_still_gives_the_same_run_from_its_first_step(tmp_path):
    succeed(*tiny(tmp_path, PAIRS), *SIX_STEPS)
    expected = np.loadtxt(DATA / "formats" / "mid_run" / "pairs" / "next_losses.txt")
    np.testing.assert_allclose(losses(tmp_path)[3:], expected, rtol=1e-5)
