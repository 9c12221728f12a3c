"""Kills, damage, full disks, divergence and rivals: none may cost work or change a result."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time

import gin
import pytest
import support
from support import DATA, PAIRS, assert_same_weights, bind, refuse, run, succeed, tiny

from meshrun.checkpoints import lease, lock, stores
from meshrun.checkpoints.directory import FORMAT_VERSION, ModelDirectory
from meshrun.checkpoints.formats import bundle
from meshrun.data.batches.file_data import FileData
from meshrun.errors import UsageError
from meshrun.io import storage
from meshrun.libraries.compat import tf
from meshrun.runtime.xla.programs import TrainStep

EVERY_STEP = bind("run.save_checkpoints_steps = 1")


def steps_of(folder):
    return stores.steps_in(str(folder))


@pytest.mark.parametrize(
    "flags", [["--kills=3", "--runs", "orbax:1"], support.thorough(["--kills=12"])]
)
def test_kills_do_not_change_the_result(flags):
    command = [sys.executable, support.ROOT / "tools" / "checks" / "inject_faults.py", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "ends bit for bit" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_saves_at_the_next_step(number, code, tiny_run, tmp_path, monkeypatch):
    call = TrainStep.__call__

    def signalled(step, state, batch, done, seed):
        if done == 1:
            os.kill(os.getpid(), number)
        return call(step, state, batch, done, seed)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread can handle signals")
    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "__call__", signalled)
        result = run(*tiny(tmp_path), "--steps=4")
    assert (result.code, steps_of(tmp_path)) == (code, [2]) and "after saving step 2" in result.err
    succeed(*tiny(tmp_path), "--steps=4")
    assert_same_weights(tmp_path / "model.ckpt-4", tiny_run / "model.ckpt-4")


def flip_a_byte(content):
    return content[:-99] + bytes([content[-99] ^ 1]) + content[-98:]


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("data-*", lambda c: c[: len(c) // 2]),
        ("data-*", flip_a_byte),
        ("index", lambda c: c[:50]),
    ],
)
def test_a_damaged_newest_checkpoint_is_reported_kept_and_passed_over(
    suffix, damage, tiny_run, tmp_path
):
    succeed(*tiny(tmp_path), "--steps=3", *EVERY_STEP)
    (path,) = tmp_path.glob(f"model.ckpt-3.{suffix}")
    path.write_bytes(damaged := damage(path.read_bytes()))
    out = succeed(*tiny(tmp_path), "--steps=4", *EVERY_STEP, *bind("run.keep_checkpoint_max = 1"))
    assert "It is kept, and passed over" in out and "2 to 4, resuming" in out
    assert [kept.read_bytes() for kept in tmp_path.glob(f"damaged/*/{path.name}")] == [damaged]
    assert_same_weights(tmp_path / "model.ckpt-4", tiny_run / "model.ckpt-4")


def test_with_no_whole_checkpoint_it_does_not_start_over(tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run, tmp_path / "model")
    next(folder.glob("*.data-*")).unlink()
    assert "No earlier one is whole" in refuse(*tiny(folder), "--steps=9")


def test_a_failing_write_leaves_earlier_checkpoints_whole(tiny_run, tmp_path):
    """The system refuses to let any file grow to a checkpoint's size, as a full disk would."""
    from meshrun.errors import MeshrunError

    folder = shutil.copytree(tiny_run, tmp_path / "model")
    arrays = support.weights(folder / "model.ckpt-4")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, before[1]))
    try:
        with pytest.raises(MeshrunError) as failure:
            ModelDirectory(str(folder)).save_bundle(5, arrays, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "model.ckpt-5 (earlier ones are whole)" in str(failure.value)
    assert sorted(os.listdir(folder)) == sorted(os.listdir(tiny_run))


def test_a_save_that_fails_in_the_background_stops_the_run(tmp_path, monkeypatch):
    write = bundle.write

    def full_from_step_3(prefix, arrays):
        if arrays["global_step"] >= 3:
            raise OSError("No space left on device")
        write(prefix, arrays)

    monkeypatch.setattr(bundle, "write", full_from_step_3)
    result = run(*tiny(tmp_path), "--steps=50", *EVERY_STEP, *bind("run.keep_checkpoint_max = 1"))
    assert (result.code, steps_of(tmp_path)) == (1, [2]) and "No space left on device" in result.err


def test_an_unwritable_directory_is_found_before_compiling(tmp_path):
    (tmp_path / "file").touch()
    assert "Cannot write" in refuse(*tiny(tmp_path / "file" / "model"), "--steps=1", code=2)


def test_training_goes_on_during_a_save(tmp_path, monkeypatch):
    write, call, later_step = bundle.write, TrainStep.__call__, threading.Event()

    def step(self, state, batch, done, seed):
        if done == 3:
            later_step.set()
        return call(self, state, batch, done, seed)

    monkeypatch.setattr(TrainStep, "__call__", step)
    monkeypatch.setattr(
        bundle, "write", lambda *a: write(*a) if later_step.wait(60) else pytest.fail("blocked")
    )
    succeed(*tiny(tmp_path), "--steps=4", *bind("run.save_checkpoints_steps = 2"))
    assert steps_of(tmp_path) == [2, 4]


@gin.configurable
def blows_up(step, total_train_steps):
    return tf.where(step == 2, 3e38, 0.01)


def test_divergence_never_reaches_a_checkpoint(tmp_path):
    schedule = bind("run.learning_rate_schedule = @blows_up")
    result = run(
        *tiny(tmp_path / "a"), "--steps=9", *schedule, *bind("run.save_checkpoints_steps = 2")
    )
    assert (result.code, steps_of(tmp_path / "a")) == (
        1,
        [2],
    ) and "is not finite at step 4" in result.err
    result = run(*tiny(tmp_path / "b"), "--steps=3", *schedule)  # The last update itself overflows.
    assert (result.code, steps_of(tmp_path / "b")) == (
        1,
        [],
    ) and "is not finite at step 3" in result.err


def test_a_second_trainer_is_refused_and_a_dead_one_is_not_in_the_way(tmp_path):
    with lock.exclusive(str(tmp_path)):
        assert f"Another run (process {os.getpid()}" in refuse(*tiny(tmp_path), "--steps=1")
    assert (tmp_path / lock.LOCK_FILE).exists()
    succeed(*tiny(tmp_path), "--steps=1")


def test_the_same_without_file_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.2)
    monkeypatch.setattr(lock, "_take_file_lock", lambda *_: None)
    folder = str(tmp_path)
    with (
        lock.exclusive(folder),
        pytest.raises(UsageError, match="Another run"),
        lock.exclusive(folder),
    ):
        pass
    storage.write(f"{folder}/{lease.FOLDER}/7", '["a dead process", "0", "0"]')
    with lock.exclusive(folder):
        assert storage.names_in(f"{folder}/{lease.FOLDER}") == ["8"]


@pytest.mark.parametrize(
    ("binding", "difference"),
    [
        ("d_ff = 64", "d_ff: 32 -> 64"),
        ("DenseReluDense.activation = 'tanh'", "DenseReluDense.activation: unbound -> 'tanh'"),
    ],
)
def test_a_changed_model_is_refused_with_the_difference(binding, difference, tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run, tmp_path / "model")
    assert difference in refuse(*tiny(folder), "--steps=5", *bind(binding))
    assert (folder / "operative_config.gin").read_text() == (
        tiny_run / "operative_config.gin"
    ).read_text()


def test_other_changes_are_listed(tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run, tmp_path / "model")
    out = succeed(*tiny(folder), "--steps=5", "--log_every=1", "--learning_rate=0.5")
    assert (
        "Changed since the last run: run.learning_rate_schedule: "
        "0.03 -> 0.5, run.train_steps: 4 -> 5." in out
    )


def test_the_watchdog_names_a_stalled_input(tmp_path, monkeypatch):
    batches = FileData.batches

    def slow(*arguments):
        time.sleep(0.5)
        yield from batches(*arguments)

    assert "waiting" not in run(*tiny(tmp_path / "a"), "--steps=1").err
    monkeypatch.setattr(FileData, "batches", slow)
    assert "so far for: input" in run(*tiny(tmp_path / "b"), "--steps=1", "--stall_seconds=0.1").err


def test_the_originals_directory_resumes_and_keeps_its_checkpoints(tmp_path):
    folder = support.copy_of("t5_1_0", tmp_path)
    (folder / "checkpoint").unlink()
    out = succeed(
        *support.toy("t5_1_0", folder, steps=1203),
        *EVERY_STEP,
        *bind("run.keep_checkpoint_max = 1"),
    )
    assert "1,200 to 1,203, resuming" in out and steps_of(folder) == [0, 1200, 1203]
    theirs = (support.REFERENCE / "t5_1_0" / "operative_config.gin").read_text()
    assert (folder / "operative_config.original.gin").read_text() == theirs


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_directory_of_each_format_version_opens(version, tmp_path, monkeypatch):
    """Each was written with --steps=2, and holds the loss that its third step then had."""
    support.enter_checkout_of_release(tmp_path, monkeypatch)  # Format 3 names its base from there.
    folder = shutil.copytree(DATA / "formats" / str(version), tmp_path / "model")
    out = succeed(
        "train", f"--model_dir={folder}", f"--train_file={PAIRS}", "--steps=3", "--cpu_devices=1"
    )
    stored = "12 variables and 36" if version == 3 else "26 variables and 26"
    assert f"{stored} optimizer slots from" in out and "starts over" not in out
    assert support.losses(folder)[-1] == pytest.approx(
        float((folder / "next_loss.txt").read_text()), rel=1e-5
    )
