"""Fetches the packages that running a job needs, for a host that has only jax, and no network."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
from pathlib import Path

from prove_gpu.folder import ROOT, ProofError

_LEFT_OUT = {
    *("jax", "jaxlib", "numpy", "ml-dtypes"),  # The host has these.
    # Large, and only for what no part uses: buckets, the hub, reports, metrics and other formats.
    *("gcsfs", "s3fs", "huggingface-hub", "matplotlib", "jinja2", "rouge-score", "sacrebleu"),
    *("pyarrow", "tokenizers"),
}


def download(folder: Path, python: str) -> None:
    """Fetches the versions that are installed here, built for that version of Python."""
    shutil.rmtree(folder, ignore_errors=True)
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in _needed()]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}"]
    pip = [sys.executable, "-m", "pip", "download", "--disable-pip-version-check"]
    if subprocess.run([*pip, *options, f"--dest={folder}", *pins]).returncode:
        raise ProofError(f"pip could not fetch the wheels for Python {python}. It says why above.")


def _needed() -> list[str]:
    """Returns the packages of requirements-run.txt, and those that they require."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    lines = re.findall(r"(?m)^\w[^#\n]*", (ROOT / "requirements-run.txt").read_text())
    waiting, seen = list(map(Requirement, lines)), set()
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if name not in _LEFT_OUT and (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, importlib.metadata.requires(name) or [])
                waiting += [r for r in needs if not r.marker or r.marker.evaluate({"extra": extra})]
    return sorted({name for name, _ in seen})
