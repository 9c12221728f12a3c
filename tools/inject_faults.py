"""Kills a training run again and again, and checks that it ends where an unharmed one does.

    python tools/inject_faults.py [--kills 30] [--seed 0]

Dropout is on. Half the kills wait for a save to be under way; the rest fall at a random moment
of training, or of starting up.
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import support

STEPS_PER_KILL = 60


def wait_until(condition: Callable[[], object], process: subprocess.Popen[str]) -> None:
    while process.poll() is None and not condition():
        time.sleep(0.0005)


def kill_once(command: list[str], folder: Path, number: int, rng: random.Random) -> str:
    """Returns what it did. Raises if the restart fails, or ends in the wrong way."""
    kind = (signal.SIGKILL, signal.SIGTERM)[number % 2]
    moment = "saving" if number % 4 in (0, 3) else "starting" if number % 10 == 6 else "training"
    before = set(folder.glob("*.index"))
    with subprocess.Popen(
        command,
        env=support.environment(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        if moment == "starting":
            time.sleep(rng.uniform(3, 8))
        else:
            wait_until(lambda: set(folder.glob("*.index")) - before, process)
            time.sleep(rng.uniform(0, 0.1))
        if moment == "saving":
            wait_until(lambda: any(folder.glob(".saving-*")), process)
            time.sleep(rng.uniform(0, 0.005))
        process.send_signal(kind)
        errors = process.communicate()[1]
    if process.returncode not in (-kind, 128 + kind):
        raise SystemExit(f"Kill {number + 1} ended with code {process.returncode}:\n{errors}")
    left = ", save cut short" if any(folder.glob(".saving-*")) else ""
    return f"{kind.name} while {moment}{left}"


def finish(folder: Path, settings: list[str]) -> None:
    result = support.run_process(*support.tiny(folder), *settings)
    if result.code:
        raise SystemExit(f"The run in {folder.name} failed:\n{result.err}")


def inject(kills: int, seed: int, scratch: Path) -> None:
    steps, rng = STEPS_PER_KILL * (kills + 3), random.Random(seed)
    settings = [
        f"--steps={steps}",
        *support.bind("run.save_checkpoints_steps = 7", "run.keep_checkpoint_max = 2"),
    ]
    whole, harmed = scratch / "whole", scratch / "harmed"
    finish(whole, settings)
    for number in range(kills):
        done = kill_once(support.command(*support.tiny(harmed), *settings), harmed, number, rng)
        print(f"kill {number + 1}: {done}", flush=True)
    finish(harmed, settings)
    support.assert_same_weights(whole / f"model.ckpt-{steps}", harmed / f"model.ckpt-{steps}")
    print(
        f"After {kills} kills, every variable at step {steps} "
        "equals the unharmed run's, bit for bit."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        inject(flags.kills, flags.seed, Path(folder))
