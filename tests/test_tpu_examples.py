"""The launcher against a fake gcloud, and the notebook on a CPU."""

import json
import os
import shutil
import signal
import subprocess
import sys

import launch_tpu
import pytest
import support
from support import ROOT

# It plays two workers, whose homes are scratch folders and whose pip and uv only take notes.
FAKE_GCLOUD = """#!/bin/bash
for HOME in "$WORKERS"/worker-*; do
  echo "${@:1:5}" >> "$HOME/calls"
  script="${@: -1}"
  case "$4" in
    scp) cp "$5" "$HOME/${6#*:}" & ;;
    ssh) (cd && exec bash -c "${script#--command=}") & ;;
  esac
  started+=($!)
done
for one in "${started[@]}"; do wait "$one" || code=$?; done
exit "${code:-0}"
"""
FAKE_PYTHON = """#!/bin/bash
echo "$(basename "$0") $*" >> "$HOME/calls"
case "$*" in
  *"--target uv"*) mkdir -p uv/bin; cp "$0" uv/bin/uv ;;
  venv*) mkdir -p venv/bin; cp "$0" venv/bin/python ;;
esac
"""

# It takes a while to stop, as a run that saves does.
SLOW_TO_STOP = "trap 'sleep 0.3; echo saved; exit 143' TERM; echo begun; sleep 600 & wait"


@pytest.fixture
def workers(tmp_path, monkeypatch):
    if not shutil.which("setsid"):
        pytest.skip("the workers' scripts need Linux")
    for name, text in (("gcloud", FAKE_GCLOUD), ("python3", FAKE_PYTHON)):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    homes = [tmp_path / "worker-0", tmp_path / "worker-1"]
    for folder in (*homes, tmp_path / "laptop"):
        folder.mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("WORKERS", str(tmp_path))
    monkeypatch.chdir(tmp_path / "laptop")
    yield homes
    launch_tpu.main(["tpu", "--stop"])


def test_the_launcher_sets_up_and_runs_with_text_intact(workers, capfd):
    text = "--gin_param=NAME = 'a b'; $(touch x) \"$HOME\""
    assert launch_tpu.main(["tpu", "--zone=z", "--", "printf", "<%s>", text]) == 0
    out = capfd.readouterr().out
    assert out.endswith(f"<{text}>" * 2) and "tpu --zone=z --stop" in out
    for home in workers:
        calls = (home / "calls").read_text()
        assert "uv venv --quiet --seed --python 3.11" in calls and "./source[tpu]" in calls
        assert (home / ".meshrun/source/gin/tpu.gin").exists()


def test_a_dry_run_calls_nothing_and_a_failure_is_passed_on(workers, capfd):
    assert launch_tpu.main(["tpu", "--zone=z", "--dry_run", "--", "false"]) == 0
    assert capfd.readouterr().out.count("tpu-vm ssh tpu --worker=all --zone=z") == 3
    assert not (workers[0] / "calls").exists()
    assert launch_tpu.main(["tpu", "--follow"]) == 2 and "No run" in capfd.readouterr().err
    assert launch_tpu.main(["tpu", "--skip_setup", "--", "false"]) == 1
    assert launch_tpu.main(["tpu", "--skip_setup", "--", "no-such-program"]) == 127


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT])
def test_a_run_outlives_the_terminal_until_it_is_stopped(number, workers, capfd):
    arguments = ["tpu", "--skip_setup", "--", "bash", "-c", SLOW_TO_STOP]
    command = [sys.executable, launch_tpu.__file__, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as terminal:
        for _ in workers:
            assert b"begun\n" in terminal.stdout
        os.killpg(terminal.pid, number)
    assert launch_tpu.main(["tpu", "--skip_setup", "--detach", "--", "touch", "rival"]) == 2
    assert "still busy" in capfd.readouterr().err and not (workers[0] / "rival").exists()
    assert launch_tpu.main(["tpu", "--stop"]) == 0 and capfd.readouterr().out.count("saved") == 2
    assert launch_tpu.main(["tpu", "--follow"]) == 143
    assert launch_tpu.main(["tpu", "--stop"]) == 0 and "Nothing is run" in capfd.readouterr().out


def test_the_users_files_go_too_but_no_output(workers, tmp_path, capfd):
    sent = ["my_tasks.py", "a.gin", "pack/tasks.py", "data/a b.tsv", "configs/b.gin", "words/w"]
    for name in [*sent, "out/checkpoint", "data/private.txt", "train/x", "../elsewhere.tsv"]:
        (path := tmp_path / "laptop" / name).parent.mkdir(exist_ok=True)
        path.write_text(name)
    command = [
        *("meshrun", "train", "--module_import=pack.tasks", "--train_file", "data/*.tsv"),
        *("--gin_location_prefix=.,configs", "--model_dir", "out", "--eval_file=../elsewhere.tsv"),
    ]
    for home in workers:
        (program := home / ".meshrun/venv/bin/meshrun").parent.mkdir(parents=True)
        program.write_text("#!/bin/bash\nfind * -type f ! -name calls > .found\n")
        program.chmod(0o755)
    assert launch_tpu.main(["tpu", "--skip_setup", "--copy=words", "--", *command]) == 0
    assert "Not copying ../elsewhere.tsv" in capfd.readouterr().out
    for home in workers:
        assert sorted(support.lines(home / ".found")) == sorted(sent)
    with pytest.raises(SystemExit):
        launch_tpu.main(["tpu", "--copy=missing", "--", "true"])


def test_the_notebook_on_a_cpu(tmp_path, monkeypatch):
    cells = json.loads((ROOT / "examples" / "tpu.ipynb").read_text())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    script = "\n".join(code[1:]).replace('"tpu"', '"cpu"')  # The first cell installs.
    script += (
        "\nassert predictions == ['1914-07-13'] and scores[0] > scores[1], (predictions, scores)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=support.environment(XLA_FLAGS="", PYTHONPATH=str(ROOT)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    # In a process of its own, the libraries' start-up chatter would show too.
    assert all(line.startswith(("Reading ", "step ")) for line in done.stderr.splitlines()), (
        done.stderr
    )
