"""Picks the step to run: one that fits the work closely, or one that is built already."""

import dataclasses
import math
import os
from typing import NamedTuple

from meshrun.inference.decoding import shapes
from meshrun.inference.decoding.shapes import Shape
from meshrun.inference.runner import Runner
from meshrun.job import ProgramRequest, Search
from meshrun.layout.batching import USUAL_LENGTH, is_long, round_up
from meshrun.libraries import versions

# Building a program takes about as long as this many steps lose in one that is too large.
_STEPS_WORTH_A_PROGRAM = 128
_USUAL_TOKENS = 16  # Of a prediction, to estimate the steps that are left.
_SHORT = 128  # Up to here, an output gets the room that a translation would need, beforehand.
_SHORTEST_INPUTS = 48  # Up to here, a translation fits the smallest cache.
# Of a CPU's short caches. These keep t5-small to 1 GiB. Beams are paused more often.
_POSITIONS_A_ROW, _POSITIONS_A_BEAM = 192, 128
_POSITIONS_FOR_PRODUCTS = 512  # Reading so many takes about as long as a row's products.
_FEW_ROWS = (1, 8, 32, 128, 512)
# Beams share much of their history. In nine translations of ten, no more of the entries are read.
_ENTRIES_READ = 5 / 8
# With fewer, a CPU sums in another order, and it is ten times slower with one.
_FEWEST_ROWS_IN_INT8 = 8


class Demand(NamedTuple):
    """What the slots must hold now."""

    inputs: int  # The tokens of the longest input.
    outputs: int  # The positions that the longest output needs.
    sequences: int
    entries: int = 0  # The most that any sequence needs, where they are reused.

    def as_shape(self, slots: int, beams: int) -> Shape:
        """Returns the least that holds it."""
        return Shape(self.inputs, self.outputs, slots, beams, max(1, self.entries))


class ShapeChooser:
    def __init__(self, runner: Runner, search: Search, input_limit: int, inputs: int) -> None:
        self._runner = runner
        self._search = search
        self._input_limit = input_limit
        job = runner.job
        self._is_on_one_cpu = (
            job.target.platform == "cpu" and job.plan.mesh.size == 1 and not job.programs
        )
        self.reuses_entries = self._is_on_one_cpu and job.model.has_encoder and search.beam_size > 2
        self._entries_a_position = search.beam_size * (_ENTRIES_READ if self.reuses_entries else 1)
        # A single slot is for a single input. As the last of many, it would be one more program.
        self._fewest = min(inputs, 2)
        if runner.job.model.precision.is_int8:
            self._fewest = max(self._fewest, -(-_FEWEST_ROWS_IN_INT8 // search.beam_size))

    def choose(self, demand: Demand, current: Shape | None = None, steps_taken: int = 0) -> Shape:
        """Returns the step's shape. `steps_taken` counts towards building a better one."""
        chosen = self._cheapest(demand, steps_taken)
        rest = demand.as_shape(demand.sequences, chosen.beams)
        # The last few steps would not repay a move, unless it halves their cost.
        if current and current.holds(rest) and 2 * _cost(chosen) > _cost(current):
            return current
        return chosen

    def _cheapest(self, demand: Demand, steps_taken: int) -> Shape:
        runner, best = self._runner, self._closest(demand)
        least = demand.as_shape(best.slots, best.beams)
        if not versions.can_prepare():
            return self._narrowest_in_job(least, best)
        at_hand = [Shape.of(one) for one in runner.at_hand(shapes.step_kind(best.beams))]
        if best in at_hand:
            return best
        runner.steps_without[best] += steps_taken
        steps = runner.steps_without[best] + _USUAL_TOKENS * demand.sequences // best.slots
        makes_do = steps < _STEPS_WORTH_A_PROGRAM or bool(runner.job.programs)
        # Usual inputs never stay in the caches of long ones, which would slow each of their steps.
        near = (s for s in at_hand if s.inputs == best.inputs or not is_long(s.inputs))
        return min((s for s in near if makes_do and s.holds(least)), key=_cost, default=best)

    def encoder(self, shape: Shape) -> ProgramRequest:
        job = self._runner.job
        is_for_one = shape.slots == job.plan.mesh.replicas and not job.programs
        return shape.encoder(job, shape.slots if is_for_one else None)

    def slots_for(self, count: int, inputs: int = USUAL_LENGTH, outputs: int = USUAL_LENGTH) -> int:
        """Returns the slots for `count` inputs, with these caches: a batch, unless they are few."""
        job, beams = self._runner.job, self._search.beam_size
        most = shapes.most_slots(job, inputs)
        if self._is_on_one_cpu:
            slots = _slots_on_a_cpu(most, inputs, outputs, beams, self._entries_a_position)
            most = min(most, slots) if self._runner.has_run_out_of_memory else slots
        count = max(count, self._fewest)
        few = (max(1, rows // beams) for rows in _FEW_ROWS)
        enough = count if is_long(inputs) else next((n for n in few if n >= count), most)
        return round_up(min(most, enough), job.plan.mesh.replicas)

    def _closest(self, demand: Demand) -> Shape:
        """Returns the shape to build. Short inputs and outputs grow together, for fewer shapes."""
        is_shortest = demand.inputs <= _SHORTEST_INPUTS
        expected = 1 if is_shortest else min(max(demand.inputs, shapes.SMALLEST_CACHE + 1), _SHORT)
        needed = max(demand.outputs, expected, math.ceil(demand.entries / self._entries_a_position))
        outputs = shapes.room(needed, self._search.max_length)
        inputs = shapes.room(max(demand.inputs, min(outputs, _SHORT)), self._input_limit)
        if is_shortest and outputs <= shapes.SMALLEST_CACHE:
            inputs = min(inputs, _SHORTEST_INPUTS)
        inputs = max(inputs, demand.inputs)
        slots = self.slots_for(demand.sequences, inputs, outputs)
        can_grow = outputs < self._search.max_length
        entries = math.ceil(outputs * self._entries_a_position) if can_grow else 0
        return Shape(inputs, outputs, slots, self._search.beam_size, entries)

    def _narrowest_in_job(self, least: Shape, best: Shape) -> Shape:
        """Picks a step where none can be built. It may have spare beams, and any count of slots."""
        any_slots = dataclasses.replace(least, slots=1)
        fitting = [shape for shape in shapes.in_job(self._runner.job) if shape.holds(any_slots)]
        return min(fitting, key=lambda shape: (shape.beams, shape), default=best)


def _cost(shape: Shape) -> int:
    """Returns a step's cost, roughly, in positions of cache that it could read in the time."""
    return shape.slots * (shape.inputs + shape.entries + shape.beams * _POSITIONS_FOR_PRODUCTS)


def _slots_on_a_cpu(
    batch_size: int, inputs: int, outputs: int, beams: int, entries_a_position: float
) -> int:
    """Returns slots whose beams are about a batch of rows for every two cores.

    Short caches get up to twice that, within one amount of memory, since more rows multiply faster.
    """
    rows = batch_size * max(1, (os.cpu_count() or 1) // 2)
    if max(inputs, outputs) > _SHORT:
        return max(1, min(batch_size, rows // beams))
    of_slot = inputs + entries_a_position * outputs
    positions = rows * (_POSITIONS_A_ROW if beams == 1 else _POSITIONS_A_BEAM)
    slots = min(int(positions / of_slot), 2 * rows // beams)
    in_whole_vectors = slots - slots % max(1, 8 // beams)
    return max(1, min(2 * batch_size, in_whole_vectors or slots))
