"""Packs what the workers need: this copy of meshrun, and the user's files."""

from __future__ import annotations

import base64
import glob
import hashlib
import importlib.metadata
import os
import tarfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from meshrun.errors import UsageError

_PACKAGE = Path(__file__).resolve().parent.parent
_CHECKOUT = ("meshrun", "gin", "setup.py", "requirements-run.txt", "pyproject.toml", "README.md")
_WHEEL_METADATA = ("METADATA", "WHEEL", "entry_points.txt")
# A copy from here would replace what an earlier run wrote on the workers.
_OUTPUT_FLAGS = (
    "--model_dir",
    "--output_file",
    "--export_dir",
    "--save_predictions",
    "--save_program",
    "--eval_summary_dir",
)


def pack(archive: Path, folder: Path, names: Sequence[str]) -> None:
    def without_caches(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if {"__pycache__", ".git", ".venv"} & set(Path(entry.name).parts) else entry

    # What a link points to is not on the workers.
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
        for name in names:
            tar.add(folder / name, name, filter=without_caches)


def pack_meshrun(archive: Path) -> str:
    """Packs the code that is running now. Returns the path in the archive that pip installs."""
    if all((_PACKAGE.parent / name).exists() for name in _CHECKOUT):
        pack(archive, _PACKAGE.parent, _CHECKOUT)
        return "."
    wheel = _wheel_of_install(archive.parent)
    pack(archive, wheel.parent, [wheel.name])
    return wheel.name


def _wheel_of_install(folder: Path) -> Path:
    """Makes a wheel of the installed files. Its metadata keeps the pins of the first wheel."""
    found = importlib.metadata.distributions(name="meshrun", path=[str(_PACKAGE.parent)])
    installed = next(iter(found), None)
    if not (installed and installed.files and installed.read_text("WHEEL")):
        raise UsageError(
            f"{_PACKAGE} is neither in a checkout nor installed from a wheel, so it cannot be "
            "copied to the workers. Install meshrun with pip, or give --skip_setup."
        )
    name = f"meshrun-{installed.version}"
    members = {
        file.as_posix(): file.read_binary()
        for file in installed.files
        if (file.parts[0] == "meshrun" and file.suffix != ".pyc")
        or (file.parts[0] == f"{name}.dist-info" and file.name in _WHEEL_METADATA)
    }
    record = f"{name}.dist-info/RECORD"
    rows = [f"{path},sha256={_digest(content)},{len(content)}" for path, content in members.items()]
    members[record] = "\n".join([*rows, f"{record},,\n"]).encode()
    wheel = folder / f"{name}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as contents:
        for path, content in members.items():
            contents.writestr(path, content)
    return wheel


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")


def users_files(command: list[str], further: Sequence[str]) -> list[str]:
    """Returns the paths to copy. Modules and gin files name each other, so all that are here go."""
    paths = {*glob.glob("*.py"), *glob.glob("*.gin"), *further}
    for path in _named_paths(command):
        if not is_inside(path):
            print(f"Not copying {path}, which is not relative to this folder. Workers need it too.")
        elif Path(path) != Path():
            paths.add(path)
    return sorted(set(map(os.path.normpath, paths)))


def is_inside(path: str) -> bool:
    return not os.path.isabs(path) and os.pardir not in Path(path).parts


def _named_paths(command: list[str]) -> Iterator[str]:
    """Yields what exists here of all that the command's words may name."""
    flag = ""
    for word in command[2:] if command[0] == "meshrun" else command:
        if word.startswith("-"):
            flag, _, word = word.partition("=")
        if flag == "--module_import":
            package = word.partition(".")[0]
            yield from filter(os.path.isdir, [package])
        elif word and flag not in _OUTPUT_FLAGS:
            for name in word.split(",") if flag == "--gin_location_prefix" else [word]:
                yield from [name] if os.path.exists(name) else glob.glob(name, recursive=True)
        if word:
            flag = ""
