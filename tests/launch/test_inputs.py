"""The rate, its schedule, the steps, weight decay and the seed are inputs of one program."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import support
from support import DATA, PAIRS, ROOT, VOCABULARY, bind, losses, refuse, succeed, tiny

from meshrun.prepare.preparer import Preparer

SWEEP = [
    ["--learning_rate=0.01", "--steps=3"],
    ["--learning_rate=0.003", "--steps=5", "--schedule=cosine", "--warmup_steps=1", "--seed=2"],
    ["--learning_rate=0.03", "--epochs=1", "--weight_decay=0.5"],
]


def test_one_job_serves_a_sweep_and_exports_on_jax_alone(tmp_path):
    python = ROOT / ".venv-run" / "bin" / "python"
    if not python.exists():
        pytest.skip("run tools/run_only/install")
    variables = support.environment(MESHRUN_CACHE_DIR=str(tmp_path / "cache"))

    def on_jax_alone(*arguments):
        command = [python, "-m", "meshrun", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return {path.name for path in (tmp_path / "cache" / "compiled").glob("*-cache")}

    base = support.tiny_huggingface_model(tmp_path / "base")
    run = [f"--pretrained={base}", f"--train_file={PAIRS}", "--lora_rank=2", "--log_every=1"]
    run += ["--input_sequence_length=32", "--target_sequence_length=24", "--cpu_devices=1"]
    succeed("prepare", tmp_path / "job", *run, "--steps=2")
    compiled = []
    for number, flags in enumerate(SWEEP):
        compiled.append(on_jax_alone("train", "--job=job", f"--model_dir=job{number}", *flags))
        ordinary = tmp_path / f"ordinary{number}"
        succeed("train", *run, *flags, f"--model_dir={ordinary}")
        assert list(losses(tmp_path / f"job{number}")) == list(losses(ordinary))
        last = f"model.ckpt-{len(losses(ordinary))}"
        support.assert_same_weights(tmp_path / f"job{number}" / last, ordinary / last)
    assert compiled[0] == compiled[2] and any("jit_call" in name for name in compiled[0])
    runs = [losses(tmp_path / f"job{number}") for number in range(3)]
    assert len({run[2] for run in runs}) == len(set(map(len, runs))) == 3

    for kind in ("huggingface", "peft"):
        there, here = tmp_path / "there" / kind, tmp_path / "here" / kind
        on_jax_alone("export", "--model_dir=job2", f"--format={kind}", f"--export_dir={there}")
        succeed("export", f"--model_dir={ordinary}", f"--format={kind}", f"--export_dir={here}")
        assert files_in(there) == files_in(here)
    message = refuse(
        "export", f"--job={tmp_path}/job", f"--model_dir={ordinary}", f"--export_dir={tmp_path}/s"
    )
    assert "cannot export as saved_model" in message


def test_a_resume_keeps_the_inputs_that_its_run_gave_to_the_job(tmp_path):
    job, flags = tmp_path / "job", ["--learning_rate=0.25", "--seed=3", "--weight_decay=0.5"]
    succeed("prepare", job, *tiny("")[2:], "--steps=9", "--learning_rate=0.5", "--log_every=1")

    def train(folder, *more):
        return succeed("train", f"--job={job}", f"--model_dir={tmp_path / folder}", *more)

    train("whole", *flags, "--steps=4")
    train("parts", *flags, "--steps=2")
    assert "Nothing to do" in train("parts")
    assert "own --learning_rate=0.25 --weight_decay=0.5 --seed=3." in train("parts", "--steps=3")
    train("parts", "--steps=4")
    assert list(losses(tmp_path / "parts")) == list(losses(tmp_path / "whole"))
    train("parts", "--steps=5", "--learning_rate=0.125")
    train("parts", "--steps=6")
    rates = [record["learning_rate"] for record in support.metrics(tmp_path / "parts")]
    assert rates == [0.25] * 4 + [0.125] * 2

    # A job that is prepared for this directory has its say.
    again = [*tiny(tmp_path / "parts")[1:], "--steps=7", "--learning_rate=0.0625", "--log_every=1"]
    succeed("prepare", job, *again)
    assert "Keeping this run's" not in train("parts")
    assert support.metrics(tmp_path / "parts")[-1]["learning_rate"] == 0.0625


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def rates(tmp_path, monkeypatch):
    """Trains, and returns the logged rates and what had to be prepared or built."""
    shutil.copy(PAIRS, tmp_path / "new.tsv")  # So that no other test has cached this job.
    made = []
    for name in ("prepare", "program"):
        method = getattr(Preparer, name)
        monkeypatch.setattr(Preparer, name, lambda *a, n=name, m=method: made.append(n) or m(*a))

    def train(folder, *flags):
        made.clear()
        succeed(*tiny(tmp_path / folder, tmp_path / "new.tsv"), "--log_every=1", *flags)
        return [record["learning_rate"] for record in support.metrics(tmp_path / folder)], made

    return train


def test_a_relaunch_with_other_inputs_prepares_nothing_and_saves_them(rates, tmp_path):
    assert rates("a", "--steps=2", "--learning_rate=0.5") == ([0.5] * 2, ["prepare", "program"])
    assert rates("b", "--steps=3", "--learning_rate=0.25") == ([0.25] * 3, [])
    assert rates("b", "--steps=4", "--learning_rate=0.125") == ([0.25] * 3 + [0.125], [])
    record = json.loads((tmp_path / "b" / "model.ckpt-4.meshrun.json").read_text())
    assert record["settings"]["optimizer"]["learning_rate"] == 0.125 and record["last_step"] == 4
    config = (tmp_path / "b" / "operative_config.gin").read_text()
    assert "run.learning_rate_schedule = 0.125\n" in config and "run.train_steps = 4\n" in config


def test_a_bad_rate_does_not_get_a_good_ones_cached_job(rates, tmp_path):
    rates("a", "--steps=1", *bind("run.learning_rate_schedule = 0.5"))
    again = [*tiny(tmp_path / "b", tmp_path / "new.tsv"), "--log_every=1", "--steps=1"]
    assert "must be at least 0" in refuse(*again, *bind("run.learning_rate_schedule = -0.5"))


def test_gins_own_schedule_follows_the_steps(rates):
    noam = bind(
        "run.learning_rate_schedule = @learning_rate_schedule_noam",
        "learning_rate_schedule_noam.linear_decay_fraction = 1.0",
    )
    np.testing.assert_allclose(rates("a", "--steps=2", *noam)[0], [0.01, 0.005], rtol=1e-6)
    found, made = rates("b", "--steps=4", *noam)
    np.testing.assert_allclose(found, [0.01, 0.0075, 0.005, 0.0025], rtol=1e-6)
    assert not made


def test_a_schedule_that_needs_the_steps_in_python_is_built_again_for_others(rates):
    slanted = bind(
        "run.learning_rate_schedule = @slanted_triangular", "slanted_triangular.cut_fraction = 0.5"
    )
    assert np.argmax(rates("a", "--steps=2", *slanted)[0]) == 1
    found, made = rates("b", "--steps=4", *slanted)
    assert np.argmax(found) == 2 and made == ["prepare", "program"]


def test_a_job_of_the_last_release_resumes_predicts_and_refuses_another_rate(tmp_path, monkeypatch):
    monkeypatch.setattr("meshrun.libraries.versions.can_prepare", lambda: False)
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(DATA / "formats" / "job_3.tar.xz", tmp_path, filter="data")
    shutil.copy(PAIRS, tmp_path)
    shutil.copy(VOCABULARY, tmp_path / "begun")
    expected = np.loadtxt("losses.txt")
    assert "3 to 6, resuming" in succeed("train", "--job=job", "--model_dir=begun")
    np.testing.assert_allclose(losses("begun"), expected[3:], rtol=1e-6)
    succeed("train", "--job=job", "--model_dir=new")
    np.testing.assert_allclose(losses("new"), expected, rtol=1e-6)
    succeed("predict", "--model_dir=new", "--input_file=inputs.txt", "--output_file=out.txt")
    assert support.lines("out.txt") == support.lines("predictions.txt")
    message = refuse("train", "--job=job", "--model_dir=other", "--learning_rate=0.1")
    assert "--learning_rate is settled" in message


def test_a_job_of_the_last_release_searches_with_beams_as_it_did(tmp_path, monkeypatch):
    monkeypatch.setattr("meshrun.libraries.versions.can_prepare", lambda: False)
    shutil.unpack_archive(DATA / "formats" / "job_3_beams.tar.xz", tmp_path, filter="data")
    model = [f"--job={tmp_path / 'job'}", f"--pretrained={support.REFERENCE / 't5_1_0'}"]
    files = [
        f"--input_file={support.REFERENCE / 'hard_inputs.txt'}",
        f"--output_file={tmp_path}/out",
    ]
    assert "4 beams" in succeed("predict", *model, *files, support.ORIGINALS_LIMIT)
    assert support.lines(tmp_path / "out") == support.lines(tmp_path / "predictions.txt")
