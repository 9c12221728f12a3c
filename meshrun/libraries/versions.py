"""Finds which libraries are installed, without importing them."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import sys
from pathlib import Path

_PREPARING_MODULES = ("tensorflow", "mesh_tensorflow", "t5", "gin")
_DISTRIBUTIONS = ("tensorflow", "t5", "gin-config", "jax", "jaxlib", "numpy", "sentencepiece")


def folder_of(package: str) -> Path | None:
    specification = importlib.util.find_spec(package)
    # A bare folder of that name, such as gin/ in meshrun's checkout, has no origin.
    return Path(specification.origin).parent if specification and specification.origin else None


def can_prepare() -> bool:
    """Whether the libraries that build a job are installed. Running one needs none of them."""
    return all(map(folder_of, _PREPARING_MODULES))


def has_tensorflow() -> bool:
    return folder_of("tensorflow") is not None


def has_estimator() -> bool:
    """Whether TensorFlow is installed and has Estimator, which it lost in 2.16."""
    version = installed("tensorflow")
    return bool(version) and tuple(map(int, version.split(".")[:2])) < (2, 16)


@functools.cache
def code_digest() -> str:
    """Returns a hash that changes with any code that preparing runs."""
    digest = hashlib.sha256(repr([sys.version, *map(installed, _DISTRIBUTIONS)]).encode())
    for package in ("meshrun", "mesh_tensorflow"):  # People patch Mesh-TF in place.
        folder = folder_of(package)
        for path in sorted(folder.rglob("*.py")) if folder else ():
            digest.update(path.read_bytes())
    return digest.hexdigest()


def installed(distribution: str) -> str:
    """Returns a distribution's version, or "" if it is not installed."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return ""
