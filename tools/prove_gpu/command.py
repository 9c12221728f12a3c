"""Proves meshrun on one GPU, from Ampere on, and writes a file of results to send to us.

    python tools/prove_gpu run FOLDER       # Prepares if it must. Run it again to go on.
    python tools/prove_gpu prepare FOLDER --target H100 --wheels 3.12    # For a bare host.
    python tools/prove_gpu table FOLDER/results.json
    python tools/prove_gpu compile L4       # Needs no GPU: do the kernels compile for one?

docs/verification.md#proving-a-gpu describes the parts.
"""

import argparse
import os
import platform
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prove_gpu import context, parts, results, table
from prove_gpu.folder import Folder, ProofError, read_json
from prove_gpu.prepare import Choices, prepare
from prove_gpu.runner import PATIENCE, Runner


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if a part has failed, or 2 if nothing could be done."""
    flags = _parser().parse_args(arguments)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # So that the part is ended too.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        return flags.action(flags) or 0
    except (ProofError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def _run(flags: argparse.Namespace) -> int:
    folder, torch_python = flags.folder, shutil.which(flags.torch_python)
    if not torch_python:
        raise ProofError(f"{flags.torch_python} is no program. Name a Python with --torch_python.")
    if not folder.manifest.exists():
        _prepare(flags)
    prepared = read_json(folder.manifest)
    _check_prepared(prepared, flags)
    environment = _on_one_device(prepared["rehearsal"]) | {"HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory(prefix="prove-gpu-") as unpacked:
        shutil.unpack_archive(folder.jobs, Path(unpacked, context.JOBS))
        for wheel in folder.wheels.glob("*.whl") if prepared["wheels"] else ():
            # That is all the installing that these need, and it takes no pip.
            shutil.unpack_archive(wheel, Path(unpacked, context.PACKAGES), "zip")
        runner = Runner(folder, os.path.abspath(torch_python), Path(unpacked), environment)
        machine = runner.run(parts.MACHINE, 60 * parts.MACHINE.minutes * PATIENCE)
        if machine.status != results.DONE:
            raise ProofError(machine.error or "jax did not start in time. Try `meshrun doctor`.")
        saved = results.Results(folder.results, machine.figures, prepared)
        possible = [part for part in parts.PARTS if part.name != "pairs" or prepared["data_sets"]]
        is_wanted = flags.parts.__contains__ if flags.parts else saved.is_pending
        wanted = [part for part in possible if is_wanted(part.name)]
        runner.run_all(wanted, saved, flags.minutes - machine.seconds / 60)
    print(f"\n{table.markdown(saved.parts)}\nThe results are in {folder.results}.")
    if left := [part.name for part in possible if saved.is_pending(part.name)]:
        print(f"To go on with {', '.join(left)}, run it again without --parts.")
    failed = [n for n in saved.parts if saved.parts[n]["status"] != results.DONE and n not in left]
    if failed:
        print(f"To try again what did not succeed, add: --parts {' '.join(failed)}")
    return int(bool(failed))


def _check_prepared(prepared: dict[str, Any], flags: argparse.Namespace) -> None:
    here = ".".join(platform.python_version_tuple()[:2])
    if prepared["wheels"] not in (None, here):
        raise ProofError(
            f"The folder has packages for Python {prepared['wheels']}, and this is {here}. "
            f"Use that Python, or prepare again with --wheels {here}."
        )
    if (flags.data or "pairs" in (flags.parts or ())) and not prepared["data_sets"]:
        raise ProofError("The folder was prepared without pairs. Run `prepare` with --data.")
    if flags.target and Choices(flags.target).is_rehearsal != prepared["rehearsal"]:
        raise ProofError(f"The folder was prepared for {prepared['target']}. Name a new one.")


def _prepare(flags: argparse.Namespace) -> None:
    choices = Choices(flags.target, flags.text, flags.data, getattr(flags, "wheels", None))
    prepare(flags.folder, choices, _on_one_device(choices.is_rehearsal))
    size = sum(path.stat().st_size for path in flags.folder.path.rglob("*") if path.is_file())
    print(f"Prepared {flags.folder.path}: {size / 2**20:.0f} MiB.", flush=True)


def _print_table(flags: argparse.Namespace) -> None:
    try:
        print(table.markdown(results.read(flags.file)), end="")
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise ProofError(f"{flags.file} is damaged ({error!r}). Ask for it again.") from error


def _compile(flags: argparse.Namespace) -> None:
    import gpu_compiler_path

    os.environ["JAX_PLATFORMS"] = "cpu"
    sys.path.append(str(gpu_compiler_path.FOLDER))
    from meshrun.libraries import quiet

    quiet.silence(verbose=False)
    from prove_gpu import kernels

    kernels.compile_for(flags.gpu, every_layer=not flags.quick)


def _on_one_device(is_rehearsal: bool) -> dict[str, str]:
    """Returns this environment, with only its first GPU in sight, or for a rehearsal none."""
    if is_rehearsal:
        return {**os.environ, "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return {**os.environ, "CUDA_VISIBLE_DEVICES": first}


def _minutes(text: str) -> float:
    if not float(text) >= 1:
        raise argparse.ArgumentTypeError("a run needs at least 1 minute")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python tools/prove_gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    stages = parser.add_subparsers(required=True, metavar="STAGE")
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("folder", type=lambda name: Folder(Path(name).resolve()))
    shared.add_argument("--target", help="the GPU, if it is not here, or cpu to rehearse")
    shared.add_argument("--text", type=Path, help="plain text, with blank lines between documents")
    shared.add_argument("--data", type=Path, help="a folder with GLUE's SST-2 and MRPC")

    run = stages.add_parser("run", parents=[shared], help="run the parts that have no result")
    run.set_defaults(action=_run)
    names = [part.name for part in parts.PARTS]
    run.add_argument("--parts", nargs="+", choices=names, help="run these, even if they have run")
    run.add_argument("--minutes", type=_minutes, default=20, help="end by then (default: 20)")
    run.add_argument("--torch_python", default=sys.executable, help="has PyTorch and Transformers")

    ahead = stages.add_parser("prepare", parents=[shared], help="make the folder for another host")
    ahead.set_defaults(action=_prepare)
    ahead.add_argument("--wheels", metavar="PYTHON", help="add packages for it, such as for 3.12")

    printing = stages.add_parser("table", help="print a file of results as Markdown")
    printing.set_defaults(action=_print_table)
    printing.add_argument("file", type=Path)

    compiling = stages.add_parser("compile", help="compile the kernels for a GPU that is not here")
    compiling.set_defaults(action=_compile)
    compiling.add_argument("gpu")
    compiling.add_argument("--quick", action="store_true", help="only two of the short layers")
    return parser
