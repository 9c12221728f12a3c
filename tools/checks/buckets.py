"""Checks meshrun against bucket servers on loopback, in a network namespace of its own.

    python tools/checks/buckets.py commands [gs|s3]   Every command, on one process and on two
    python tools/checks/buckets.py costs [gs|s3]      Requests and bytes, early and late in a run

`commands` runs with one request in twenty failing, and compares each result with a local run's.
"""

import argparse
import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests" / "helpers"))

import bucket_servers
import support
from bucket_servers import Gateway, Request
from launches import Launch

from meshrun.checkpoints import stores
from meshrun.io import storage

STEPS = 60


@dataclasses.dataclass(frozen=True)
class Cost:
    all: list[Request]

    @property
    def requests(self) -> int:
        return len(self.all)

    @property
    def bytes(self) -> int:
        return sum(request.sent + request.received for request in self.all)


def costs_between_saves(
    gateway: Gateway, train: Callable[[], object], steps: Sequence[int]
) -> list[Cost]:
    """For each of these saves, all that was sent since the last, but for the lease's beats."""
    from meshrun.checkpoints.saver import Saver

    start, ends = Saver.start, {}

    def start_and_wait(saver: Saver, step: int, *rest: Any) -> None:
        start(saver, step, *rest)
        saver.finish()
        ends[step] = len(gateway.requests)

    no_beats = mock.patch("meshrun.checkpoints.lease.BEAT_SECONDS", 1e6)
    with mock.patch.object(Saver, "start", start_and_wait), no_beats:
        train()
    before = dict(zip(list(ends)[1:], ends.values(), strict=False))
    return [Cost(gateway.requests[before[step] : ends[step]]) for step in steps]


def measure_costs(gateway: Gateway) -> None:
    flags = ["--steps=10000", "--log_every=1", *support.bind("run.save_checkpoints_steps = 50")]
    for keep in (1, None):
        arguments = [*support.tiny(f"{gateway.root}/costs-{keep}"), *flags]
        arguments += support.bind(f"run.keep_checkpoint_max = {keep}")
        with mock.patch("meshrun.io.buckets.SECONDS_BETWEEN_WRITES", 0.0):
            costs = costs_between_saves(
                gateway, lambda arguments=arguments: support.succeed(*arguments), (100, 10_000)
            )
        for step, cost in zip((100, 10_000), costs, strict=True):
            print(
                f"{gateway.kind}, keeping {keep or 'all'}: the 50 steps and the save at step "
                f"{step:,} took {cost.requests} requests and {cost.bytes:,} bytes",
                flush=True,
            )


def run_commands(root: str, checkpoint_format: str, hosts: int, kills: bool) -> None:
    for path in (support.PAIRS, support.VOCABULARY, support.REFERENCE / "validation.tsv"):
        storage.write(f"{root}/{path.name}", path.read_bytes())
    model, pairs, job = f"--model_dir={root}/model", f"{root}/validation.tsv", f"{root}/job"
    training = [
        *(f"--gin_file={support.DATA / 'tiny.gin'}", f"--vocabulary={root}/spiece.model"),
        *(f"--train_file={root}/train.tsv", f"--eval_file={pairs}", "--eval_every=20"),
        *(f"--steps={STEPS}", "--log_every=1", "--keep_best", "--cpu_devices=1"),
        *support.bind("run.save_checkpoints_steps = 10", "run.keep_checkpoint_max = 2"),
    ]
    if hosts == 1:
        Launch(["prepare", job, *training]).finish()
        training = [f"--job={job}"]
    train = ["train", model, *training, f"--checkpoint_format={checkpoint_format}"]
    if kills:
        with Launch(train, hosts) as launch:
            while launch.is_running and not stores.steps_in(f"{root}/model"):
                time.sleep(1)
            if not launch.is_running:
                launch.finish()
    out = Launch(train, hosts).finish()
    assert ("resuming" in out) == kills, out
    files = [f"--input_file={pairs}", f"--output_file={root}/predictions.jsonl"]
    Launch(["predict", model, "--cpu_devices=1", *files], hosts).finish()
    for kind in ("bundle", "saved_model"):
        Launch(["export", model, f"--format={kind}", f"--export_dir={root}/{kind}"]).finish()
    Launch(["report", f"{root}/model", f"--output_file={root}/report.html"]).finish()


def compare(copy: Path, expected: Path) -> None:
    for name in (f"model/model.ckpt-{STEPS}", f"bundle/model.ckpt-{STEPS}"):
        support.assert_same_weights(copy / name, expected / name)
    assert list(support.losses(copy / "model")) == list(support.losses(expected / "model"))
    found, wanted = (support.validations(folder / "model") for folder in (copy, expected))
    assert [r["metrics"] for r in found] == [r["metrics"] for r in wanted] and len(found) == 3
    assert (copy / "predictions.jsonl").read_text() == (expected / "predictions.jsonl").read_text()
    assert f"finished at step {STEPS}" in (copy / "report.html").read_text()
    assert (copy / "saved_model/saved_model.pb").stat().st_size


def check_commands(gateway: Gateway, scratch: Path) -> None:
    for hosts in (1, 2):
        run_commands(str(scratch / f"local-{hosts}"), "bundle", hosts, kills=False)
    gateway.failing_share = 0.05

    def check(case: tuple[str, int]) -> None:
        name = "-".join(map(str, case))
        try:
            run_commands(f"{gateway.root}/{name}", *case, kills=True)
        except subprocess.CalledProcessError as error:
            if "Orbax cannot write to" not in error.stderr:
                raise SystemExit(f"{name} failed:\n{error.stderr}") from error
            print(f"{gateway.kind}, {case[0]}, {case[1]} processes: refused", flush=True)
            return
        storage.download(f"{gateway.root}/{name}", str(scratch / name))
        compare(scratch / name, scratch / f"local-{case[1]}")
        print(f"{gateway.kind}, {case[0]}, {case[1]} processes: as the local run", flush=True)

    for hosts in (1, 2):
        with ThreadPoolExecutor(2 // hosts) as pool:  # Two processes at a time.
            list(pool.map(check, [("bundle", hosts), ("orbax", hosts)]))
    print(f"{gateway.failures:,} of about {len(gateway.requests):,} requests were made to fail.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["commands", "costs"])
    parser.add_argument("kind", choices=["gs", "s3"])
    flags = parser.parse_args()
    if not bucket_servers.has_only_loopback():
        again = bucket_servers.in_namespace([sys.executable, *sys.argv])
        sys.exit(subprocess.call(again) if again else "This system allows no network namespace.")
    bucket_servers.bring_loopback_up()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with bucket_servers.serving(flags.kind) as served, tempfile.TemporaryDirectory() as folder:
        if flags.check == "costs":
            measure_costs(served)
        else:
            check_commands(served, Path(folder))
