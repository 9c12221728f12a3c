"""Turns SIGTERM, SIGHUP and Ctrl-C into a request to save and stop, on all hosts at one step."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from jax.experimental import multihost_utils

from meshrun.cluster import hosts, sigterm
from meshrun.training import stop_requests


@contextlib.contextmanager
def defer_signals() -> Iterator[Callable[[int], int | None]]:
    """Yields a function of the step that returns the signal to stop for, if there is one."""
    received = stop_requests.received
    received.clear()
    is_shared = hosts.share().count > 1

    def note(number: int, _frame: Any) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C will not wait.
        received.append(number)
        if is_shared:
            os.kill(os.getpid(), signal.SIGTERM)

    def stop_signal(step: int) -> int | None:
        if not is_shared:
            return received[0] if received else None
        # jax handles SIGTERM there, and has the hosts agree on a step that none has passed.
        if multihost_utils.reached_preemption_sync_point(step):
            return received[0] if received else signal.SIGTERM
        return None

    numbers = [signal.SIGINT] if is_shared else [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, the run is to go on.
        numbers.append(signal.SIGHUP)
    is_main = threading.current_thread() is threading.main_thread()
    with sigterm.handled_by_jax() if is_shared else contextlib.nullcontext():
        before = {number: signal.signal(number, note) for number in numbers if is_main}
        try:
            yield stop_signal
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
