"""Opens a killed and resumed run in TensorBoard, and its profile in XProf, and takes screenshots.

    python -m venv /tmp/viewers && /tmp/viewers/bin/pip install tensorboard xprof playwright
    /tmp/viewers/bin/python tools/checks/viewers.py FOLDER

It trains with .venv's meshrun, and needs chromium on PATH. Look at the pictures in FOLDER.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "fixtures"
STEPS = 400
TRAINING = [
    *(ROOT / ".venv" / "bin" / "python", "-m", "meshrun", "train", "--cpu_devices=2"),
    *(f"--gin_file={DATA}/tiny.gin", f"--vocabulary={DATA}/reference/spiece.model"),
    *(f"--train_file={DATA}/reference/train.tsv", f"--eval_file={DATA}/reference/validation.tsv"),
    f"--steps={STEPS}",
    *("--log_every=1", "--eval_every=30", "--eval_examples=8", "--profile_steps=5:7"),
]


def records(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def train_with_a_kill(model: Path) -> None:
    command = [*TRAINING, f"--model_dir={model}"]

    def ended_by(ending: signal.Signals, after: int) -> int:
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as launch:
            while len(records(model / "metrics.jsonl")) < after:
                assert launch.poll() is None, "The launch ended before its signal."
                time.sleep(0.01)
            launch.send_signal(ending)
        return records(model / "metrics.jsonl")[-1]["step"]

    saved = ended_by(signal.SIGTERM, 100)
    killed = ended_by(signal.SIGKILL, saved + 100)
    out = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert f"{saved} to {STEPS}, resuming" in out, out
    print(f"Killed after step {killed}, and resumed from step {saved}.")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def fetch(address: str, **query: str) -> Any:
    with urllib.request.urlopen(f"{address}?{urllib.parse.urlencode(query)}") as response:
        return json.load(response)


@contextlib.contextmanager
def serving(program: str, model: Path, *flags: str) -> Iterator[str]:
    port = free_port()
    command = [Path(sys.executable).with_name(program), f"--logdir={model}", f"--port={port}"]
    command += ["--host=127.0.0.1", *flags]
    with (
        open(model.parent / f"{program}.log", "a") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def check_tensorboard(page: Any, model: Path, loader: str) -> None:
    """TensorBoard has two loaders, each with its own way of dropping steps that ran twice."""
    logged = {
        "loss": [(r["step"], r["loss"]) for r in records(model / "metrics.jsonl")],
        "validation/loss": [
            (r["step"], r["metrics"]["loss"]) for r in records(model / "validation.jsonl")
        ],
    }
    assert [step for step, _ in logged["loss"]] == list(range(1, STEPS + 1))
    with serving("tensorboard", model, f"--load_fast={str(loader == 'rust').lower()}") as address:
        time.sleep(5)  # It answers before it has read every file.
        for tag, expected in logged.items():
            shown = fetch(f"{address}/data/plugin/scalars/scalars", run=".", tag=tag)
            assert [point[1] for point in shown] == [step for step, _ in expected], (tag, shown)
            errors = [abs(point[2] - e[1]) for point, e in zip(shown, expected, strict=True)]
            assert max(errors) < 1e-5, (tag, shown)
            print(f"TensorBoard's {loader} loader has each of {len(shown)} steps of {tag} once.")
        page.goto(f"{address}/?tagFilter=loss&smoothing=0#timeseries")
        page.locator("scalar-card").first.wait_for()
        page.wait_for_timeout(3000)
        page.screenshot(path=model.parent / f"tensorboard-{loader}.png")


def check_xprof(page: Any, model: Path) -> None:
    with serving("xprof", model, f"--grpc_port={free_port()}") as address:
        (run,) = os.listdir(model / "plugins" / "profile")
        for tool in ("trace_viewer@", "overview_page"):
            page.goto(f"{address}/?{urllib.parse.urlencode({'run': run, 'tag': tool})}")
            page.wait_for_timeout(12_000)
            page.screenshot(path=model.parent / f"xprof-{tool.rstrip('@')}.png")


def main(folder: str) -> None:
    model = Path(folder).resolve() / "model"
    if model.exists():
        sys.exit(f"{model} exists. Name a new folder.")
    train_with_a_kill(model)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1500, "height": 900})
        for loader in ("rust", "python"):
            check_tensorboard(page, model, loader)
        check_xprof(page, model)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
