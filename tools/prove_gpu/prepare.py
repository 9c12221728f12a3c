"""Makes the folder of jobs and data, where all of meshrun is installed."""

import dataclasses
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from prove_gpu import context, results, texts, wheels, workloads
from prove_gpu.folder import ROOT, Folder, ProofError, read_json, write_json
from prove_gpu.workloads import Model

_HUB_MODEL = "google-t5/t5-small"  # For its config and its tokenizer.
_HUB_FILES = ("config.json", "spiece.model", "tokenizer.json", "tokenizer_config.json")


@dataclasses.dataclass(frozen=True)
class Choices:
    target: str | None = None  # None for this machine's GPU.
    text: Path | None = None
    data: Path | None = None
    wheels: str | None = None  # The version of Python on the GPU's host.

    @property
    def is_rehearsal(self) -> bool:
        return (self.target or "").lower() == "cpu"


def prepare(folder: Folder, choices: Choices, environment: Mapping[str, str]) -> None:
    from meshrun.libraries import versions

    if not versions.can_prepare():
        raise ProofError(
            "Preparing needs all of meshrun. Where that is installed, run: python tools/prove_gpu "
            "prepare FOLDER --target GPU --wheels PYTHON. Then copy the folder here."
        )
    from meshrun.job import job_files

    _check_target(choices)
    workload = workloads.REHEARSAL if choices.is_rehearsal else workloads.FULL
    data_sets = workload.data_sets if choices.data else ()
    folder.path.mkdir(parents=True, exist_ok=True)
    folder.manifest.unlink(missing_ok=True)
    texts.write_documents(folder.text, choices.text)
    for name in data_sets:
        texts.write_pairs(folder.pairs(name), name, choices.data)
    _write_small_model(folder.small_model, workload.small)
    if choices.wheels:
        wheels.download(folder.wheels, choices.wheels)
    place = f"--target={choices.target}" if choices.target else "--device=gpu"
    with tempfile.TemporaryDirectory(prefix="prove-gpu-") as jobs:
        for name, flags in _jobs(folder, workload, data_sets).items():
            print(f"Preparing the job {name}...", flush=True)
            command = [sys.executable, "-m", "meshrun", "prepare", Path(jobs, name), place, *flags]
            if subprocess.run(command, env=context.with_path(environment, ROOT)).returncode:
                raise ProofError(f"The job {name} could not be prepared. meshrun says why above.")
        base = job_files.load(str(Path(jobs, "base")))
        shutil.make_archive(str(folder.jobs.with_suffix("")), "zip", jobs)
    manifest = {
        "commit": results.commit(),
        "rehearsal": choices.is_rehearsal,
        "target": str(base.target),
        "lengths": [base.training.lengths[side] for side in ("inputs", "targets")],
        "data_sets": data_sets,
        "wheels": choices.wheels,
    }
    write_json(folder.manifest, manifest)


def why_no_gpu() -> str | None:
    """Returns the cause and the fix, if this host shows that jax will find no GPU."""
    from meshrun.runtime.devices import hardware

    host = hardware.inspect_host()
    if not host.gpus:
        return (
            "this host has none. Rehearse in a new folder with --target cpu, or prepare for "
            "another host, such as with --target H100, and run it there."
        )
    return host.why_unusable("gpu")


def _check_target(choices: Choices) -> None:
    from meshrun.errors import UsageError
    from meshrun.layout import specs

    if not choices.target:
        if reason := why_no_gpu():
            raise ProofError(f"There is no GPU to prepare for: {reason}")
    elif not choices.is_rehearsal:
        try:
            target = specs.parse_target(choices.target)
        except UsageError as error:
            raise ProofError(
                f"Unknown GPU {choices.target!r}. Name one with no more memory than yours: L4 "
                "for 24 GB, A100 for 40 GB, or H100 for 80 GB."
            ) from error
        if (target.platform, target.count, target.has_bfloat16) != ("gpu", 1, True):
            raise ProofError(f"--target must be one GPU from Ampere on, or cpu, and not {target}.")


def _write_small_model(folder: Path, model: Model) -> None:
    import huggingface_hub

    folder.mkdir(exist_ok=True)
    try:
        for name in _HUB_FILES:
            shutil.copyfile(huggingface_hub.hf_hub_download(_HUB_MODEL, name), folder / name)
    except OSError as error:
        raise ProofError(f"The tokenizer of {_HUB_MODEL} cannot be fetched: {error}") from error
    config = folder / "config.json"
    write_json(config, read_json(config) | dataclasses.asdict(model))


def _jobs(
    folder: Folder, workload: workloads.Workload, data_sets: tuple[str, ...]
) -> dict[str, list[str]]:
    """Returns the flags of `meshrun prepare` for each job."""

    def model(gin_file: str, sizes: Model) -> list[str]:
        return [
            *(f"--gin_file=models/{gin_file}.gin", f"--vocabulary={folder.small_model}"),
            *(f"--gin_param={name} = {size}" for name, size in dataclasses.asdict(sizes).items()),
        ]

    small = model("t5.1.0.small", workload.small)
    jobs = {
        "base": [
            *model("t5.1.1.base", workload.base),
            *(f"--train_file={folder.text}", "--objective=span_corruption", "--dropout=0"),
            f"--batch_size={workload.batch_size}",
            f"--input_sequence_length={workload.input_length}",
            *("--precision=bfloat16", "--attention=fused", "--log_every=1"),
            f"--steps={workload.steps}",
            f"--gin_param=run.save_checkpoints_steps = {workload.save_every}",
            "--gin_param=run.keep_checkpoint_max = 2",
        ]
    }
    for name in data_sets:
        jobs[name] = [*small, f"--train_file={folder.pairs(name)}", *workload.pair_flags]
    # Every job has a training step. These never run theirs, so any pairs will do.
    unused = [f"--train_file={ROOT / 'meshrun' / 'demo' / 'train.tsv'}", "--steps=1"]
    shapes = ["--batch_size=32", "--input_sequence_length=128", "--target_sequence_length=64"]
    for name, beams in workload.searches.items():
        search = [f"--beam_size={beams}", "--length_penalty=1"] if beams > 1 else ["--beam_size=1"]
        jobs[name] = [*small, *unused, "--attention=plain", *shapes, "--max_decode_length=64"]
        jobs[name] += search
    return jobs
