"""Which versions of jax meshrun works with, and the command that installs one."""

import contextlib
import re
import shlex
from collections.abc import Iterator

from meshrun.cluster import hosts
from meshrun.errors import MeshrunError, UsageError, summarize
from meshrun.libraries import versions

# This version exports every program, and so is also the oldest that is sure to read them.
PREPARING = "0.10.2"
FIRST_UNTESTED = "0.12"  # It has no Pallas Triton, which the fused kernels are written for.
_CUDA_EXTRAS = ("cuda13", "cuda12")


def problem() -> str | None:
    """Returns what is wrong with the installed jax, as a clause, or None."""
    found = versions.installed("jax")
    if not found:  # A checkout on the path has no version to go by.
        return None
    if _is_too_old():
        return f"jax {found} is older than the {PREPARING} that meshrun needs"
    if _numbers(found) >= _numbers(FIRST_UNTESTED):
        return f"jax {found} is newer than meshrun supports (from {PREPARING} to 0.11)"
    jaxlib = versions.installed("jaxlib")
    for extra in _CUDA_EXTRAS:
        plugin = versions.installed(f"jax-{extra}-plugin")
        if plugin and _numbers(plugin) != _numbers(jaxlib):
            return f"jax's CUDA plugin is version {plugin}, and jaxlib is {jaxlib}"
    return None


def install_command() -> str:
    """Returns the command that installs a jax which can prepare and run any job."""
    return f"pip install {shlex.quote(f'{_jax_with_plugin()}=={PREPARING}')}"


def full_install_command() -> str:
    """Returns the command, for meshrun's folder, that adds what preparing needs."""
    jax = _jax_with_plugin()
    return "pip install ." if jax == "jax" else f"pip install . {shlex.quote(jax)}"


def require_for_preparing() -> None:
    """Refuses any jax but the pinned one, since lowering uses its private parts."""
    found = versions.installed("jax")
    if found and found != PREPARING and not versions.has_estimator():  # That engine lowers nothing.
        raise UsageError(
            f"Building a model needs jax {PREPARING}, and this is {found}. Run: {install_command()}"
        )


def refuse_if_too_old() -> None:
    """Refuses an old jax. Call it before XLA starts, since an unknown flag ends the process."""
    if _is_too_old():
        raise UsageError(f"This cannot run, since {problem()}. Run: {install_command()}")


@contextlib.contextmanager
def running_a_job() -> Iterator[None]:
    """Refuses a jax that is too old, and blames any other unsupported one for a crash.

    A newer jax gets its try, since it may well run a job that has no fused kernels.
    """
    refuse_if_too_old()
    wrong = problem()
    try:
        yield
    except Exception as error:
        has_own_cause = isinstance(error, MeshrunError | MemoryError | OSError)
        if not wrong or has_own_cause or hosts.is_lost_contact(error):
            raise
        raise UsageError(
            f"The job failed with {type(error).__name__}: {summarize(error)[:200].rstrip('.')}. "
            f"The likely cause is that {wrong}. Run: {install_command()}"
        ) from error


def unreadable_program(error: Exception) -> UsageError:
    """Returns the error for an exported program that this jax cannot read."""
    found = versions.installed("jax")
    fix = f"Install the jax that prepared it: {install_command()}"
    if found == PREPARING:
        fix = "Prepare the job again with this meshrun."
    reason = summarize(error).split(". ")[0][:200].rstrip(".")
    return UsageError(f"jax {found} cannot read the job's program ({reason}). {fix}")


def _is_too_old() -> bool:
    found = versions.installed("jax")
    return bool(found) and _numbers(found) < _numbers(PREPARING)


def _jax_with_plugin() -> str:
    """Returns jax's name with its extras, so that pip changes the accelerator's plugin too."""
    extras = [extra for extra in _CUDA_EXTRAS if versions.installed(f"jax-{extra}-plugin")]
    extras += ["tpu"] if versions.installed("libtpu") else []
    return f"jax[{','.join(extras)}]" if extras else "jax"


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))
