"""What a part is given, and the entry point of its process.

    python -m prove_gpu.context MODULE:FUNCTION SCRATCH

A part is a function of a `Context` that yields dictionaries of figures. Each is saved at once.
"""

import dataclasses
import os
import pkgutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prove_gpu import results, workloads
from prove_gpu.folder import ROOT, Folder, ProofError, read_json, write_json

CONTEXT, FIGURES, ERROR = "context.json", "figures.json", "error.json"  # In the scratch folder.
JOBS, PACKAGES = "jobs", "packages"  # In the unpacked folder.
Figures = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Context:
    folder: Folder
    scratch: Path  # The part's own, which is deleted after it.
    unpacked: Path  # Has the folder's jobs and packages.
    torch_python: str
    torch_environment: Mapping[str, str]  # Without the packages that were carried for meshrun.

    def job(self, name: str) -> Path:
        return self.unpacked / JOBS / name

    def figures_of(self, part: str) -> Figures:
        """Returns what another part has saved, which may be nothing."""
        saved = results.read(self.folder.results) if self.folder.results.exists() else {}
        return saved.get(part, {}).get("figures", {})

    @property
    def prepared(self) -> dict[str, Any]:
        return read_json(self.folder.manifest)

    @property
    def workload(self) -> workloads.Workload:
        return workloads.REHEARSAL if self.prepared["rehearsal"] else workloads.FULL


def with_path(environment: Mapping[str, str], *folders: Path) -> dict[str, str]:
    """Returns the environment, with the folders first among those that Python imports from."""
    path = [*map(str, folders), *filter(None, [environment.get("PYTHONPATH")])]
    return {**environment, "PYTHONPATH": os.pathsep.join(path)}


def _run(function: str, scratch: Path) -> None:
    given = read_json(scratch / CONTEXT)
    folder, unpacked = Folder(Path(given["folder"])), Path(given["unpacked"])
    context = Context(folder, scratch, unpacked, given["torch_python"], dict(os.environ))
    if given["uses_meshrun"]:
        folders = (unpacked / PACKAGES, ROOT)
        sys.path[:0] = map(str, folders)
        os.environ.update(with_path(os.environ, *folders))
    figures: Figures = {}
    try:
        for more in pkgutil.resolve_name(function)(context):
            figures |= more
            write_json(scratch / FIGURES, figures)
    except subprocess.CalledProcessError as error:  # That program has said why, in the log.
        sys.exit(f"The program ended with code {error.returncode}.")
    except Exception as error:
        kind = "" if isinstance(error, ProofError) else f"{type(error).__name__}: "
        write_json(scratch / ERROR, f"{kind}{error}")
        raise


if __name__ == "__main__":
    _run(sys.argv[1], Path(sys.argv[2]))
