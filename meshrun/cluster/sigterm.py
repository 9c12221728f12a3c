"""Keeps jax's SIGTERM handler out of the way, except while a training loop listens to it.

`jax.distributed.initialize` installs a handler in C that only sets a flag, so the process ignores
`kill`. Python's `signal` module can neither read that handler nor put it back; `sigaction` can.
"""

import contextlib
import ctypes
import signal
from collections.abc import Iterator

_ACTION_BYTES = 256  # More than any C library's `struct sigaction`, which is only carried here.
_jaxs_action: bytes | None = None


@contextlib.contextmanager
def kept_from_jax() -> Iterator[None]:
    """Saves the handler that the block installs, and puts the earlier one back."""
    global _jaxs_action
    before = _exchange(None)
    try:
        yield
    finally:
        _jaxs_action = _exchange(before)


@contextlib.contextmanager
def handled_by_jax() -> Iterator[None]:
    """Installs jax's saved handler for the block. Without one, it changes nothing."""
    before = _exchange(_jaxs_action)
    try:
        yield
    finally:
        _exchange(before)


def _exchange(action: bytes | None) -> bytes:
    """Sets SIGTERM's action, unless `action` is None, and returns the previous one."""
    previous = ctypes.create_string_buffer(_ACTION_BYTES)
    ctypes.CDLL(None).sigaction(signal.SIGTERM, action, previous)
    return previous.raw
