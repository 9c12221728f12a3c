"""Records the signals that training has deferred, and raises them for a caller from Python."""

import contextlib
import signal
from collections.abc import Iterator

from meshrun.errors import StoppedError

received: list[int] = []  # In the latest training loop.


@contextlib.contextmanager
def raise_for_caller() -> Iterator[None]:
    """Once the run has saved, raises KeyboardInterrupt for Ctrl-C and SystemExit for the others.

    A sweep that catches each run's errors must not take a signal for one, and go on.
    """
    received.clear()
    try:
        yield
    except StoppedError as stopped:
        raise _interruption(stopped.signal_number, str(stopped)) from None
    if received:  # It came in the last step or the last validation, so the run has finished.
        raise _interruption(received[0], "The run had just finished.")


def _interruption(number: int, message: str) -> BaseException:
    return KeyboardInterrupt(message) if number == signal.SIGINT else SystemExit(128 + number)
