"""A model directory from elsewhere runs no code and harms no file, and neither does training."""

import dataclasses
import json
import shutil
import sys

import pytest
import support
from support import PAIRS, REFERENCE, refuse, succeed, tiny

from meshrun.job import job_files

ONE = "--cpu_devices=1"


@pytest.fixture
def downloaded(tiny_run, tmp_path, monkeypatch):
    """It is the working folder, and brings a module that leaves a file when it is imported."""
    folder = shutil.copytree(tiny_run, tmp_path / "downloaded")
    (folder / "brought_along.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    yield folder
    sys.modules.pop("brought_along", None)


def add_to_config(folder, text):
    with (folder / "operative_config.gin").open("a") as config:
        config.write(f"\n{text}\n")


def export(tmp_path, *flags):
    return ["export", "--format=bundle", f"--export_dir={tmp_path}/out", *flags]


@pytest.mark.parametrize("text", ["import brought_along", "include 'more.gin'"])
def test_a_saved_config_imports_a_module_only_when_asked_to(text, downloaded, tmp_path):
    (downloaded / "more.gin").write_text("import brought_along")
    add_to_config(downloaded, text)
    for arguments in (
        ["predict", "--model_dir=.", f"--input_file={PAIRS}", f"--output_file={tmp_path}/o", ONE],
        export(tmp_path, "--pretrained=."),
        ["train", "--model_dir=.", "--steps=5", ONE],
        ["--gin_file=operative_config.gin", f"--model_dir={tmp_path}/new", ONE],
    ):
        assert refuse(*arguments).endswith("add --module_import=brought_along.")
    # This reads the saved config only to compare the model with it.
    with support.training_step(*tiny("."), "--steps=5"):
        assert not (tmp_path / "ran").exists()
    succeed(*export(tmp_path, "--model_dir=.", "--module_import=brought_along"))
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("module", ["meshrun.tpu.__main__", "t5.scripts.parse_tb"])
def test_the_libraries_scripts_are_not_imported(module, downloaded, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, module, raising=False)
    add_to_config(downloaded, f"import {module}")
    assert f"imports {module}," in refuse(*export(tmp_path, "--model_dir=."))


def test_an_absent_module_is_skipped_and_the_folder_stays_off_the_path(downloaded, tmp_path):
    add_to_config(downloaded, "import their_tasks")
    assert "import their_tasks" in succeed(*export(tmp_path, "--model_dir=."))
    assert str(downloaded) not in sys.path


@pytest.mark.parametrize(
    "use", ["run.vocabulary = @save_scores()", "run.predict_fn = @save_scores"]
)
def test_a_saved_config_calls_no_function_that_writes(use, downloaded, tmp_path):
    arguments = f"save_scores.scores_filename = '{tmp_path}/written'\nsave_scores.results = []"
    add_to_config(downloaded, f"{use}\n{arguments}\nsave_scores.vocabulary = None")
    assert "to @save_scores, which reads or writes" in refuse(*export(tmp_path, "--model_dir=."))
    assert not list(tmp_path.glob("written*"))


def test_a_saved_config_names_no_output_and_no_other_weights(downloaded, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    add_to_config(downloaded, f"tpu_estimator_model_fn.model_info_file = '{tmp_path}/notes.txt'")
    add_to_config(downloaded, f"infer_model.checkpoint_paths = ['{REFERENCE}/t5_1_0/model.ckpt-0']")
    assert "Exported step 4 " in succeed(*export(tmp_path, "--model_dir=."))
    succeed("train", "--model_dir=.", "--steps=5", ONE)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_jobs_config_is_held_to_the_same_rules(downloaded, tmp_path):
    succeed("prepare", tmp_path / "job", *tiny("")[2:], "--steps=4")
    job = job_files.load(str(tmp_path / "job"))
    # Without its programs, the job's config must be opened to build them.
    config = f"import brought_along\n{job.config_text}"
    job_files.save(
        dataclasses.replace(job, config_text=config, programs=(), is_cacheable=False),
        str(tmp_path / "job"),
    )
    train = ["train", f"--job={tmp_path}/job", f"--model_dir={tmp_path}/m"]
    assert refuse(*train).endswith("add --module_import=brought_along.")
    assert not (tmp_path / "ran").exists()
    assert "Finished" in succeed(*train, "--module_import=brought_along")


def test_a_vocabularys_name_stays_inside_its_folder(downloaded, tmp_path):
    (downloaded / "spiece.model").rename(tmp_path / "spiece.model")
    entry = {"file": "../spiece.model", "extra_ids": 100}
    (downloaded / "vocabulary.json").write_text(json.dumps({"inputs": entry, "targets": entry}))
    assert "not a file of its folder" in refuse(*export(tmp_path, "--model_dir=."))


def test_training_writes_through_no_link(downloaded, tmp_path):
    shutil.rmtree(downloaded / "commands")
    (tmp_path / "mine").mkdir()
    (downloaded / "commands").symlink_to(tmp_path / "mine")
    assert "symbolic link" in refuse(*tiny("."), "--steps=5")
    assert not list((tmp_path / "mine").iterdir())


def test_a_hugging_face_folder_as_its_own_directory_loses_nothing(tiny_run, tmp_path):
    folder = tmp_path / "model"
    succeed("export", f"--model_dir={tiny_run}", "--format=huggingface", f"--export_dir={folder}")
    (folder / "metrics.jsonl").write_text('{"step": 100, "loss": 1.5}\n')
    (folder / "run.json").write_text('{"plan": "mine"}')
    before = {path: path.read_bytes() for path in folder.iterdir()}
    train = [*tiny(folder), f"--pretrained={folder}", "--steps=4"]
    assert "would overwrite metrics.jsonl, run.json," in refuse(*train)
    for name in ("metrics.jsonl", "run.json"):
        assert (folder / name).read_bytes() == before.pop(folder / name)
        (folder / name).unlink()
    succeed(*train)
    assert "Nothing to do" in succeed(*train)
    assert {path: path.read_bytes() for path in before} == before


def test_another_vocabulary_in_the_folder_is_not_overwritten(tmp_path):
    (tmp_path / "spiece.model").write_bytes(b"mine")
    assert "would overwrite spiece.model" in refuse(*tiny(tmp_path), "--steps=4")
    assert (tmp_path / "spiece.model").read_bytes() == b"mine"
