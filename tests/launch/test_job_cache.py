"""An ordinary launch reuses a job only while all that it was made from is the same."""

import dataclasses
import shutil
import subprocess
import sys

import pytest
import support
from support import DATA, PAIRS, REFERENCE, VOCABULARY, bind, succeed

from meshrun.libraries import versions
from meshrun.prepare.preparer import Preparer
from meshrun.runtime.devices import runtime
from meshrun.training import trainer

# The command, which notes the slow libraries that it has by its first step and by its end.
_WATCHED = """
import atexit, os, sys
from meshrun.io import console
from meshrun.cli import huge_pages, main
from meshrun.runtime.devices import hardware

def tell(when):
    print(when, sorted({"tensorflow", "jax"} & set(sys.modules)), file=sys.stderr)

show = console.show
console.show = lambda text: [show(text), text.startswith("Placement") and tell("first step")]
huge_pages.restart_with_them = lambda: None
hardware.inspect_host = lambda: hardware.Host(gpus=1)

def note_child(event, call):
    if event == "subprocess.Popen" and "meshrun.launch.child" in call[1]:
        hidden = call[3]["CUDA_VISIBLE_DEVICES"]
        print("child", call[3]["JAX_PLATFORMS"], repr(hidden), file=sys.stderr)

sys.addaudithook(note_child)
atexit.register(tell, "end")
sys.exit(main.launch())
"""


def watched(*arguments):
    command = [sys.executable, "-c", _WATCHED, *map(str, arguments)]
    return subprocess.run(command, env=support.environment(), capture_output=True, text=True)


def test_tensorflow_stays_out_of_the_process_until_a_bundle_is_saved(tmp_path):
    shutil.copy(PAIRS, tmp_path / "new.tsv")  # So that no other test has cached this job.
    flags = ["--steps=2", f"--eval_file={REFERENCE / 'validation.tsv'}", "--eval_every=2"]
    cold = watched(*support.tiny(tmp_path / "a", tmp_path / "new.tsv"), *flags)
    assert cold.stderr.splitlines()[:2] == ["child cpu ''", "first step ['jax']"], cold.stderr
    second = watched(*support.tiny(tmp_path / "b", tmp_path / "new.tsv"), *flags)
    assert second.stderr.splitlines() == ["first step ['jax']", "end ['jax', 'tensorflow']"]
    assert list(support.losses(tmp_path / "a")) == list(support.losses(tmp_path / "b"))
    resumed = watched(*support.tiny(tmp_path / "a", tmp_path / "new.tsv"), *flags)
    assert "Nothing to do" in resumed.stdout and resumed.stderr == "end ['jax']\n"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("--stepz=3", "no flag --stepz"),
        ("--log_every=0", "log_every must be at least 1"),
        ("--train_file=absent.tsv", "No file matches absent.tsv"),
        ("--eval_file=absent.tsv", "No file matches absent.tsv"),
        ("--gin_file=absent.gin", "was not found"),
        ("--vocabulary=absent.model", "does not exist"),
        ("--pretrained=./absent", "no checkpoint at ./absent"),
        ("--input_column=nope", "has no column 'nope'"),
    ],
)
def test_a_mistake_is_reported_before_any_slow_import(mistake, message, tmp_path):
    error, imported = watched(
        *support.tiny(tmp_path / "m"), "--steps=1", mistake
    ).stderr.splitlines()
    assert message in error and imported == "end []"


def test_a_mistake_that_only_the_child_can_find_is_one_message(tmp_path):
    done = watched(*support.tiny(tmp_path / "m"), *bind("run.train_step = 3"))
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 3
    assert "Did you mean run.train_steps?" in done.stderr


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Returns whether the launch prepared its job anew, and that job. Nothing is trained."""
    monkeypatch.chdir(tmp_path)
    for source in (PAIRS, VOCABULARY, DATA / "tiny.gin"):
        shutil.copy(source, tmp_path)
    (tmp_path / "prefix").mkdir()
    (tmp_path / "prefix" / "included.gin").write_text("dropout_rate = 0.1\n")
    (tmp_path / "outer.gin").write_text("include 'tiny.gin'\ninclude 'included.gin'\n")
    prepared, jobs, prepare = [], [], Preparer.prepare
    monkeypatch.setattr(Preparer, "prepare", lambda *call: prepared.append(1) or prepare(*call))
    monkeypatch.setattr(trainer, "train", lambda run, *_: jobs.append(run.job))

    def run(*more):
        prepared.clear()
        files = ["--gin_file=outer.gin", "--gin_location_prefix=prefix", "--train_file=*.tsv"]
        usual = ["--vocabulary=spiece.model", "--model_dir=m", "--cpu_devices=1", "--epochs=1"]
        out = succeed("train", *files, *usual, *more)
        return bool(prepared), jobs[-1], out

    return run


def append(path, text):
    path.write_bytes(path.read_bytes() + text)


def other_device(monkeypatch):
    as_target = runtime.Devices.as_target
    monkeypatch.setattr(
        runtime.Devices,
        "as_target",
        lambda self: dataclasses.replace(as_target(self), memory=10**9),
    )


CHANGES = {
    "a gin file": lambda f, _: append(f / "outer.gin", b"d_ff = 64\n"),
    "an included file": lambda f, _: append(f / "prefix" / "included.gin", b"d_ff = 64\n"),
    "a file that now hides it": lambda f, _: (f / "included.gin").write_text("d_ff = 64\n"),
    "the data": lambda f, _: append(f / "train.tsv", b"a\tb\n" * 500),
    "a file that now matches": lambda f, _: shutil.copy(PAIRS, f / "more.tsv"),
    "the vocabulary": lambda f, _: shutil.copy(support.ROOT / "meshrun/demo/spiece.model", f),
    "the device": lambda _, patch: other_device(patch),
}


@pytest.mark.parametrize("what", CHANGES)
def test_a_change_never_gets_a_stale_job(what, launch, tmp_path, monkeypatch):
    was_prepared, job, _ = launch()
    assert was_prepared and launch()[:2] == (False, job)
    CHANGES[what](tmp_path, monkeypatch)
    was_prepared, changed, _ = launch()
    assert was_prepared and changed != job


def test_flags_and_versions_are_in_the_key_and_notes_are_said_again(launch, monkeypatch):
    unread = bind("num_layer = 2")
    assert launch(*unread)[0] and launch(*unread, "--max_grad_norm=1")[0]
    was_prepared, _, out = launch(*unread, "--model_dir=other")
    assert not was_prepared and "num_layer (--gin_param) has no effect" in out
    monkeypatch.setattr(versions, "code_digest", lambda: "another release")
    assert launch(*unread)[0]


def test_the_users_own_python_is_never_taken_from_the_cache(launch):
    assert launch("--module_import=toy_task")[0] and launch("--module_import=toy_task")[0]


def test_a_newer_pretrained_checkpoint_is_noticed(launch, tiny_run, tmp_path):
    start = shutil.copytree(REFERENCE / "t5_1_0", tmp_path / "start")
    (start / "model.ckpt-1200.index").rename(tmp_path / "later")
    assert launch("--pretrained=start")[1].training.first_step == 0
    (tmp_path / "later").rename(start / "model.ckpt-1200.index")
    assert launch("--pretrained=start")[1].training.first_step == 1200
