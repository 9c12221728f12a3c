"""Reads the tensors in a file that `torch.save` wrote, without PyTorch.

Such a file is a pickle, which may name any function to call. Here the few names that describe
tensors stand for plain records, and any other name is refused, so no code of the file's runs.
"""

import collections
import pickle
import struct
import zipfile
from typing import IO, Any, NamedTuple

import numpy as np

from meshrun.errors import UsageError

_DTYPES = {
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "DoubleStorage": "float64",
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of two fields that follow it.


class _Storage(NamedTuple):
    key: str
    dtype: str


class _View(NamedTuple):
    storage: _Storage
    offset: int  # In elements, as the strides are.
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class PickledTensor(NamedTuple):
    path: str
    start: int  # Of its storage in the file, in bytes.
    size: int
    view: _View

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.view.shape)

    def read(self, rows: int | None = None) -> np.ndarray:
        return np.array(self.memory_map()[:rows], order="C")

    def memory_map(self) -> np.ndarray:
        """Returns the values without reading them. numpy checks that they lie in the file."""
        dtype = np.dtype(self.view.storage.dtype)
        content = np.memmap(self.path, np.uint8, "r", self.start, self.size)
        strides = [stride * dtype.itemsize for stride in self.view.strides]
        return np.ndarray(self.shape, dtype, content, self.view.offset * dtype.itemsize, strides)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], name: str) -> None:
        super().__init__(file)
        self._name = name
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *fields: _View(*fields[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        raise UsageError(
            f"{self._name} asks for {module}.{name}, and meshrun takes only floating-point tensors "
            "from a pickle. If you trust the file, load it in Transformers and save it again."
        )

    def persistent_load(self, reference: Any) -> _Storage:
        _, dtype, key, *_ = reference
        if dtype not in _DTYPES.values():
            raise ValueError("a tensor has no type")
        return self.storages.setdefault(key, _Storage(key, dtype))


def tensors_in(path: str, name: str) -> dict[str, PickledTensor]:
    """Returns a file's tensors without reading their values. Messages call the file `name`."""
    import ml_dtypes  # noqa: F401  It gives numpy bfloat16, and is slow to import.

    with open(path, "rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        views, spans = (_from_zip if is_zip else _from_legacy)(file, name)
    if not isinstance(views, dict) or not all(isinstance(v, _View) for v in views.values()):
        raise ValueError("it holds something other than named tensors")
    tensors = {k: PickledTensor(path, *spans[view.storage.key], view) for k, view in views.items()}
    for tensor in tensors.values():
        tensor.memory_map()  # So that a file which was cut short shows now.
    return tensors


def _from_zip(file: IO[bytes], name: str) -> tuple[Any, dict[str, tuple[int, int]]]:
    """Reads the format of PyTorch 1.6 and later: one uncompressed member for each storage."""
    archive = zipfile.ZipFile(file)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
        raise ValueError("it was saved on a big-endian machine")
    unpickler = _Unpickler(archive.open(members["data.pkl"]), name)
    views = unpickler.load()
    spans = {}
    for key in unpickler.storages:
        member = members[f"data/{key}"]
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was compressed after PyTorch saved it")
        file.seek(member.header_offset)
        skipped = sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
        spans[key] = (file.tell() + skipped, member.file_size)
    return views, spans


def _from_legacy(file: IO[bytes], name: str) -> tuple[Any, dict[str, tuple[int, int]]]:
    """Reads the earlier format: five pickles in a row, then each storage after its length."""
    if _Unpickler(file, name).load() != _LEGACY_MAGIC:
        raise ValueError("PyTorch did not write it")
    _Unpickler(file, name).load()  # The format's version.
    if not _Unpickler(file, name).load()["little_endian"]:
        raise ValueError("it was saved on a big-endian machine")
    unpickler = _Unpickler(file, name)
    views = unpickler.load()
    spans = {}
    for key in _Unpickler(file, name).load():
        (count,) = struct.unpack("<q", file.read(8))
        size = count * np.dtype(unpickler.storages[key].dtype).itemsize
        spans[key] = (file.tell(), size)
        file.seek(size, 1)
    return views, spans
