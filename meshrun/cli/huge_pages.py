"""Has the C library ask for huge pages, which it can be told only as a process starts.

XLA maps a step's scratch memory afresh for every step on a CPU. In pages of 4 KiB, faulting it in
takes a sixth of the step.
"""

import contextlib
import os
import platform
import sys
from pathlib import Path

_VARIABLE, _TUNABLE = "GLIBC_TUNABLES", "glibc.malloc.hugetlb"
_KERNEL_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def restart_with_them() -> None:
    """Starts this same process over, unless that would change nothing or the user has chosen."""
    tunables = os.environ.get(_VARIABLE, "")
    with contextlib.suppress(OSError):
        is_on_request = "[madvise]" in _KERNEL_SETTING.read_text()
        if is_on_request and _TUNABLE not in tunables and platform.libc_ver()[0] == "glibc":
            wanted = ":".join(filter(None, [tunables, f"{_TUNABLE}=1"]))
            arguments = [sys.executable, *sys.orig_argv[1:]]
            os.execve(sys.executable, arguments, {**os.environ, _VARIABLE: wanted})
