"""Runs the user's own code on the first host, and gives its outcome to all."""

import os
import traceback
from collections.abc import Callable
from typing import Any

from meshrun.cluster import hosts
from meshrun.errors import OwnCodeError, summarize

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def call(what: str, function: Callable[[], Any]) -> Any:
    """Returns the function's result, which must be JSON. `what` names it if it raises."""
    result, problem, cause = None, "", None
    try:
        result = function() if hosts.is_first() else None
    except OwnCodeError as error:
        problem = str(error)
    except (Exception, SystemExit) as error:
        problem, cause = f"{what} raised {_described(error)}. Mend it, and run again.", error
    result, problem = hosts.from_first((result, problem))
    if problem:
        raise OwnCodeError(problem) from cause
    return result


def _described(error: BaseException) -> str:
    """Returns the error, with the line of the user's function that it came through."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [one for one in frames if not one.filename.startswith(_PACKAGE)]
    place = f" at {os.path.basename(theirs[0].filename)}:{theirs[0].lineno}" if theirs else ""
    return f"{type(error).__name__}{place} ({summarize(error).rstrip('.')})"
