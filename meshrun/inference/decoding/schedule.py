"""Runs a window of inputs through the slots, whose number and size follow what is left to do."""

from collections.abc import Iterator, Sequence
from concurrent import futures
from typing import NamedTuple

from meshrun.errors import not_finite
from meshrun.inference.decoding.batch import Beam, Begun, ContinuousBatch, Paused
from meshrun.inference.decoding.queue import Input, InputQueue
from meshrun.inference.decoding.search import Method, Numbers, Status
from meshrun.inference.decoding.shape_choice import Demand, ShapeChooser
from meshrun.inference.decoding.shapes import Shape
from meshrun.inference.decoding.slots import TOKENS_PER_VISIT, Report, Slots
from meshrun.inference.runner import Runner
from meshrun.runtime.devices import host_memory
from meshrun.runtime.xla.programs import InferenceProgram, Tensors

Finished = tuple[Input, list[Beam]]


class _Stretch(NamedTuple):
    """What the loop runs with, until other shapes suit it better."""

    shape: Shape
    encoder: InferenceProgram
    slots: Slots
    weights: Tensors
    numbers: Numbers
    most_batches: int

    def batches_for(self, demand: Demand) -> int:
        return self.most_batches if demand.sequences > self.slots.count else 1


class Schedule:
    """An output that outgrows its cache is paused, until enough do to pay for larger caches."""

    def __init__(
        self,
        runner: Runner,
        chooser: ShapeChooser,
        method: Method,
        numbers: Numbers,
        inputs: Sequence[Input],
    ) -> None:
        self._runner, self._chooser = runner, chooser
        self._method, self._numbers = method, numbers
        self._queue = InputQueue(inputs)
        self._batches: list[ContinuousBatch] = []
        self._paused: list[Paused] = []

    def run(self) -> Iterator[Finished]:
        """Yields each input with its beams, best first, in the order in which they end."""
        shape: Shape | None = None
        # The builder ends when the weights are loaded, and most inputs may want another step.
        for inputs in (self._queue.longest, self._queue.median):
            likely = self._chooser.choose(Demand(inputs, self._queue.least_room, len(self._queue)))
            self._runner.program_for(likely.step(self._runner.job))
            self._runner.program_for(self._chooser.encoder(likely))
        while (demand := self._demand(shape)).sequences:
            shape = self._chooser.choose(demand, shape)
            stretch = self._load(shape)
            self._regroup(stretch, stretch.batches_for(demand))
            yield from self._side_by_side(stretch)

    def _demand(self, shape: Shape | None) -> Demand:
        begun = [one for batch in self._batches for one in batch.running.values()]
        begun += [one for one, _ in self._paused if shape and _holds(shape, one)]
        outgrown = [one for one, _ in self._paused if not (shape and _holds(shape, one))]
        others = len(begun) + len(self._queue)
        if shape and len(outgrown) >= min(shape.slots / 2, others):
            begun += outgrown
        return Demand(
            max([self._queue.longest, *(len(one.one.ids) for one in begun)]),
            max([self._queue.least_room, *(one.room for one in begun)]),
            len(begun) + len(self._queue),
            max((one.entries for one in begun), default=0),
        )

    def _load(self, shape: Shape) -> _Stretch:
        runner = self._runner
        slots = runner.slots_for(shape.step(runner.job), self._method)
        encoder = runner.program_for(self._chooser.encoder(shape))
        runner.announce_compiling()
        weights = runner.weights_for(encoder, slots)
        numbers = slots.put(self._numbers)
        if slots.screened_table:
            numbers = numbers._replace(screen=runner.weights.screen_of(slots.screened_table))
        return _Stretch(shape, encoder, slots, weights, numbers, _most_batches(slots, encoder))

    def _regroup(self, stretch: _Stretch, count: int) -> None:
        """Moves the running sequences into `count` batches, and pauses those without a place."""
        host_memory.trim()  # The move is a run's peak, since paused copies lie beside the caches.
        for number in range(len(self._batches)):
            self._pause_beyond(self._batches[number], stretch.slots.count if number < count else 0)
        del self._batches[count:]
        for batch in self._batches:
            host_memory.trim()  # A CPU's old caches lie in other threads' heaps than its new ones.
            batch.move_to(stretch.slots)
        self._batches += (ContinuousBatch(stretch.slots) for _ in range(count - len(self._batches)))

    def _pause_beyond(self, batch: ContinuousBatch, places: int) -> None:
        self._paused += map(batch.pause, list(batch.running)[places:])

    def _side_by_side(self, stretch: _Stretch) -> Iterator[Finished]:
        """Runs the batches until all is decoded, or the stretch no longer suits what is left.

        Each step is sent from a thread of the pool, since jax runs one thread's programs in turn.
        """
        first, arguments = self._batches[0], (stretch.weights, stretch.numbers)

        def visit() -> Report:
            self._fill(first, stretch)
            return first.advance(*arguments)

        report = self._runner.with_proof(visit, stretch.encoder, stretch.slots)
        host_memory.trim()  # Loading and tracing programs leaves much behind.
        finished, idle, suits = self._collect(first, report, stretch), list(self._batches), True
        under_way: dict[futures.Future[Report], ContinuousBatch] = {}
        with futures.ThreadPoolExecutor(len(self._batches)) as pool:
            while True:
                suits = suits and self._suits(stretch)
                for batch in [one for one in idle if suits and self._fill(one, stretch)]:
                    under_way[pool.submit(batch.advance, *arguments)] = batch
                    idle.remove(batch)
                yield from finished  # Only now, so that the devices work while the caller writes.
                if not under_way:
                    return
                done = futures.wait(under_way, return_when=futures.FIRST_COMPLETED).done.pop()
                idle.append(under_way.pop(done))
                finished = self._collect(idle[-1], done.result(), stretch)

    def _suits(self, stretch: _Stretch) -> bool:
        demand = self._demand(stretch.shape)
        tokens = TOKENS_PER_VISIT[stretch.slots.mesh.platform]
        return (
            demand.sequences > 0
            and self._chooser.choose(demand, stretch.shape, tokens) == stretch.shape
            and stretch.batches_for(demand) <= len(self._batches)
        )

    def _fill(self, batch: ContinuousBatch, stretch: _Stretch) -> bool:
        """Gives the free slots to paused inputs, then to new ones. Returns whether any runs."""
        fitting = [n for n, (one, _) in enumerate(self._paused) if _holds(stretch.shape, one)]
        for number in reversed(fitting[: len(batch.free)]):
            batch.resume(self._paused.pop(number))
        while self._queue and batch.free:
            batch.admit(*self._queue.take(len(batch.free), stretch.encoder, stretch.weights))
        return bool(batch.running)

    def _collect(self, batch: ContinuousBatch, report: Report, stretch: _Stretch) -> list[Finished]:
        """Returns what the batch has finished, and pauses what has outgrown its cache."""
        stopped = list(batch.collect(report))
        if any(status is Status.NOT_FINITE for _, status, _ in stopped):
            raise not_finite(self._runner.job.model.precision.name)
        outgrown = [slot for slot, one in batch.running.items() if not _holds(stretch.shape, one)]
        self._paused += map(batch.pause, outgrown)
        return [(one, beams) for one, _, beams in stopped]


def _holds(shape: Shape, begun: Begun) -> bool:
    has_room = begun.room <= shape.outputs and begun.entries <= shape.entries
    return len(begun.one.ids) <= shape.inputs and has_room


def _most_batches(slots: Slots, encoder: InferenceProgram) -> int:
    """Returns 2 on one CPU, whose cores a single step's small products would leave idle.

    The second has caches of its own, and so is only for where those are smaller than the weights.
    """
    layout, variables = slots.mesh.layout, slots.portable.variables | encoder.portable.variables
    caches, weights = (sum(map(layout.shard_bytes, x.values())) for x in (slots.caches, variables))
    return 2 if slots.mesh.platform == "cpu" and layout.size == 1 and caches < weights else 1
