"""Keeps the libraries' start-up chatter off the console."""

import contextlib
import gc
import importlib
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any


def silence(verbose: bool) -> None:
    """Must come before the libraries load."""
    if verbose:
        logging.basicConfig(level=logging.INFO)
        return
    for variable in ("TF_CPP_MIN_LOG_LEVEL", "TPU_STDERR_LOG_LEVEL", "GLOG_minloglevel"):
        os.environ.setdefault(variable, "3")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.simplefilter("ignore")


def load_libraries(verbose: bool) -> None:
    """Imports TensorFlow and the rest, which takes seconds; --help never gets here."""
    silence(verbose)
    if "meshrun.compat" not in sys.modules:
        gc.disable()  # Imports make millions of objects that live for good.
        try:
            with contextlib.nullcontext() if verbose else _stderr_held_back():
                _import_without_plotting("meshrun.compat")
        finally:
            gc.freeze()
            gc.enable()
            gc.set_threshold(100_000)  # So do graphs.
    for name in () if verbose else ("tensorflow", "absl", "jax", "jax._src.xla_bridge"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


def _import_without_plotting(name: str) -> None:
    """Keras, which TensorFlow imports, spends a third of a second on matplotlib if it finds it."""
    modules: dict[str, Any] = sys.modules
    is_hidden = modules.setdefault("matplotlib", None) is None
    try:
        importlib.import_module(name)
    finally:
        if is_hidden:
            del modules["matplotlib"]


@contextlib.contextmanager
def _stderr_held_back() -> Iterator[None]:
    """TensorFlow's C++ code writes before it has read its log level. Shown if the import fails."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held:
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
