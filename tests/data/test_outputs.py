"""An output harms no file, and a closed pipe is no failure."""

import shutil
import subprocess

import pytest
import support
from support import DATA, ORIGINALS_LIMIT, REFERENCE, TOY, copy_of, lines, refuse, run, succeed

INPUTS = f"--input_file={REFERENCE / 'hard_inputs.txt'}"
OVERWRITES = "would overwrite"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [*TOY, f"--model_dir={copy_of('t5_1_0', tmp_path)}", "--cpu_devices=1"]


def test_a_links_target_changes_only_when_the_output_is_whole(model, tmp_path):
    kept, link = tmp_path / "kept.txt", tmp_path / "link.txt"
    kept.write_text("precious\n")
    kept.chmod(0o600)
    link.symlink_to(kept.name)
    (tmp_path / "bad.txt").write_bytes(b"spell: 1\nspell: \0\n")
    assert run("predict", *model, "--input_file=bad.txt", "--output_file=link.txt").code == 2
    assert lines(kept) == ["precious"]
    succeed("predict", *model, INPUTS, ORIGINALS_LIMIT, "--output_file=link.txt")
    assert link.is_symlink() and lines(kept) == lines(REFERENCE / "t5_1_0/hard_greedy.txt")
    assert kept.stat().st_mode & 0o777 == 0o600


def test_a_descriptor_keeps_what_it_was_given_before(tmp_path):
    given = f"--predictions_file={DATA / 'cases/sentences.predictions.txt'}"
    (tmp_path / "log").write_text("earlier\n")
    with open(tmp_path / "log", "a") as log:
        output = f"--output_file=/dev/fd/{log.fileno()}"
        succeed("eval", f"--eval_file={DATA / 'cases/sentences.tsv'}", given, output)
    assert lines(tmp_path / "log")[0] == "earlier" and len(lines(tmp_path / "log")) == 2


@pytest.mark.parametrize("kind", ["run", "orbax", "huggingface"])
def test_no_file_of_a_model_is_an_output(kind, tiny_run, tmp_path):
    folder = tmp_path / "model"
    if kind == "huggingface":
        support.tiny_huggingface_model(folder)
    else:
        source = tiny_run if kind == "run" else DATA / "formats/2"
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("next_*", "*.html"))
    (tmp_path / "empty").touch()  # So that a missing guard costs no time.
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        flags = [f"--pretrained={folder}", f"--input_file={tmp_path}/empty"]
        assert OVERWRITES in refuse("predict", *flags, f"--output_file={path}"), path
    assert "is not empty" in refuse("export", f"--pretrained={folder}", f"--export_dir={folder}")


@pytest.mark.parametrize(
    "flags",
    [
        "predict --input_file=empty --output_file=link",
        "predict --input_file=empty --output_file=hard",
        "predict --input_file=empty --output_file=same/t5_1_0/operative_config.gin",
        "predict --input_file=empty --gin_file=mine --output_file=mine",
        "score --input_file=empty --output_file=t5_1_0/model.ckpt-1200.index",
        "eval --eval_file=empty --output_file=link",
        "eval --eval_file=empty --save_predictions=link",
        "plan --train_file=empty --save_program=empty",
        "plan --train_file=empty --save_program=link",
    ],
)
def test_every_output_flag_and_spelling_is_guarded(flags, model, tmp_path):
    weights = min(tmp_path.glob("t5_1_0/model.ckpt-1200.data*"))
    (tmp_path / "link").symlink_to(weights)
    (tmp_path / "hard").hardlink_to(weights)
    (tmp_path / "same").symlink_to(".")
    for name in ("empty", "mine"):
        (tmp_path / name).touch()
    assert OVERWRITES in refuse(*flags.split(), *model)


def test_an_earlier_output_beside_a_model_is_replaced(model, tmp_path):
    (tmp_path / "t5_1_0/predictions.txt").write_text("earlier\n")
    succeed("predict", *model, INPUTS, ORIGINALS_LIMIT, "--output_file=t5_1_0/predictions.txt")
    assert lines("t5_1_0/predictions.txt") == lines(REFERENCE / "t5_1_0/hard_greedy.txt")


MEASURE = [
    *("eval", f"--eval_file={DATA / 'cases/sentences.tsv'}", "--metrics=accuracy"),
    *(f"--predictions_file={DATA / 'cases/sentences.predictions.txt'}", "--output_file=-"),
]


@pytest.mark.parametrize("command", ["eval", support.thorough("predict")])
def test_a_closed_pipe_ends_the_command_quietly(command, model):
    arguments = MEASURE if command == "eval" else ["predict", *model, INPUTS]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        support.command(*arguments), env=support.environment(), cwd=support.ROOT, **pipes
    ) as done:
        done.stdout.close()
        said = done.stderr.read()
    assert "rror" not in said and done.returncode == 141


def test_a_full_disk_behind_standard_output_is_one_message():
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            support.command(*MEASURE), stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert "Traceback" not in done.stderr and done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("meshrun: error: Cannot write the results")
