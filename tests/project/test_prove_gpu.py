"""tools/prove_gpu: its runner, its file and its table, with parts that need no GPU."""

import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from prove_gpu import command, kernels, parts, results, table, training, workloads
from prove_gpu.folder import Folder, ProofError, write_json
from prove_gpu.parts import Part
from prove_gpu.runner import Runner

MACHINE = {"device": "A GPU", "peak_flops": 1e15, "jax": "0.11.2", "python": "3", "meshrun": "1"}
PREPARED = {"commit": "abc", "rehearsal": False, "wheels": None, "data_sets": [], "target": "1 x G"}
STAND_INS = f"""
import os, socket, subprocess, sys, time

def machine(context):
    yield {MACHINE} | {{"device": os.environ.get("DEVICE", "A GPU")}}

def works(context):
    with (context.folder.path / "calls").open("a") as calls:
        calls.write("x")
    yield {{"one": 1}}
    yield {{"two": 2}}

def raises(context):
    yield {{"one": 1}}
    raise OSError(f"{{socket.gethostname()}} lost {{context.folder.text}}, '/a/b.py' and 512/114")

def crashes(context):
    subprocess.run([sys.executable, "-c", "raise SystemExit('No such kernel.')"], check=True)
    yield

def hangs(context):
    yield {{"child": subprocess.Popen(["sleep", "600"]).pid}}
    time.sleep(600)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Is prepared with no jobs, and has a name in which a pattern for paths would stop."""
    (tmp_path / "stand_ins.py").write_text(STAND_INS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(parts, "MACHINE", Part("machine", "stand_ins:machine", 1))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(table, "markdown", lambda _: "")
    made = Folder(tmp_path / "my secret")
    made.path.mkdir()
    made.jobs.write_bytes(b"PK\5\6" + bytes(18))
    write_json(made.manifest, PREPARED)
    return made


@pytest.fixture
def run(folder, monkeypatch):
    def with_parts(budgets, *flags):
        listed = [Part(name, f"stand_ins:{name}", minutes) for name, minutes in budgets.items()]
        monkeypatch.setattr(parts, "PARTS", listed)
        return command.main(["run", str(folder.path), *flags])

    return with_parts


def statuses(folder):
    return {name: part["status"] for name, part in results.read(folder.results).items()}


def test_a_failing_part_keeps_its_figures_and_stops_no_other(run, folder, capsys):
    assert run({"raises": 1, "crashes": 1, "works": 1}) == 1
    assert statuses(folder) == {"raises": "failed", "crashes": "failed", "works": "done"}
    saved = results.read(folder.results)
    assert saved["raises"]["figures"] == {"one": 1}
    assert saved["raises"]["error"] == "OSError: <host> lost <path>, '<path>' and 512/114"
    assert "No such kernel." in saved["crashes"]["error"]
    assert saved["works"]["figures"] == {"one": 1, "two": 2}
    assert saved["works"]["machine"] == MACHINE
    assert "secret" not in folder.results.read_text()
    assert socket.gethostname() in folder.log("raises").read_text()
    assert "--parts raises crashes" in capsys.readouterr().out


def test_a_second_run_goes_on_from_the_saved_results(run, folder, capsys, monkeypatch):
    budgets = {"works": 5, "raises": 5}
    assert run(budgets, "--minutes=2") == 0
    assert statuses(folder) == {"works": "done"} and "go on with raises" in capsys.readouterr().out
    assert run(budgets, "--minutes=2") == 1 and statuses(folder)["raises"] == "failed"
    assert (folder.path / "calls").read_text() == "x"
    run(budgets, "--parts", "works")
    assert (folder.path / "calls").read_text() == "xx"
    monkeypatch.setenv("DEVICE", "Another")
    assert run(budgets) == 2 and "from A GPU, and this is Another" in capsys.readouterr().err


def has_ended(pid):
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_figures_are_saved_at_once_and_an_interrupted_part_leaves_no_process(folder, tmp_path):
    saved = results.Results(folder.results, MACHINE, PREPARED)

    def save_and_interrupt(outcome):
        saved.save("hangs", outcome)
        raise KeyboardInterrupt

    runner = Runner(folder, sys.executable, tmp_path, os.environ)
    with pytest.raises(KeyboardInterrupt):
        runner.run(Part("hangs", "stand_ins:hangs", 1), 600, save_and_interrupt)
    reopened = results.Results(folder.results, MACHINE, PREPARED)
    assert reopened.is_pending("hangs") and has_ended(reopened.parts["hangs"]["figures"]["child"])


def test_only_a_part_that_the_runs_end_cut_short_is_tried_again(folder, tmp_path, monkeypatch):
    runner = Runner(folder, sys.executable, tmp_path, os.environ)
    saved = results.Results(folder.results, MACHINE, PREPARED)
    runner.run_all([Part("slow", "stand_ins:hangs", 0.002)], saved, minutes=10)
    monkeypatch.setattr(Runner, "run", lambda *_: results.Outcome(results.OUT_OF_TIME, 1, {}))
    runner.run_all([Part("first", "", 5), Part("second", "", 5)], saved, minutes=10)
    assert list(statuses(folder).values()) == ["out of time", "out of time", "interrupted"]


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"wheels": "2.7"}, [], "has packages for Python 2.7"),
        ({}, ["--data=."], "prepared without pairs"),
        ({}, ["--target=cpu"], "prepared for 1 x G"),
        ({}, ["--torch_python=absent"], "absent is no program"),
    ],
)
def test_a_folder_that_does_not_suit_is_refused(run, folder, capsys, changes, flags, message):
    write_json(folder.manifest, PREPARED | changes)
    assert run({"works": 1}, *flags) == 2 and message in capsys.readouterr().err


def test_the_real_parts_exist_and_their_budgets_are_under_20_minutes():
    for part in [parts.MACHINE, *parts.PARTS]:
        assert part.uses_torch_python or callable(pkgutil.resolve_name(part.function))
    assert sum(part.minutes for part in parts.PARTS) < 20


def test_a_wrong_kernel_fails_the_check(monkeypatch):
    errors = {"decoder": 0.5, "cross": float("nan"), "encoder": 0.001}
    monkeypatch.setattr(kernels, "shape_of", lambda layer: layer.kind)
    monkeypatch.setattr(kernels.attention_check, "largest_error", lambda kind, _: errors[kind])
    context = SimpleNamespace(workload=SimpleNamespace(checked=workloads.layers(9, 3)))
    with pytest.raises(ProofError, match=r"2 of 3 layers fail.*decoder 3 x 3.* differs by 50%"):
        list(kernels.check(context))


def test_two_runs_must_agree_on_their_first_step_alone():
    run = {"loss_per_token": [8, 4], "gradient_norm": [2, 2]}
    (found,) = training.compare(run, run | {"loss_per_token": [8, 5, 6]})
    assert found == {"differences": {"loss_per_token": [0, 0.25], "gradient_norm": [0, 0]}}
    with pytest.raises(ProofError, match=r"gradient_norm differs by 50\.0%"):
        list(training.compare(run, run | {"gradient_norm": [3, 2]}))


def print_table(path):
    tool = Path(command.__file__).parent
    return subprocess.run([sys.executable, tool, "table", path], capture_output=True, text=True)


def test_the_table_is_printed_from_a_file(tmp_path):
    step = {"step_seconds": [0.3, 0.1, 0.2], "memory_bytes": 2**34}
    fused = step | {"flops_per_step": 8e13, "batch": "8 rows", "steps": 4}
    fused["curves"] = {"loss_per_token": [9, 5]}
    variants = {"sdpa": step | {"step_seconds": [0.5]}, "broken": {"error": "?"}}
    peer = {"torch": "2", "transformers": "5", "variants": variants}
    saved = results.Results(tmp_path / "results.json", MACHINE, PREPARED)
    saved.save("train", results.Outcome(results.DONE, 1, fused))
    saved.save("transformers", results.Outcome(results.FAILED, 1, peer, "a|b\n\x1b<img>"))
    lines = print_table(tmp_path / "results.json").stdout.splitlines()
    assert lines[0].startswith("A GPU, jax 0.11.2")
    assert [line for line in lines if line.startswith("| Pre")] == [
        "| Pre-training step | meshrun, fused attention | 0.200 s (0.100 to 0.300) | 40.0% | "
        "16.0 GiB | 8 rows; loss 9.00 to 5.00 in 4 steps |",
        "| Pre-training step | Transformers, sdpa | 0.500 s (0.500 to 0.500) | 16.0% | 16.0 GiB | "
        "meshrun's advantage is 2.50x |",
    ]
    assert r"- transformers: failed. a\|b  \<img\>" in lines and "- decode: not run." in lines


@pytest.mark.parametrize("content", ["{", "[]", json.dumps({"format": 1, "parts": {"train": 3}})])
def test_a_damaged_file_gets_one_line(tmp_path, content):
    (tmp_path / "file").write_text(content)
    done = print_table(tmp_path / "file")
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1
