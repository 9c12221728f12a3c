"""The user's metrics and callbacks in a training run."""

import dataclasses
import functools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from meshrun.cluster import first_host
from meshrun.errors import UsageError
from meshrun.inference.metrics import own_metrics
from meshrun.inference.metrics.text_metrics import PER_CLASS, Selection
from meshrun.settings import Request
from meshrun.telemetry.events import Event

_METHODS = ("on_log", "on_validation", "on_save")


@dataclasses.dataclass(frozen=True)
class OwnCode:
    further: Selection = dataclasses.field(default_factory=lambda: Selection(()))  # To validate by.
    callbacks: Sequence[Any] = ()

    @classmethod
    def of(cls, request: Request) -> "OwnCode":
        """Imports what the request itself names. A saved config has no say in that."""
        deciding = str(request.settings.get("eval_metric", "")).rpartition("/")[2]
        asked = [*request.metrics, *[deciding] * own_metrics.is_named_so(deciding)]
        if PER_CLASS in asked:
            raise UsageError(f"{PER_CLASS} is a table, which only `meshrun eval` shows. Drop it.")
        for callback in request.callbacks:
            if isinstance(callback, type) or not any(_receivers(callback).values()):
                raise UsageError(
                    f"The callback {reprlib.repr(callback)} is no function, and no object with "
                    f"any of {', '.join(_METHODS)}. Each of those takes one Event."
                )
        further = Selection.from_flags(asked, None, None) if asked else Selection(())
        return cls(further, request.callbacks)


class Callbacks:
    """Keeps events until the loop is between steps, where a failure or a stop loses nothing."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._receivers = list(map(_receivers, callbacks))
        self._waiting: list[Event] = []
        self.has_stopped = False

    def __bool__(self) -> bool:
        return bool(self._receivers)

    def note(self, event: Event) -> None:
        self._waiting += [event] if self else []

    def deliver(self) -> None:
        """Calls back on the first host. All hosts must call this with the same events waiting."""
        events, self._waiting = self._waiting, []
        for event in events:
            for receive in filter(None, (one[f"on_{event.kind}"] for one in self._receivers)):
                what = f"The callback {getattr(receive, '__qualname__', type(receive).__name__)}"
                self.has_stopped |= first_host.call(what, functools.partial(_tell, receive, event))


def _tell(receive: Callable[[Event], Any], event: Event) -> bool:
    receive(event)
    return event.is_stopping


def _receivers(callback: Any) -> Mapping[str, Callable[[Event], Any] | None]:
    methods = {name: getattr(callback, name, None) for name in _METHODS}
    is_function = callable(callback) and not any(methods.values())
    return dict.fromkeys(_METHODS, callback) if is_function else methods
