"""The TPU notebook, on a CPU."""

import json
import subprocess
import sys

import support
from support import ROOT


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
