"""Failures that end a run with one message and an exit code, never a traceback."""

import contextlib
import difflib
import re
import signal
from collections.abc import Iterable, Iterator


class MeshrunError(Exception):
    """The run cannot go on. The message names the cause and the fix."""

    exit_code = 1


class UsageError(MeshrunError, ValueError):
    """Bad flags, config or data."""

    exit_code = 2


class ProblemAndFixError(UsageError):
    """Keeps the problem and the fix apart, so that a caller can give a better fix."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem, fix)
        self.problem, self.fix = problem, fix

    def __str__(self) -> str:
        return f"{self.problem} {self.fix}"


class VocabularyError(ProblemAndFixError):
    """The vocabulary is not the checkpoint's. The fix depends on where it came from."""


class OwnCodeError(UsageError):
    """The user's metric or callback has failed. All hosts raise it, so the run can still save."""


class PlacementError(MeshrunError):
    """The devices that should do the work are missing or idle."""

    exit_code = 3


class StoppedError(MeshrunError):
    """A signal asked the run to stop, and it saved first."""

    def __init__(self, signal_number: int, step: int) -> None:
        name = signal.Signals(signal_number).name
        super().__init__(f"Stopped by {name} after saving step {step}. The same command resumes.")
        self.signal_number = signal_number
        self.exit_code = 128 + signal_number


def not_finite(precision: str) -> MeshrunError:
    fix = "Try --precision=float32." if precision != "float32" else "Check the checkpoint."
    return MeshrunError(f"The model's logits are not finite in {precision}. {fix}")


def summarize(error: BaseException) -> str:
    """Returns a library's message without the call stack and graph details that it appends."""
    text = str(getattr(error, "message", None) or error)
    text = re.sub(r"\{\{.*?\}\} ?|\[\[.*?\]\]|\[Op:\w+\]( name: ?)?", "", text)
    text = re.split(r"\n\s*In call to configurable|\nTraceback|\nStack trace", text)[0]
    text = " ".join(text.split())
    return text[:600] or type(error).__name__


@contextlib.contextmanager
def blame_input(what: str, fix: str = "") -> Iterator[None]:
    """Turns any failure in the block into a UsageError, since the user's input caused it."""
    try:
        yield
    except (MeshrunError, MemoryError):
        raise
    except Exception as error:
        raise UsageError(f"{what}: {summarize(error).rstrip('.')}. {fix}".strip()) from error


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the closest known name, or "" if none is close."""
    matches = difflib.get_close_matches(name, sorted(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
