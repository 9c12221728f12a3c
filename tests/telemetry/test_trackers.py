"""--report_to, with W&B offline and MLflow on loopback, read back by their own clients."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import support
from support import PAIRS, bind, lines, refuse, succeed, tiny
from two_hosts import free_port

from meshrun.telemetry.tracking import trackers

QUIET = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
BIN = Path(sys.executable).parent


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    folders = {f"WANDB_{kind}_DIR": tmp_path / "home" for kind in ("CACHE", "CONFIG", "DATA")}
    nobody = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}"}
    for name, value in (QUIET | folders | nobody).items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [BIN / "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += [
        f"--backend-store-uri=sqlite:///{folder}/runs.db",
        f"--artifacts-destination={folder}/files",
    ]
    variables = os.environ | QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command, env=variables, cwd=folder, stdout=log, stderr=log, start_new_session=True
        )

    def is_up():
        assert process.poll() is None, (folder / "log").read_text()
        try:
            return (
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).status == 200
            )
        except OSError:
            return False

    try:
        wait_until(is_up)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def mlflow_client(server, monkeypatch, request):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    import mlflow

    return mlflow.MlflowClient(server)


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def mlflow_runs(client):
    experiment = client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"])
    return client.search_runs([experiment.experiment_id]) if experiment else []


def mlflow_history(client, run, name):
    return sorted((one.step, one.value) for one in client.get_metric_history(run.info.run_id, name))


def wandb_says(*arguments):
    done = subprocess.run([BIN / "wandb", "leet", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def own_history(folder):
    return {
        "train/loss": [(one["step"], one["loss"]) for one in support.metrics(folder)],
        "validation/loss": [
            (one["step"], one["metrics"]["loss"]) for one in support.validations(folder)
        ],
    }


def test_a_killed_and_resumed_run_is_in_each_tracker_once_and_whole(mlflow_client, tmp_path):
    folder, few = tmp_path / "run", tmp_path / "few.tsv"
    few.write_text("".join(f"{line}\n" for line in lines(PAIRS)[:8]))
    # The second validation waits to be killed, six steps after the last checkpoint.
    (tmp_path / "waiting.py").write_text(
        "import os, time\ncalls = []\ndef metric(targets, predictions):\n"
        "    calls.append(1)\n    time.sleep(600 * (len(calls) == 2 and 'WAITS' in os.environ))\n"
        "    return 0\n"
    )
    flags = [
        *tiny(folder),
        f"--eval_file={few}",
        "--eval_every=10",
        "--log_every=1",
        "--metrics=waiting:metric",
    ]
    flags += ["--report_to=wandb,mlflow", *bind("run.save_checkpoints_steps = 14")]

    def launch(*more, **variables):
        command, variables = support.command(*flags, *more), support.environment(**variables)
        return subprocess.Popen(
            command,
            env=variables,
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def has_sent_step_19():
        assert killed.poll() is None, killed.communicate()
        has_all = any(
            run.data.metrics.get("train/step", 0) >= 19 for run in mlflow_runs(mlflow_client)
        )
        return (
            has_all
            and list(folder.glob("wandb/offline-run-*/*.wandb"))
            and list(folder.glob("*-14.index"))
        )

    with launch("--steps=30", WAITS="1") as killed:
        try:
            wait_until(has_sent_step_19)
        finally:
            killed.kill()
    wait_until(lambda: mlflow_runs(mlflow_client)[0].info.status == "KILLED")
    out, _ = launch("--steps=40").communicate(timeout=300)
    assert "14 to 40, resuming" in out and "Finished" in out and "warning" not in out, out

    expected = own_history(folder)
    assert [step for step, _ in expected["train/loss"]] == list(range(1, 41))
    (run,) = mlflow_runs(mlflow_client)
    assert {name: mlflow_history(mlflow_client, run, name) for name in expected} == expected
    assert (run.info.status, run.info.run_name) == ("FINISHED", "run")
    assert (run.data.params["eval_every"], run.data.tags["changed/last_step"]) == ("10", "40")
    assert len(mlflow_client.list_artifacts(run.info.run_id, "samples")) == 4

    (run,) = wandb_says("runs", folder / "wandb")["runs"]
    assert (run["state"], run["name"]) == ("finished", "run")
    rows = wandb_says("history", run["file"], "--keys", ",".join(expected))["rows"]
    for name, points in expected.items():
        step = name.replace("loss", "step")
        assert [(row[step], row[name]) for row in rows if name in row] == points
    assert wandb_says("summary", run["file"])["config"]["last_step"] == 40
    assert len(list(folder.glob("wandb/offline-run-*/files/media/table/validation/*"))) == 4


def test_a_tracker_that_is_down_harms_nothing_and_later_gets_it_all(tiny_run, tmp_path, request):
    flags = [*tiny(tmp_path), "--steps=4", "--log_every=1", "--report_to=mlflow"]
    result = support.run(*flags)
    assert result.code == 0 and "mlflow lacks some of this run" in result.out + result.err
    support.assert_same_weights(tmp_path / "model.ckpt-4", tiny_run / "model.ckpt-4")
    client = request.getfixturevalue("mlflow_client")
    assert "Nothing to do" in succeed(*flags[:-1]) and not mlflow_runs(client)
    succeed(*flags)
    (run,) = mlflow_runs(client)
    assert mlflow_history(client, run, "train/loss") == list(enumerate(support.losses(tmp_path), 1))


@pytest.mark.parametrize(
    ("client", "problem"),
    [
        ("import time; time.sleep(600)", "no answer for 2 s"),
        ("import os; os.abort()", "its process has ended"),
    ],
)
def test_a_client_that_hangs_or_crashes_harms_nothing(client, problem, tmp_path, monkeypatch):
    (tmp_path / "wandb.py").write_text(client)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(trackers, "PATIENCE_SECONDS", 2 if "sleep" in client else 60)
    result = support.run(*tiny(tmp_path / "run"), "--steps=4", "--report_to=wandb")
    assert (
        result.code == 0 and f"wandb lacks some of this run ({problem})" in result.out + result.err
    )


def test_nothing_is_sent_unless_this_command_asks(tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "_Feed", support.fail_with(AssertionError("it reported")))
    succeed(*tiny(tmp_path), "--steps=2", "--report_to=none")
    with (tmp_path / "operative_config.gin").open("a") as config:
        config.write("meshrun/report_to = 'wandb'\n")
    succeed("train", f"--model_dir={tmp_path}", "--steps=4", "--cpu_devices=1")
    assert "tracking" not in json.loads((tmp_path / "run.json").read_text())
    with pytest.raises(AssertionError, match="it reported"):
        support.run(*tiny(tmp_path), "--steps=4", "--report_to=wandb")


def test_mistakes(tmp_path, monkeypatch):
    assert "must be wandb, mlflow" in refuse(*tiny(tmp_path), "--report_to=comet")
    monkeypatch.setattr(importlib.util, "find_spec", lambda *_: None)
    with pytest.raises(ValueError, match="pip install wandb"):
        trackers.require_installed("wandb")
