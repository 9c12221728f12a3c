"""Records what a piece of work looked at, so that a cache can tell whether it has changed.

A function marked `@observed` logs its arguments and a digest of its answer. Asking the same
questions again later shows whether every answer still holds, absent files included.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, ParamSpec, TypeVar

from meshrun.errors import MeshrunError

Parameters = ParamSpec("Parameters")
Answer = TypeVar("Answer")
_FAILED = "failed"


class Observation(NamedTuple):
    function: str
    arguments: tuple[Any, ...]
    answer: str


_functions: dict[str, Callable[..., Any]] = {}
_log: set[Observation] | None = None


def observed(function: Callable[Parameters, Answer]) -> Callable[Parameters, Answer]:
    """Makes a function log its calls. Its arguments must be positional text, numbers or bools."""
    name = function.__name__
    _functions[name] = function

    @functools.wraps(function)
    def logged(*arguments: Parameters.args, **named: Parameters.kwargs) -> Answer:
        if (log := _log) is None:
            return function(*arguments, **named)
        digest = _FAILED
        try:
            with recording(None):  # Its own answer covers whatever it asks in turn.
                answer = function(*arguments, **named)
            digest = _digest(answer)
            return answer
        finally:
            log.add(Observation(name, arguments, digest))

    return logged


@contextlib.contextmanager
def recording(log: set[Observation] | None) -> Iterator[None]:
    """Adds the block's observations to `log`. None suspends an outer recording."""
    global _log
    outer, _log = _log, log
    try:
        yield
    finally:
        _log = outer


def still_hold(observations: Iterable[Observation]) -> bool:
    return all(_ask_again(one) == one.answer for one in observations)


def _ask_again(observation: Observation) -> str:
    try:
        return _digest(_functions[observation.function](*observation.arguments))
    except MeshrunError:
        return _FAILED


def _digest(answer: object) -> str:
    content = answer if isinstance(answer, bytes) else ascii(answer).encode()
    return hashlib.sha256(content).hexdigest()
