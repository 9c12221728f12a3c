"""No failure, and no power cut, costs more than a few minutes."""

import errno
import json
import os
import shutil
import tracemalloc
import types

import jax
import numpy as np
import pytest
import support
from fsspec.implementations.local import LocalFileSystem
from support import PAIRS, assert_same_weights, bind, refuse, run, succeed, tiny

from meshrun.checkpoints import lease, lock, stores
from meshrun.checkpoints.retention import Retention
from meshrun.cluster import hosts
from meshrun.data.batches.file_data import FileData
from meshrun.errors import MeshrunError, UsageError
from meshrun.io import storage
from meshrun.runtime.xla import device_mesh
from meshrun.runtime.xla.programs import TrainStep
from meshrun.training import memory, save_clock
from meshrun.training.validation import Validation

EVERY_STEP = bind("run.save_checkpoints_steps = 1")


def steps_of(folder):
    return stores.steps_in(str(folder))


def test_saves_by_time_keep_only_the_newest_and_displace_no_other(tmp_path, monkeypatch):
    call, clock, seen = TrainStep.__call__, types.SimpleNamespace(monotonic=lambda: 0.0), {}

    def sixteen_minutes(step, state, batch, done, seed):
        clock.monotonic = lambda: 960.0 * (done + 1)
        return call(step, state, batch, done, seed)

    def noting(retention, newest, spare):
        prune(retention, newest, spare)
        seen[newest] = steps_of(retention._directory.path)

    prune = Retention.prune
    monkeypatch.setattr(Retention, "prune", noting)
    monkeypatch.setattr(save_clock, "time", clock)
    monkeypatch.setattr(TrainStep, "__call__", sixteen_minutes)
    flags = ["--steps=10", *bind("run.save_checkpoints_steps = 5", "run.keep_checkpoint_max = 1")]
    succeed(*tiny(tmp_path / "on"), *flags)
    assert seen == {2: [2], 4: [4], 5: [5], 7: [5, 7], 9: [5, 9], 10: [10]}
    seen.clear()
    succeed(*tiny(tmp_path / "off"), *flags, "--save_every_minutes=0")
    assert list(seen) == [5, 10]


def test_hosts_go_by_the_first_clock_and_ask_it_rarely(monkeypatch):
    clock, asked, due = types.SimpleNamespace(monotonic=lambda: 0.0), [], []
    monkeypatch.setattr(save_clock, "time", clock)
    monkeypatch.setattr(hosts, "share", lambda: hosts.Share(0, 2))
    monkeypatch.setattr(hosts, "from_first", lambda value: asked.append(value) or value)
    saves = save_clock.SaveClock(30, 0)
    for step in range(1, 4001):  # A second each.
        clock.monotonic = lambda step=step: float(step)
        if saves.is_due(step, lambda: None):
            due.append(step)
            saves.restart()
    assert len(due) == 2 and 1800 <= due[0] <= 1890 and len(asked) < 60


@pytest.mark.parametrize("failure", ["input", "metric", "memory"])
def test_a_sound_state_is_saved_on_the_way_out(failure, tiny_run, tmp_path, monkeypatch):
    batches = FileData.batches

    def two_batches(*arguments):
        yield from (batch for batch, _ in zip(batches(*arguments), range(2), strict=False))
        raise UsageError("The file is gone.")

    def measure(*_):
        raise ZeroDivisionError if failure == "metric" else MemoryError

    with monkeypatch.context() as patch:
        if failure == "input":
            patch.setattr(FileData, "batches", two_batches)
            result = run(*tiny(tmp_path), "--steps=4")
            assert result.code == 2 and "Saved step 2 before stopping" in result.out
        else:
            patch.setattr(Validation, "measure", measure)
            with pytest.raises(ZeroDivisionError if failure == "metric" else MemoryError):
                run(*tiny(tmp_path), "--steps=4", f"--eval_file={PAIRS}", "--eval_every=2")
    assert steps_of(tmp_path) == [2]
    if failure == "input":
        succeed(*tiny(tmp_path), "--steps=4")
        assert steps_of(tmp_path) == [4]
        assert_same_weights(tmp_path / "model.ckpt-4", tiny_run / "model.ckpt-4")


def test_a_state_that_a_failed_step_took_is_not_saved(tmp_path, monkeypatch):
    call = TrainStep.__call__

    def fails_at_3(step, state, batch, done, seed):
        result = call(step, state, batch, done, seed)
        if done == 2:
            raise MeshrunError("The device is gone.")
        return result

    monkeypatch.setattr(TrainStep, "__call__", fails_at_3)
    result = run(*tiny(tmp_path), "--steps=4")
    assert "The device is gone" in result.err and "Step 2 could not be saved" in result.out
    assert steps_of(tmp_path) == []


def test_a_file_is_synced_before_it_is_renamed_and_its_folder_after(tmp_path, monkeypatch):
    events, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.readlink(f"/proc/self/fd/{fd}")))
    monkeypatch.setattr(os, "replace", lambda *paths: events.append("rename") or replace(*paths))
    storage.write(str(tmp_path / "small.json"), "{}")
    assert storage.PARTIAL in events[0] and events[1:] == ["rename", str(tmp_path)]


@pytest.mark.parametrize(
    "emptied",
    [
        ["model.ckpt-3.meshrun.json", "meshrun.json", "operative_config.gin", "spiece.model"],
        ["model.ckpt-?.meshrun.json", "vocabulary.json", "run.json", "checkpoint"],
    ],
)
def test_emptied_small_files_cost_no_step(emptied, tiny_run, tmp_path):
    succeed(*tiny(tmp_path), "--steps=3", *EVERY_STEP)
    for path in (path for pattern in emptied for path in tmp_path.glob(pattern)):
        path.write_bytes(b"")
    out = succeed(*tiny(tmp_path), "--steps=4")
    assert "3 to 4, resuming" in out and "The weights are used without it" in out
    assert_same_weights(tmp_path / "model.ckpt-4", tiny_run / "model.ckpt-4")
    assert json.loads((tmp_path / "meshrun.json").read_text())["run"]["first_step"] == 0


@pytest.mark.parametrize("failures", [2, 3])
def test_a_read_error_is_retried_and_is_never_damage(failures, tiny_run, tmp_path, monkeypatch):
    folder, read, left = shutil.copytree(tiny_run, tmp_path / "m"), LocalFileSystem.cat_file, []
    left += range(failures)

    def flaky(system, path, **range_):
        if ".data-" in path and left:
            left.pop()
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(system, path, **range_)

    monkeypatch.setattr(storage, "RETRY_PAUSES", (0, 0))
    monkeypatch.setattr(LocalFileSystem, "cat_file", flaky)
    result = run(*tiny(folder), "--steps=5")
    assert "damaged" not in result.out + result.err and len(support.losses(folder)) >= 4
    assert (result.code, "Input/output error" in result.err) == ((0, False), (2, True))[
        failures - 2
    ]


def test_a_finished_run_with_damaged_weights_is_not_finished(tiny_run, tmp_path):
    succeed(*tiny(tmp_path), "--steps=4", *EVERY_STEP)
    (path,) = tmp_path.glob("model.ckpt-4.data-*")
    path.write_bytes(bytes(path.stat().st_size))
    assert "3 to 4, resuming" in succeed(*tiny(tmp_path), "--steps=4", *EVERY_STEP)
    assert_same_weights(tmp_path / "model.ckpt-4", tiny_run / "model.ckpt-4")


def test_only_abandoned_partial_files_are_swept(tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run, tmp_path / "model")
    (folder / ".partial-old").touch()
    os.utime(folder / ".partial-old", (0, 0))
    with storage.replacing(str(folder / "predictions.txt")) as file:
        succeed(*tiny(folder), "--steps=5")
        file.write(b"kept")
    assert (folder / "predictions.txt").read_text() == "kept"
    assert not list(folder.glob(".partial-*"))


def test_denied_access_is_named_and_not_blamed_on_space(tmp_path, monkeypatch):
    def deny(source, destination, replace=os.replace):
        if not str(destination).startswith(str(tmp_path)):
            return replace(source, destination)
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr(os, "replace", deny)
    message = refuse(*tiny(tmp_path), "--steps=1")
    assert "Permission denied. Check the permissions" in message and "space" not in message


def test_a_trainer_whose_lock_was_deleted_and_taken_stops(tmp_path):
    with lock.exclusive(str(tmp_path)) as check:
        (tmp_path / lock.LOCK_FILE).unlink()
        check(True)
        with lock.exclusive(str(tmp_path)), pytest.raises(lease.TakenOverError):
            check(True)


def test_a_save_leaves_no_second_copy_on_the_host():
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])

    def held_after(copy):
        value = jax.device_put(np.ones(2**20, "f"), jax.NamedSharding(mesh, jax.P("a")))
        tracemalloc.start()
        try:
            result = copy(value)
            return tracemalloc.get_traced_memory()[0] / result.nbytes
        finally:
            tracemalloc.stop()

    assert held_after(device_mesh.copy_to_host) < 1.1
    assert held_after(lambda value: np.array(device_mesh.to_host(value))) > 1.9


@pytest.mark.parametrize("while_compiling", [True, False])
def test_hosts_short_of_memory_replan_together_or_stop(while_compiling, tmp_path, monkeypatch):
    with support.training_step(*tiny(tmp_path), "--steps=1") as started:
        job, step = started.job, started.step
    monkeypatch.setattr(hosts, "share", lambda: hosts.Share(1, 2))
    if while_compiling:  # The other host ran out, and this one did not.
        monkeypatch.setattr(hosts, "gather", lambda own: ["RESOURCE_EXHAUSTED", own])
        with pytest.raises(MemoryError) as failure:
            memory.compile_within(None, step)
        assert memory.shrink_plan(job, failure.value).plan != job.plan
    else:
        with pytest.raises(MeshrunError, match="Host 1 ran out of memory, so all hosts stop"):
            memory.shrink_plan(job, jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED"))
