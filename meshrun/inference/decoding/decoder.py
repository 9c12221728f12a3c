"""Decodes token ids with meshrun's own loop: picks the programs, and keeps the inputs' order."""

import collections
import dataclasses
import functools
import hashlib
import sqlite3
import struct
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from meshrun.errors import not_finite
from meshrun.inference.decoding import shapes
from meshrun.inference.decoding.batch import Beams, ContinuousBatch, side_by_side
from meshrun.inference.decoding.queue import Input, InputQueue
from meshrun.inference.decoding.search import Method, Numbers, Status
from meshrun.inference.decoding.shapes import Shape
from meshrun.inference.decoding.slots import Slots
from meshrun.inference.runner import BATCHES_WORTH_A_PROGRAM, Runner
from meshrun.job import Job, Search
from meshrun.layout.batching import is_long, round_up
from meshrun.libraries import versions

# Beyond this share of outputs that outgrow their caches, a first try wastes more than it saves.
_MOST_OUTGROWN = 0.25


class Decoder:
    def __init__(self, runner: Runner, search: Search, input_limit: int) -> None:
        self._runner = runner
        self._search = search
        self._input_limit = input_limit
        self._worth_a_program = BATCHES_WORTH_A_PROGRAM * runner.job.plan.microbatch_size

    @property
    def _job(self) -> Job:
        return self._runner.job  # Its batch shrinks if memory runs out.

    def decode(
        self, inputs: Sequence[Sequence[int]], seed: int, best: int, samples: Sequence[range]
    ) -> Iterator[Beams]:
        """Yields the beams of each input's samples in order, as soon as they are ready.

        `samples` has the numbers of each input's samples.
        """
        is_prefix = not self._job.model.has_encoder
        drawn = ((ids, n) for ids, numbers in zip(inputs, samples, strict=True) for n in numbers)
        numbered = [
            Input(index, ids, is_prefix, *self._lengths(ids), _key(seed, sample, ids))
            for index, (ids, sample) in enumerate(drawn)
        ]
        ready: dict[int, Beams] = {}
        due = 0
        for room, group in self._by_length(numbered):
            for one, beams in self._decode_group(group, room, Numbers.of(self._search, best)):
                ready[one.number] = beams[:best]
                while due in ready:
                    yield ready.pop(due)
                    due += 1

    def _lengths(self, ids: Sequence[int]) -> tuple[int, int]:
        """Returns the most tokens to decode, and the most that beams are expected to have."""
        search = self._search
        # The original's limit for a batch of one.
        grown = max(len(ids) * search.length_multiplier, search.min_length)
        expected = max(1, min(search.max_length, int(grown + search.length_constant)))
        if not search.is_limited_by_input:
            return search.max_length, expected
        limit = expected if self._job.model.has_encoder else search.max_length
        return limit, limit

    def _by_length(self, inputs: Sequence[Input]) -> Iterator[tuple[int, list[Input]]]:
        """Groups the inputs by cache size. A group too small to pay for a program joins the next.

        Usual inputs never join long ones, whose caches would slow each of their steps.
        """
        by_room = collections.defaultdict(list)
        for one in inputs:
            by_room[shapes.input_room(len(one.ids), self._input_limit)].append(one)
        group: list[Input] = []
        last_rooms = {is_long(room): room for room in sorted(by_room)}.values()
        for room in sorted(by_room):
            group += by_room[room]
            if len(group) >= self._worth_a_program or room in last_rooms:
                yield room, group
                group = []

    def _decode_group(
        self, group: list[Input], room: int, numbers: Numbers
    ) -> Iterator[tuple[Input, Beams]]:
        """Decodes the group. An output that outgrows its cache starts again in a larger one.

        If memory runs out, what is unfinished starts again in fewer slots.
        """
        waiting = {one.number: one for one in group}
        while waiting:
            with self._runner.shrinking_if_out_of_memory(self._runner.rows_for(len(waiting))):
                outgrown = 0
                while waiting:
                    shape = self._shape(room, outgrown, len(waiting))
                    for one, beams in self._decode_at(shape, list(waiting.values()), numbers):
                        del waiting[one.number]
                        yield one, beams
                    outgrown = shape.outputs

    def _decode_at(
        self, shape: Shape, inputs: list[Input], numbers: Numbers
    ) -> Iterator[tuple[Input, Beams]]:
        """Yields the inputs that end within this shape's caches, with their beams."""
        runner = self._runner
        runner.announce_compiling()
        encoder = runner.program_for(shape.encoder(self._job))
        slots = runner.slots_for(shape.step(self._job), Method.of(self._search))
        weights = runner.weights_for(encoder, slots)
        count = _batches_at_once(slots, len(inputs))
        queue = InputQueue(encoder, weights, sorted(inputs), count * slots.count)
        batches = [ContinuousBatch(slots, weights, numbers, queue) for _ in range(count)]
        first_report = runner.with_proof(batches[0].visit, encoder, slots)
        ended = outgrown = 0
        for one, status, beams in side_by_side(batches, first_report):
            if status is Status.NOT_FINITE:
                raise not_finite(self._job.model.precision.activations)
            if status is Status.ENDED:
                ended += 1
                yield one, beams
                continue
            outgrown += 1
            if outgrown > _MOST_OUTGROWN * max(ended, slots.count):
                queue.clear()

    def _shape(self, room: int, outgrown: int, count: int) -> Shape:
        beams = self._search.beam_size
        slots = self._runner.rows_for(count)
        if is_long(room):  # Each slot is costly, and a second try would cost more than it saves.
            needed = round_up(count, self._job.plan.mesh.replicas)
            slots = min(needed, shapes.most_slots(self._job, room))
            outgrown = outgrown or 2 * shapes.SMALLEST_CACHE
        outputs = shapes.output_room(self._search.max_length, outgrown)
        wanted = Shape(room, outputs, slots, beams)
        if not versions.can_prepare():
            return self._narrowest_in_job(wanted)
        at_hand = map(Shape.of, self._runner.at_hand(shapes.step_kind(beams)))
        makes_do = count < self._worth_a_program or bool(self._job.programs)
        near = (s for s in at_hand if s.inputs == room or not is_long(s.inputs))
        return min((s for s in near if makes_do and s.holds(wanted)), default=wanted)

    def _narrowest_in_job(self, wanted: Shape) -> Shape:
        """Picks a step where none can be built. It may have spare beams, and any count of slots."""
        least = dataclasses.replace(wanted, slots=1)
        fitting = [shape for shape in shapes.in_job(self._job) if shape.holds(least)]
        if not fitting:  # Unless the cache has it, this raises with the job to prepare.
            self._runner.program_for(wanted.step(self._job))
        return min(fitting, key=lambda shape: (shape.beams, shape), default=wanted)


def _batches_at_once(slots: Slots, inputs: int) -> int:
    """Returns 2 on one CPU, whose cores a single step's small products would leave idle.

    The second has caches of its own, and so is only for where those are smaller than the weights.
    """
    is_one_cpu = slots.mesh.platform == "cpu" and slots.mesh.layout.size == 1
    layout, step = slots.mesh.layout, slots.portable
    caches, weights = (
        sum(map(layout.shard_bytes, x.values())) for x in (step.inputs, step.variables)
    )
    return 2 if is_one_cpu and inputs >= 2 * slots.count and caches < weights else 1


def _key(seed: int, sample: int, ids: Sequence[int]) -> tuple[int, int]:
    """Returns a sample's random key. It hashes the input, so that the order does not matter."""
    content = np.array([seed, sample, *ids], "<i8").tobytes()
    return struct.unpack("<2I", hashlib.blake2b(content, digest_size=8).digest())


class SampleNumbers:
    """Counts the samples drawn for each input, in a temporary file so that memory stays flat."""

    @functools.cached_property
    def _drawn(self) -> sqlite3.Connection:
        table = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, table.close)
        table.execute("CREATE TABLE drawn (input BLOB PRIMARY KEY, count INTEGER) WITHOUT ROWID")
        return table

    def take(self, ids: Sequence[int], count: int) -> range:
        """Returns the numbers of this input's next `count` samples."""
        digest = hashlib.blake2b(np.array(ids, "<i8").tobytes(), digest_size=16).digest()
        row = self._drawn.execute("SELECT count FROM drawn WHERE input = ?", [digest]).fetchone()
        first = row[0] if row else 0
        self._drawn.execute("REPLACE INTO drawn VALUES (?, ?)", [digest, first + count])
        return range(first, first + count)
