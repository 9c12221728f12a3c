"""Keeps the libraries' start-up chatter off the console."""

import contextlib
import gc
import importlib
import logging
import os
import pkgutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

_LOGGERS = ("tensorflow", "absl", "jax", "jax._src.xla_bridge", "asyncio", "google.auth")
_LOG_LEVELS = ("TF_CPP_MIN_LOG_LEVEL", "TPU_STDERR_LOG_LEVEL", "GLOG_minloglevel")
_is_quiet = False
_owns_process = False  # A caller from Python keeps its own garbage collector and modules.


def silence(verbose: bool) -> None:
    """Silences the libraries for the whole command, unless `verbose`. Call it before they load."""
    global _is_quiet, _owns_process
    _is_quiet = not verbose
    _owns_process = True
    if verbose:
        logging.basicConfig(level=logging.INFO)
        return
    for variable in _LOG_LEVELS:
        os.environ.setdefault(variable, "3")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.simplefilter("ignore")
    _silence_loggers()


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Silences the libraries for one call from Python, then restores loggers and environment."""
    global _is_quiet
    was_quiet, _is_quiet = _is_quiet, True
    levels = {logger: logger.level for logger in _loggers()}
    added = {variable: "3" for variable in _LOG_LEVELS if variable not in os.environ}
    os.environ.update(added)
    _silence_loggers()
    try:
        yield
    finally:
        _is_quiet = was_quiet
        for variable in added:
            os.environ.pop(variable, None)
        for logger, level in levels.items():
            logger.setLevel(level)


def is_verbose() -> bool:
    return not _is_quiet


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Makes the import of a large library quiet, and a little faster."""
    if not _is_quiet:
        yield
        return
    is_outermost = _owns_process and gc.isenabled()  # An outer import has disabled the collector.
    try:
        with _fast_import() if is_outermost else contextlib.nullcontext(), stderr_held_back():
            yield
    finally:
        _silence_loggers()


def import_quietly(name: str) -> Any:
    """Imports a module, or the function in "module:function", as `importing` does."""
    with importing():
        return pkgutil.resolve_name(name if ":" in name else f"{name}:")


@contextlib.contextmanager
def _fast_import() -> Iterator[None]:
    # Keras, which TensorFlow imports, spends a third of a second on matplotlib if it finds it.
    modules: dict[str, Any] = sys.modules
    hides_matplotlib = modules.setdefault("matplotlib", None) is None
    gc.disable()  # Imports make millions of objects that live for good.
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        gc.set_threshold(100_000)  # So do graphs.
        if hides_matplotlib:
            del modules["matplotlib"]


def _loggers() -> list[logging.Logger]:
    importlib.import_module("absl.logging")  # Its logger must be its own class, not a plain one.
    return list(map(logging.getLogger, _LOGGERS))


def _silence_loggers() -> None:
    for logger in _loggers():
        logger.setLevel(logging.CRITICAL)


@contextlib.contextmanager
def stderr_held_back() -> Iterator[None]:
    """Hides stderr unless the block fails. C++ libraries write before they read a log level."""
    if not _is_quiet:
        yield
        return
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
