"""Splits an input of any length into windows, within which its rows may be reordered."""

import itertools
import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from meshrun.cluster import hosts

Item = TypeVar("Item")
_BATCHES = 64  # In a window.
_QUIET_SECONDS = 0.02  # After which a pipe's writer is taken to be waiting for its answers.


def of(
    items: Iterable[Item],
    batch_size: int,
    results_each: int = 1,
    *,
    grow: bool = False,
    may_wait: bool = False,
) -> Iterator[list[Item]]:
    """Yields the first host's items in windows, on every host, so that none runs out early.

    With `grow`, the first windows are small, so that results start soon. With `may_wait`, as for
    a pipe, a window ends where the items pause.
    """
    most = max(1, batch_size * _BATCHES // results_each)
    doubling = (max(1, most * 2**n // _BATCHES) for n in range(_BATCHES.bit_length()) if grow)
    sizes, own = (
        itertools.chain(doubling, itertools.repeat(most)),
        items if hosts.is_first() else (),
    )
    take = _Arrivals(own, most).take if may_wait else _taker(own)
    return iter(lambda: hosts.from_first(take(next(sizes))), [])


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    take = _taker(items)
    return iter(lambda: take(size), [])


def _taker(items: Iterable[Item]) -> Any:
    iterator = iter(items)
    return lambda size: list(itertools.islice(iterator, size))


class _Arrivals:
    """Reads items in a thread, since only trying shows whether the next one has come."""

    def __init__(self, items: Iterable[Any], most: int) -> None:
        self._queue: queue.Queue[Any] = queue.Queue(most)
        self._end: BaseException | None = None
        threading.Thread(target=self._read, args=(items,), daemon=True).start()

    def _read(self, items: Iterable[Any]) -> None:
        try:
            for item in items:
                self._queue.put(item)
            self._queue.put(StopIteration())
        except BaseException as error:  # `take` raises it.
            self._queue.put(error)

    def take(self, size: int) -> list[Any]:
        """Waits for one item, and returns it with those that follow at once."""
        window: list[Any] = []
        while self._end is None and len(window) < size:
            try:
                item = self._queue.get(timeout=_QUIET_SECONDS if window else None)
            except queue.Empty:
                break
            if isinstance(item, BaseException):
                self._end = item
            else:
                window.append(item)
        if self._end is not None and not isinstance(self._end, StopIteration):
            raise self._end
        return window
