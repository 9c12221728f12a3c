"""What training needs from any source of data."""

import dataclasses
import queue
import threading
from collections.abc import Generator, Iterator
from typing import Any, Protocol, TypeVar

from meshrun.data.batches.packing import Features

Item = TypeVar("Item")


@dataclasses.dataclass(frozen=True)
class Batch:
    features: Features
    position: dict[str, Any]  # Where to go on after this batch. It is saved as JSON.
    epoch: float | None = None  # Passes over the data so far, where that is known.


class TrainingData(Protocol):
    features: frozenset[str]
    lengths: dict[str, int]

    def describe(self) -> dict[str, Any]:
        """Tells the user about the data, and returns the same facts for the record."""

    def batches(self, size: int, position: dict[str, Any] | None) -> Iterator[Batch]:
        """Yields batches from the start, or from a position that an earlier batch gave.

        `size` counts the rows of all hosts, and each batch holds this host's share of them.
        """

    def close(self) -> None: ...


def prefetch(items: Iterator[Item], depth: int = 2) -> Generator[Item, None, None]:
    """Makes items on another thread, a few ahead of their use."""
    ready: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(depth)
    closed = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put((item, None))
                if closed.is_set():
                    return
            ready.put((None, StopIteration()))
        except BaseException as error:
            ready.put((None, error))

    producer = threading.Thread(target=produce, name="meshrun-input", daemon=True)
    producer.start()
    try:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            yield item
    finally:
        closed.set()
        while not ready.empty():
            ready.get()
        producer.join(timeout=5)  # A user's pipeline may be stuck for good.
