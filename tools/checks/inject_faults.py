"""Harms a training run again and again, and checks that it ends where an unharmed one does.

    python tools/checks/inject_faults.py [--kills 200] [--seed 0] [--runs bundle:1 orbax:2 ...]

A run is a checkpoint format and a number of hosts, and the runs share the kills. Dropout is on.
The model directory lies on a small disk in memory, which needs a mount namespace.
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests" / "helpers"))

import support
from launches import Launch

from meshrun.checkpoints import stores

STEPS_PER_KILL = 70
FAULTS = (
    "SIGKILL while saving, then emptied files",
    "a rival, then SIGTERM",
    "a full disk",
    "SIGKILL while training",
    "SIGTERM while saving",
    "SIGKILL while saving",
    "SIGKILL while starting",
    "SIGKILL while training, then emptied files",
    "SIGTERM while training",
    "SIGTERM while starting",
)
_SMALL_FILES = ("*.json", "*.gin", "*.model", "checkpoint", ".lock")


class Harmed:
    def __init__(self, folder: Path, arguments: list[str], hosts: int, rng: random.Random) -> None:
        self._folder, self._arguments, self._hosts, self._rng = folder, arguments, hosts, rng

    def suffer(self, fault: str) -> None:
        """Exits if a restart fails, or ends in the wrong way."""
        before = self._checkpoints()
        with Launch(self._arguments, self._hosts) as launch:
            if "starting" in fault:
                time.sleep(self._rng.uniform(0.05, 1.5))
            else:
                _wait_until(lambda: self._checkpoints() - before, launch)
                time.sleep(self._rng.uniform(0, 0.1))
            if "saving" in fault:
                _wait_until(self._is_saving, launch)
                time.sleep(self._rng.uniform(0, 0.005))
            _require(launch.is_running, "The run ended by itself", launch)
            if "rival" in fault:
                self._rival(launch)
            if "disk" in fault:
                self._fill_disk(launch)
            else:
                self._signal(launch, signal.SIGKILL if "SIGKILL" in fault else signal.SIGTERM)
        if "emptied" in fault:
            self._empty_small_files()

    def _checkpoints(self) -> set[int]:
        return set(stores.steps_in(str(self._folder)))

    def _is_saving(self) -> bool:
        return any(n.startswith(".saving-") or "-tmp" in n for n in os.listdir(self._folder))

    def _signal(self, launch: Launch, number: signal.Signals) -> None:
        victim = self._rng.choice(launch.processes)
        os.kill(victim.pid, number)
        victim.join(300)
        _require(victim.exitcode in (-number, 128 + number), "The wrong exit code", launch)
        time.sleep(self._rng.uniform(0, 0.3) * (self._hosts - 1))  # The other may go on a little.

    def _rival(self, launch: Launch) -> None:
        for process in launch.processes:  # So that the run does not finish meanwhile.
            os.kill(process.pid, signal.SIGSTOP)
        rival = Launch(self._arguments)
        _require(rival.wait() == [2] and "Another run" in rival.output, "It got in", rival)
        for process in launch.processes:
            os.kill(process.pid, signal.SIGCONT)

    def _fill_disk(self, launch: Launch) -> None:
        with open(self._folder.parent / "ballast", "wb", buffering=0) as ballast:
            while launch.is_running:  # Pruning frees space, which is taken again.
                try:
                    ballast.write(bytes(2**20))
                except OSError:
                    time.sleep(0.001)
            os.remove(ballast.name)
        is_clear = "No space left" in launch.output and "Traceback" not in launch.output
        _require(is_clear, "The message is wrong", launch)

    def _empty_small_files(self) -> None:
        """As a power cut does on a disk that ignores fsync. One record of the run's start stays."""
        files = sorted(path for pattern in _SMALL_FILES for path in self._folder.glob(pattern))
        prefixes = [f"{self._folder}/model.ckpt-{step}" for step in sorted(self._checkpoints())]
        starts = [self._folder / "meshrun.json", *(Path(f"{p}.meshrun.json") for p in prefixes)]
        spared = self._rng.choice([path for path in starts if path.stat().st_size])
        indexes = [
            Path(f"{p}.orbax/_CHECKPOINT_METADATA" if stores.is_orbax(p) else f"{p}.index")
            for p in prefixes[-2:]
        ]
        if len(indexes) == 2 and indexes[0].exists() and indexes[0].stat().st_size:
            files.append(indexes[1])
        for path in files:
            if path != spared and self._rng.random() < 0.6:
                path.write_bytes(b"")


def _wait_until(condition: Callable[[], object], launch: Launch) -> None:
    while launch.is_running and not condition():
        time.sleep(0.002)


def _require(holds: object, problem: str, launch: Launch) -> None:
    if not holds:
        raise SystemExit(f"{problem}:\n{launch.output}")


def inject(run: str, faults: list[str], rng: random.Random, scratch: Path) -> None:
    checkpoint_format, hosts = run.split(":")[0], int(run.split(":")[1])
    steps = STEPS_PER_KILL // hosts * (len(faults) + 1)
    whole, harmed = scratch / f"{run}-whole", scratch / f"{run}-harmed"
    common = [f"--steps={steps}", "--log_every=1", f"--checkpoint_format={checkpoint_format}"]
    saving = support.bind("run.save_checkpoints_steps = 7", "run.keep_checkpoint_max = 2")
    seldom = support.bind("run.save_checkpoints_steps = 1000", "run.keep_checkpoint_max = 2")
    seldom.append("--save_every_minutes=0")
    arguments = [*support.tiny(harmed), *common, *saving, "--save_every_minutes=0.002"]
    for number, fault in enumerate(faults, 1):
        print(f"{run}, kill {number}: {fault}", flush=True)
        Harmed(harmed, arguments, hosts, rng).suffer(fault)
    try:
        for folder in (harmed, whole):
            Launch([*support.tiny(folder), *common, *seldom], hosts).finish()
    except subprocess.CalledProcessError as error:
        raise SystemExit(f"A run failed:\n{error.stderr}") from error
    support.assert_same_weights(whole / f"model.ckpt-{steps}", harmed / f"model.ckpt-{steps}")
    assert list(support.losses(whole)) == list(support.losses(harmed))
    print(f"{run}: every loss, and every variable at step {steps}, is the unharmed run's.")


def main(flags: argparse.Namespace, scratch: Path, has_own_disk: bool) -> None:
    possible = [fault for fault in FAULTS if has_own_disk or "disk" not in fault]
    faults = list(itertools.islice(itertools.cycle(possible), flags.kills))
    # Two hosts take twice the time, and so get half the kills.
    weights = list(itertools.accumulate(1 / int(run.split(":")[1]) for run in flags.runs))
    ends = [round(flags.kills * weight / weights[-1]) for weight in weights]
    for run, start, end in zip(flags.runs, [0, *ends], ends, strict=False):
        inject(run, faults[start:end], random.Random(f"{flags.seed} {run}"), scratch)
    print(f"After {len(faults)} kills, every run ends bit for bit where an unharmed one does.")
    for fault, count in Counter(faults).items():
        print(f"{count:5} x {fault}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", nargs="+", default=["bundle:1", "orbax:1", "bundle:2", "orbax:2"])
    parser.add_argument("--in_namespace", action="store_true", help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if not parsed.in_namespace:
        if subprocess.run([*unshare, "true"], capture_output=True).returncode == 0:
            sys.exit(subprocess.call([*unshare, sys.executable, *sys.argv, "--in_namespace"]))
        print("This system allows no mount namespace, so no disk is filled.")
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as cleanup:
        if parsed.in_namespace:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", name], check=True)
            cleanup.callback(subprocess.run, ["umount", "--lazy", name])
        main(parsed, Path(name), parsed.in_namespace)
