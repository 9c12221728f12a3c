"""Runs `t5_mesh_transformer` from the environment that tools/original/install creates."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "fixtures"
ENVIRONMENT = ROOT / ".venv-original"
STEP_LINE = re.compile(r"step, tf_loss\[([^\]]+)\]")


def command(arguments: Sequence[str]) -> list[str]:
    python = ENVIRONMENT / "bin" / "python"
    if not python.exists():
        raise SystemExit("The original is not installed. Run tools/original/install first.")
    return [str(python), "-m", "t5.models.mesh_transformer_main", *arguments]


def benchmark_command(model_dir: Path, files: Sequence[str], bindings: Sequence[str]) -> list[str]:
    """For t5-small on one CPU, with the task of tools/original/benchmark_task.py."""
    common = [
        "MIXTURE_NAME = 'benchmark'",
        "run.mesh_shape = 'model:1,batch:1'",
        "run.mesh_devices = ['cpu:0']",
    ]
    arguments = [
        "--module_import=benchmark_task",
        f"--model_dir={model_dir}",
        *(f"--gin_file={name}" for name in ("dataset.gin", "models/t5.1.0.small.gin", *files)),
        *(f"--gin_param={binding}" for binding in (*common, *bindings)),
    ]
    return command(arguments)


def environment() -> dict[str, str]:
    folders = [DATA / "reference", DATA / "cases", ROOT / "tools" / "original"]
    return {**os.environ, "NO_GCE_CHECK": "true", "PYTHONPATH": os.pathsep.join(map(str, folders))}


def run(arguments: Sequence[str]) -> str:
    """Runs it in tests/fixtures with the toy task registered, and returns its log."""
    toy = ["--module_import=toy_task", f"--gin_location_prefix={DATA}/reference,{DATA}/cases"]
    result = subprocess.run(
        command([*toy, *arguments]), cwd=DATA, env=environment(), capture_output=True, text=True
    )
    if result.returncode:
        raise SystemExit(f"The original failed:\n{result.stderr[-3000:]}")
    return result.stderr
