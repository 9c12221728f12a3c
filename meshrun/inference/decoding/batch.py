"""The host's side of the loop: keeps one set of slots full, and collects what they finish."""

from collections.abc import Iterator, Sequence
from concurrent import futures

import jax

from meshrun.data.tokenizers.vocabulary import EOS, before_eos
from meshrun.inference.decoding.queue import Input, InputQueue
from meshrun.inference.decoding.search import Arrivals, Numbers, Status
from meshrun.inference.decoding.slots import Report, Slots
from meshrun.runtime.xla.programs import Tensors

Beams = list[list[int]]  # Best first, each with its EOS if it ended.


class ContinuousBatch:
    def __init__(self, slots: Slots, weights: Tensors, numbers: Numbers, queue: InputQueue) -> None:
        self._slots = slots
        self._weights = {name: weights[name] for name in slots.portable.variables}
        self._numbers = numbers
        self._queue = queue
        self._running: dict[int, Input] = {}
        self._state = slots.empty()

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def fill(self) -> None:
        while self._queue and len(self._running) < self._slots.count:
            self._admit()

    def advance(self) -> Report:
        """Decodes the next tokens. It touches nothing shared, so any thread may call it."""
        self._state, report = self._slots.advance(self._weights, self._state, self._numbers)
        done: Report = jax.block_until_ready(report)
        return done

    def visit(self) -> Report:
        self.fill()
        return self.advance()

    def collect(self, on_devices: Report) -> Iterator[tuple[Input, Status, Beams]]:
        """Frees the slots that have stopped, and yields what they decoded."""
        report = jax.device_get(on_devices)
        for slot, status in enumerate(report.status.tolist()):
            if status != Status.RUNNING and slot in self._running:
                one = self._running.pop(slot)
                own = slice(len(one.first_tokens), report.position[slot] + 1)
                rows = report.beams[slot, : report.beam_count[slot], own]
                beams = [before_eos(ids) + ([EOS] if EOS in ids else []) for ids in rows]
                yield one, Status(status), beams

    def _admit(self) -> None:
        arrivals = self._slots.no_arrivals()._asdict()
        free = [slot for slot in range(self._slots.count) if slot not in self._running]
        staged, encoded = self._queue.take(len(free))
        for slot, (one, start) in zip(free, staged, strict=False):
            self._running[slot] = one
            tokens = one.first_tokens
            arrivals["is_new"][slot] = True
            arrivals["start"][slot] = start
            arrivals["input_length"][slot] = len(one.ids)
            arrivals["first"][slot] = len(tokens) - 1
            arrivals["limit"][slot] = one.limit
            arrivals["expected"][slot] = one.expected
            arrivals["key"][slot] = one.key
            arrivals["tokens"][slot, : len(tokens)] = tokens
        is_prefix = staged[0].one.is_prefix
        self._state = self._slots.admit(self._state, encoded, Arrivals(**arrivals), is_prefix)


def side_by_side(
    batches: Sequence[ContinuousBatch], first_report: Report
) -> Iterator[tuple[Input, Status, Beams]]:
    """Runs the batches until all is decoded. The first of them has made one visit already.

    Each step is sent from a thread of the pool, since jax runs one thread's programs in turn.
    """
    yield from batches[0].collect(first_report)
    idle, under_way = list(batches), dict[futures.Future[Report], ContinuousBatch]()
    stopped: list[tuple[Input, Status, Beams]] = []
    with futures.ThreadPoolExecutor(len(batches)) as pool:
        while True:
            for batch in idle:
                batch.fill()
                if batch.is_running:
                    under_way[pool.submit(batch.advance)] = batch
            yield from stopped  # Only now, so that the devices work while the caller writes.
            if not under_way:
                return
            done = futures.wait(under_way, return_when=futures.FIRST_COMPLETED).done.pop()
            idle = [under_way.pop(done)]
            stopped = list(idle[0].collect(done.result()))
