"""Checks the fused attention kernels on the real device, before a program uses them."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from typing import Any

import jax
import msgspec

from meshrun.cluster import hosts
from meshrun.errors import MeshrunError
from meshrun.io import cache, console
from meshrun.libraries import jax_support
from meshrun.runtime.devices import hardware
from meshrun.runtime.xla import kernel_trial, out_of_memory, programs
from meshrun.runtime.xla.kernel_trial import Outcome, Verdict

_VERDICTS = "kernel_checks"  # A folder of the cache.


class KernelError(MeshrunError):
    """The kernels cannot be used. The message is a clause that says why."""


def check(step: programs.PlacedProgram) -> None:
    """Raises `KernelError` on every host, unless the kernels are right on a device of each."""
    if step.portable.kernel_check is None:
        return
    programs.deserialized(step.portable.kernel_check)  # Plain attention would not mend this.
    program, device = step.portable.kernel_check.content, step.mesh.mesh.local_devices[0]
    key = _key(program, device)
    verdict = _cached_verdict(key) or _remember(key, kernel_trial.in_new_process(program, device))
    verdicts = _gather(verdict)
    outcomes = {one.outcome for one in verdicts}
    if Outcome.NO_DEVICE in outcomes and outcomes <= {Outcome.NO_DEVICE, Outcome.PASSED}:
        # On all hosts, since GPU hosts compile together.
        verdicts = _gather(_check_here(key, program, device))
    if problem := next((one.problem for one in verdicts if one.problem), None):
        raise KernelError(problem)


def _check_here(key: str, program: bytes, device: Any) -> Verdict:
    """Runs the check in this process, for a GPU that is in exclusive mode or is full."""
    console.detail("No second process can use the device, so this one checks the kernels.")
    verdict = _remember(key, kernel_trial.in_this_process(program, device))
    if verdict.outcome is Outcome.ILLEGAL_ACCESS:
        raise MeshrunError(
            f"Fused attention {verdict.problem}, after which this process cannot use the GPU. "
            "Run again with --attention=plain."
        )
    return verdict


def _key(program: bytes, device: Any) -> str:
    """Returns all that a verdict depends on."""
    software = [jax.__version__, jax_support.problem(), device.client.platform_version]
    machine = [device.device_kind, hardware.inspect_host().driver, os.environ.get("XLA_FLAGS")]
    return repr([hashlib.sha256(program).hexdigest(), kernel_trial.TOLERANCE, software, machine])


def _cached_verdict(key: str) -> Verdict | None:
    if (content := cache.read(_VERDICTS, key)) is None:
        return None
    verdict = msgspec.json.decode(content, type=Verdict)
    if not verdict.problem:
        return verdict
    folder = cache.shared_folder(_VERDICTS)
    folders = f"{folder} and {cache.folder(_VERDICTS)}" if folder else cache.folder(_VERDICTS)
    again = f" (in an earlier check; to repeat it, delete {folders})"
    return Verdict(verdict.outcome, verdict.problem + again)


def _remember(key: str, verdict: Verdict) -> Verdict:
    if verdict.is_lasting:
        cache.write(_VERDICTS, key, msgspec.json.encode(verdict))
    return verdict


def _gather(verdict: Verdict) -> list[Verdict]:
    return msgspec.convert(hosts.gather(msgspec.to_builtins(verdict)), list[Verdict])


@contextlib.contextmanager
def blame_kernels(step: programs.PlacedProgram) -> Iterator[None]:
    """Raises `KernelError` if the step does not compile. The check tried only small sizes."""
    try:
        yield
    except jax.errors.JaxRuntimeError as failure:
        if step.portable.kernel_check is None or out_of_memory.is_anywhere(failure):
            raise
        raise KernelError(kernel_trial.does_not_compile(failure)) from failure


def announce_failure(error: KernelError, attention: str) -> None:
    """Says that plain attention takes over, or raises if --attention insists on the kernels."""
    wrong = jax_support.problem()
    cause = f" The likely cause is that {wrong}. Run: {jax_support.install_command()}"
    if attention == "fused":
        fix = cause if wrong else " Use --attention=auto or plain."
        raise MeshrunError(f"Fused attention {error}.{fix}") from error
    message = f"Using plain attention, since fused attention {error}."
    if wrong:
        console.warn(message + cause)
    else:
        console.notice(message)
