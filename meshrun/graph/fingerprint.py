"""A digest of a Mesh-TF graph that changes whenever its lowering could.

Whatever the config or a user's layer does ends up in the graph, so the graph is the cache
key. The exception is a user's own TensorFlow function inside an op, which can read anything
when it is lowered. Such a graph has no fingerprint and is lowered afresh every time.
"""

import functools
import hashlib
import types
from typing import Any

import numpy as np

from meshrun.libraries import versions
from meshrun.libraries.compat import mtf, tf

_LIBRARIES = ("mesh_tensorflow", "tensorflow", "meshrun", "builtins")
_PLAIN = (bool, int, float, str, bytes, type(None), mtf.Shape, mtf.Dimension, tf.DType, type(...))
# Names, and what is used only while the graph is being built.
_IRRELEVANT = {
    *("_name", "_mesh", "_master", "_grad_function", "_grad_fn", "_forward_operations"),
    *("_cond_fn", "_body_fn", "_splittable_dims", "_unsplittable_dims"),
}


class _OpaqueError(Exception):
    pass


def fingerprint(operations: list[Any], outputs: dict[str, Any], tf_graph: Any) -> str | None:
    """Returns the digest, or None. `tf_graph` has the plain TensorFlow ops, such as the rate."""
    digest = _Digest()
    try:
        digest.add([versions.code_digest(), operations, outputs])
    except (_OpaqueError, RecursionError):
        return None
    digest.hash.update(tf_graph.as_graph_def().SerializeToString(deterministic=True))
    return digest.hash.hexdigest()


class _Digest:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self._numbers: dict[Any, int] = {}

    def add(self, value: Any) -> None:
        self.hash.update(f"<{type(value).__name__}>".encode())
        if isinstance(value, _PLAIN):
            self.hash.update(repr(value).encode())
        elif isinstance(value, list | tuple | dict):
            self.hash.update(b"%d" % len(value))
            for item in value.items() if isinstance(value, dict) else value:
                self.add(item)
        elif isinstance(value, mtf.Tensor):
            self.add(self._numbers[value] if self._is_known(value) else [value.shape, value.dtype])
        elif isinstance(value, mtf.Operation):
            _require_library(type(value).__module__)
            state = {name: x for name, x in vars(value).items() if name not in _IRRELEVANT}
            self.add(self._numbers[value] if self._is_known(value) else state)
        else:
            self.add(_parts(value))

    def _is_known(self, node: Any) -> bool:
        """Numbers nodes as they are met, so that a second meeting describes the wiring."""
        known = node in self._numbers
        self._numbers.setdefault(node, len(self._numbers))
        return known


def _parts(value: Any) -> Any:
    if isinstance(value, mtf.VariableDType):
        return vars(value)
    if isinstance(value, tf.Tensor) and not hasattr(value, "numpy"):
        return value.name
    if isinstance(value, np.ndarray | np.generic | tf.Tensor):
        array = np.asarray(value)
        return [str(array.dtype), array.shape, array.tobytes()]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if not isinstance(value, types.FunctionType):
        raise _OpaqueError
    # Not __module__, which functools.wraps copies from the function inside.
    module = value.__globals__.get("__name__", "")
    _require_library(module)
    if module.startswith("tensorflow"):
        _require_library(value.__module__)
        return [value.__module__, value.__qualname__]
    code = value.__code__
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    return [module, code.co_qualname, code.co_firstlineno, code.co_code, value.__defaults__, cells]


def _require_library(module: str) -> None:
    if module.partition(".")[0] not in _LIBRARIES:
        raise _OpaqueError
