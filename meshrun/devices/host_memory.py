"""Hands the host's freed memory back to the system."""

import contextlib
import ctypes
import gc


def release_freed() -> None:
    """Tracing and compiling leave hundreds of MiB that glibc would keep through the whole run."""
    gc.collect()
    with contextlib.suppress(AttributeError, OSError):  # Other C libraries have no such call.
        ctypes.CDLL(None).malloc_trim(0)
