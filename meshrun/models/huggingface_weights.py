"""The weight files of a Hugging Face folder: safetensors or PyTorch's, whole or in shards."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import safetensors.numpy

from meshrun.errors import blame_input
from meshrun.io import storage
from meshrun.models import torch_pickle

SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"
INDEX = ".index.json"


class Tensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, rows: int | None = None) -> np.ndarray:
        """Returns the whole tensor, or only its first `rows`."""


class _Safetensor(NamedTuple):
    path: str
    file: Any
    key: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.file.get_slice(self.key).get_shape())

    def read(self, rows: int | None = None) -> np.ndarray:
        if rows:
            return np.asarray(self.file.get_slice(self.key)[:rows])
        # The pages that a handle has read count as the process's memory until it is closed.
        with safetensors.safe_open(self.path, "numpy") as opened:
            return np.asarray(opened.get_tensor(self.key))


def file_names(folder: str) -> list[str]:
    """Returns the names of the weight files that Transformers would choose. Some may be absent."""
    present = storage.names_in(folder)
    return (
        _whole_or_indexed(folder, SAFETENSORS, present)
        or _by_name(r"model.*\.safetensors", present)
        or _whole_or_indexed(folder, PICKLE, present)
        or _by_name(r"pytorch_model-\d+-of-\d+\.bin", present)
    )


def tensors_in(path: str, name: str) -> dict[str, Tensor]:
    """Returns the tensors of a local file without reading their values. Messages call it `name`."""
    if not path.endswith(".safetensors"):
        return dict(torch_pickle.tensors_in(path, name))
    import ml_dtypes  # noqa: F401  It lets safetensors read bfloat16, and is slow to import.

    file = safetensors.safe_open(path, "numpy")
    return {key: _Safetensor(path, file, key) for key in file.keys()}  # noqa: SIM118  No dict.


def write(path: str, tensors: Mapping[str, np.ndarray]) -> None:
    """Writes a float32 safetensors file that PyTorch's libraries accept."""
    arrays = {key: np.ascontiguousarray(value, np.float32) for key, value in tensors.items()}
    storage.write(path, safetensors.numpy.save(arrays, metadata={"format": "pt"}))


def _whole_or_indexed(folder: str, name: str, present: list[str]) -> list[str]:
    if name in present:
        return [name]
    if name + INDEX not in present:
        return []
    path = os.path.join(folder, name + INDEX)
    with blame_input(f"{path} does not list the shards", "Download or copy it again."):
        return sorted(set(map(os.path.basename, storage.read_json(path)["weight_map"].values())))


def _by_name(pattern: str, present: list[str]) -> list[str]:
    """Returns the files that match, and any further shards that their names imply."""
    names = {name for name in present if re.fullmatch(pattern, name)}
    for name in sorted(names):
        if shard := re.fullmatch(r"(.+-)(\d{1,5})(-of-(\d{1,5})\.\w+)", name):
            numbers = range(1, int(shard[4]) + 1)
            names.update(f"{shard[1]}{n:0{len(shard[2])}d}{shard[3]}" for n in numbers)
    return sorted(names)
