"""Checks that the manual's own commands install a jax which compiles the fused kernels.

    python tools/checks/fresh_install.py PYTHON [run_only | full]

It makes a fresh environment with that Python, types the commands into it, and has XLA's GPU
compiler compile a job's fused step and its kernel check for an H100. It needs no GPU.

run_only, the default, follows docs/jobs.md, and the job is prepared by the Python that runs this
script. full follows docs/accelerators.md, and prepares the job in the new environment. Either
downloads CUDA's libraries, which take about 5 GB in a temporary folder.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = {"run_only": "jobs.md", "full": "accelerators.md"}
TARGET = "H100"
# T5 1.1 base's layers at their real sizes, one in each stack.
JOB = [
    *("--gin_file=models/t5.1.1.base.gin", "--gin_param=num_layers = 1", "--vocabulary=bytes"),
    *("--input_sequence_length=512", "--target_sequence_length=114", "--batch_size=8"),
    *(
        f"--train_file={ROOT / 'tests/fixtures/reference/train.tsv'}",
        "--steps=1",
        f"--target={TARGET}",
    ),
]


def install_commands(page: str) -> list[str]:
    """Returns the lines of the page's first block that installs, up to the doctor's."""
    blocks = re.findall(r"(?ms)^```text\n(.*?)^```", (ROOT / "docs" / page).read_text())
    lines = next(block for block in blocks if block.startswith("pip install")).splitlines()
    return [line for line in lines if line.startswith(("pip install", "meshrun doctor"))]


def check(python: str, route: str, folder: Path) -> None:
    source, fresh, job = folder / "source", folder / "venv", folder / "job"
    unneeded = shutil.ignore_patterns(".*", "tests", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, ignore=unneeded)
    subprocess.run([python, "-m", "venv", fresh], check=True)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {"PATH": f"{fresh / 'bin'}{os.pathsep}{os.environ['PATH']}", "PIP_QUIET": "1"}
    for command in install_commands(PAGES[route]):
        print(f"$ {command}", flush=True)
        subprocess.run(["bash", "-c", command], cwd=source, env=variables, check=True)

    def in_fresh(*arguments: object) -> None:
        command = [fresh / "bin" / "python", *map(str, arguments)]
        subprocess.run(command, cwd=folder, env=variables | {"JAX_PLATFORMS": "cpu"}, check=True)

    prepare = ["-m", "meshrun", "prepare", str(job), *JOB]
    if route == "full":
        in_fresh(*prepare)
    else:
        subprocess.run([sys.executable, *prepare], cwd=ROOT, check=True)
    in_fresh("-c", _COMPILE, job, TARGET)


_COMPILE = """
import platform, sys
from meshrun.libraries import quiet
quiet.silence(verbose=False)
import jax
from meshrun.job import job_files
from meshrun.layout import specs
from meshrun.runtime.devices import gpu_compiler, runtime
from meshrun.runtime.xla import programs
from meshrun.runtime.xla.device_mesh import DeviceMesh

runtime.select("cpu", None, None, strict=False)
jax.config.update("jax_enable_compilation_cache", False)
job, devices = job_files.load(sys.argv[1]), gpu_compiler.devices_of(specs.parse_target(sys.argv[2]))
(fused,) = [program for program in job.programs if program.request.forms.fused_attention]
mesh = DeviceMesh(fused.request.mesh, devices, True)
check = jax.jit(programs.deserialized(fused.kernel_check).call, out_shardings=mesh.sharding())
for name, compiled in [
    ("fused step", programs.TrainStep(fused, mesh, gpu_compiler.OPTIONS).compiled),
    ("kernel check", check.lower().compile(gpu_compiler.OPTIONS)),
]:
    calls = compiled.as_text().count('custom_call_target="__gpu$xla.gpu.triton"')
    if not calls:
        sys.exit(f"The compiled {name} calls no fused kernel.")
    print(
        f"Python {platform.python_version()}, jax {jax.__version__}: the {name} compiles for "
        f"{job.target}, with {calls} calls of the kernels."
    )
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python", help="the interpreter for the new environment")
    parser.add_argument("route", nargs="?", choices=PAGES, default="run_only")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            check(flags.python, flags.route, Path(scratch))
        except (subprocess.CalledProcessError, FileNotFoundError) as error:
            code = getattr(error, "returncode", None)
            sys.exit(f"The last command failed with code {code}." if code else str(error))
