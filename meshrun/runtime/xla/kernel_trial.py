"""Runs the kernels' check program on one device, in a process of its own.

A kernel that makes an illegal access ruins its process's CUDA context, and one that hangs cannot be
stopped from within. Parent and child are both here, and share a temporary folder.
"""

import contextlib
import enum
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np

from meshrun.errors import summarize
from meshrun.libraries import quiet
from meshrun.runtime.xla import out_of_memory

# Rounding to bfloat16, or to TF32 in a GPU's float32 products, stays below a quarter of this.
TOLERANCE = 0.03
PATIENCE_SECONDS = 300
_SECONDS_TO_DIE = 10  # A process that is stuck in the driver outlives even SIGKILL.
_COMMAND = (sys.executable, "-P", "-m", "meshrun.runtime.xla.kernel_trial")
_PROGRAM, _VERDICT = "program", "verdict"
_ILLEGAL_ACCESS = re.compile(r"(ILLEGAL|MISALIGNED)_(ADDRESS|INSTRUCTION)|illegal memory access")


class Outcome(enum.Enum):
    PASSED = "passed"
    WRONG = "wrong"
    ILLEGAL_ACCESS = "illegal access"
    FAILED = "failed"  # In a way that need not happen again, such as a hang or a full disk.
    NO_DEVICE = "no device"  # The process could not use the device, so the kernels were not tried.


class Verdict(msgspec.Struct, frozen=True):
    outcome: Outcome
    problem: str = ""  # A clause that follows "fused attention".

    @property
    def is_lasting(self) -> bool:
        return self.outcome in (Outcome.PASSED, Outcome.WRONG, Outcome.ILLEGAL_ACCESS)


def in_new_process(program: bytes, device: Any) -> Verdict:
    """Tries the program in a child, which takes only the memory that it needs of the device."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "JAX_PLATFORMS": "cuda" if device.platform == "gpu" else device.platform,
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    output = sys.__stderr__ if quiet.is_verbose() else subprocess.DEVNULL
    with contextlib.ExitStack() as scope:
        try:
            folder = Path(scope.enter_context(tempfile.TemporaryDirectory(prefix="meshrun-")))
            (folder / _PROGRAM).write_bytes(program)
            _write_verdict(folder, Verdict(Outcome.NO_DEVICE))
            child = subprocess.Popen(
                [*_COMMAND, str(folder), str(device.local_hardware_id or 0)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
            )
        except OSError:
            return Verdict(Outcome.NO_DEVICE)
        ending = _wait_for(child)
        verdict = msgspec.json.decode((folder / _VERDICT).read_bytes(), type=Verdict)
    return Verdict(Outcome.FAILED, ending) if verdict == Verdict(Outcome.FAILED) else verdict


def in_this_process(program: bytes, device: Any) -> Verdict:
    """Runs the program, which returns the kernels' largest error against plain attention."""
    try:
        with jax.default_device(device):
            error = float(jax.jit(jax.export.deserialize(bytearray(program)).call)())
    except (RuntimeError, ValueError) as failure:
        if _ILLEGAL_ACCESS.search(str(failure)):
            return Verdict(Outcome.ILLEGAL_ACCESS, f"made an illegal access ({_reason(failure)})")
        if out_of_memory.is_anywhere(failure):
            return Verdict(Outcome.NO_DEVICE, f"could not be checked ({_reason(failure)})")
        return Verdict(Outcome.FAILED, does_not_compile(failure))
    if error <= TOLERANCE:
        return Verdict(Outcome.PASSED)
    return Verdict(Outcome.WRONG, f"differs from the plain form by {error:.0%} on a small input")


def does_not_compile(failure: BaseException) -> str:
    return f"does not compile under jax {jax.__version__} ({_reason(failure)})"


def _reason(failure: BaseException) -> str:
    return summarize(failure)[:200].rstrip(".")


def _wait_for(child: "subprocess.Popen[bytes]") -> str:
    """Waits for the child or kills it. Returns the problem to report if it left no verdict."""
    try:
        code = child.wait(PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return f"did not finish its check in {PATIENCE_SECONDS} s"
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_SECONDS_TO_DIE)
    cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    return f"ended the process that checked it ({cause}; --verbose shows more)"


def _write_verdict(folder: Path, verdict: Verdict) -> None:
    """Replaces the verdict atomically, since the child can die at any moment."""
    (folder / "new").write_bytes(msgspec.json.encode(verdict))
    (folder / "new").replace(folder / _VERDICT)


def _serve(folder: Path, gpu: str) -> None:
    """Runs in the child. Before each stage it writes the verdict that holds if it dies there."""
    signal.alarm(2 * PATIENCE_SECONDS)  # In case it hangs, and its parent has been killed.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    jax.config.update("jax_cuda_visible_devices", gpu)
    device = jax.devices()[0]
    square = jax.device_put(np.ones((128, 128), np.float32), device)
    (square @ square).block_until_ready()  # What fails so far is no fault of the kernels.
    _write_verdict(folder, Verdict(Outcome.FAILED))
    _write_verdict(folder, in_this_process((folder / _PROGRAM).read_bytes(), device))
    os._exit(0)  # An orderly exit can hang on a ruined context.


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), sys.argv[2])
