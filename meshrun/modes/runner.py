"""Runs a trained model over token ids: batches them, and keeps programs and weights at hand."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np

from meshrun import console, hosts
from meshrun.checkpoints.bundle import Weights
from meshrun.checkpoints.restore import Sources
from meshrun.layout import batching
from meshrun.layout.plan import Plan, make_plan
from meshrun.layout.tensors import Footprint
from meshrun.modes import proof
from meshrun.modes.job import Job
from meshrun.program.graph import Computation, Tensors
from meshrun.program.inference_program import InferenceProgram
from meshrun.program.model import Model
from meshrun.program.survey import survey

Item = TypeVar("Item")
Example = Mapping[str, Sequence[int]]
# From the model, the number of rows and each feature's length to a graph.
Make = Callable[[Model, int, Mapping[str, int]], Computation]

_DEFAULT_BATCH = ("sequences_per_replica", 32)
_WINDOW_BATCHES = 64
_SHORTEST_BUCKET = 32
_BATCHES_WORTH_A_PROGRAM = 8


@dataclasses.dataclass(frozen=True)
class Work:
    """One kind of program. Its name tells it from every other kind on the same runner."""

    name: str
    make: Make
    limits: Mapping[str, int]
    # Whether a row's result is the same with any padding and among any other rows.
    rows_are_independent: bool = True


class Runner:
    def __init__(self, job: Job, model: Model) -> None:
        self._job, self._model = job, model
        self._plan: Plan | None = None
        self._is_proved = self._has_experts = False
        self._programs: dict[tuple[str, int, tuple[int, ...]], InferenceProgram] = {}
        self._source: Weights | None = None
        self._arrays: Tensors = {}
        self._calls = 0

    def follow(self, plan: Plan, has_experts: bool) -> None:
        """Takes the mesh of a training run, whose placement is proved already."""
        self._plan, self._has_experts, self._is_proved = plan, has_experts, True

    def use(self, weights: Weights | Tensors) -> None:
        """Stored weights, or arrays that are on the mesh already."""
        self._source, self._arrays = (None, weights) if isinstance(weights, dict) else (weights, {})
        self._calls = 0

    def plan(self, work: Work) -> Plan:
        if self._plan is None:
            probe = survey(work.make(self._model, 1, work.limits))
            footprint = probe.footprint(tuple(probe.variables.values()))
            self._has_experts = footprint.has_experts
            self._plan = self._make_plan(work, footprint)
        return self._plan

    def windows(self, work: Work, items: Iterable[Item]) -> Iterator[list[Item]]:
        """Bounded stretches of the input, within which rows may be sorted by length."""
        windows = chunks(
            items if hosts.is_first() else (), self.plan(work).microbatch_size * _WINDOW_BATCHES
        )
        # The first host's input is every host's, so none can run out before another.
        return iter(lambda: hosts.from_first(next(windows, [])), [])

    def map(self, work: Work, examples: Sequence[Example], output: str) -> list[np.ndarray]:
        """One of the program's outputs for each example, in order."""
        plan = self.plan(work)
        is_free = work.rows_are_independent and not self._has_experts
        order = list(range(len(examples)))
        if is_free:
            order.sort(key=lambda index: [-len(examples[index][name]) for name in work.limits])
        rows = self._rows(work, plan, len(examples))
        batches = list(chunks(order, rows))
        needs = [_lengths(work, [examples[i] for i in batch], is_free) for batch in batches]
        results: dict[int, np.ndarray] = {}
        for batch, lengths in zip(batches, self._shared(work, rows, needs), strict=True):
            # Spare rows repeat a real one: an empty row might never stop decoding.
            filled = [examples[index] for index in batch + batch[:1] * (rows - len(batch))]
            features = {
                name: _padded([example[name] for example in filled], length)
                for name, length in zip(work.limits, lengths, strict=True)
            }
            results.update(zip(batch, self.run(work, features)[output], strict=False))
        return [results[index] for index in range(len(examples))]

    def run(self, work: Work, features: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        rows = len(next(iter(features.values())))
        program = self.program(work, rows, {name: features[name].shape[1] for name in work.limits})
        self._load(program)
        number, self._calls = self._calls, self._calls + 1

        def call() -> Tensors:
            return program(self._arrays, features, number, self._job.session.options.seed)

        if self._is_proved:
            return dict(jax.device_get(call()))
        self._is_proved = True
        self._job.session.bindings.report_unread()
        console.say("Compiling...")
        program.compiled  # noqa: B018
        outputs, _ = proof.prove(self._job, self.plan(work), program, call, lambda _: self._arrays)
        return dict(jax.device_get(outputs))

    def program(self, work: Work, rows: int, lengths: Mapping[str, int]) -> InferenceProgram:
        key = (work.name, rows, tuple(lengths.values()))
        if key not in self._programs:
            plan = self.plan(work)
            model = dataclasses.replace(self._model, mesh=plan.mesh)
            computation = work.make(model, rows, lengths)
            self._programs[key] = InferenceProgram(computation, self._job.device_mesh(plan))
        return self._programs[key]

    def _make_plan(self, work: Work, footprint: Footprint) -> Plan:
        session = self._job.session
        origin = session.bindings.origin("run.batch_size")
        batch = session.config.batch_size
        is_unbound = not session.bindings.is_bound("run.batch_size")
        if is_unbound or (origin.is_inherited and work.rows_are_independent):
            batch = _DEFAULT_BATCH  # An inherited batch was sized for training.
        demand = self._job.demand(batch, work.limits)
        # Rows do not affect each other's results, so a batch may grow to fit the mesh.
        replicas = demand.meshes()[0].replicas
        rows = batching.global_batch(batch, demand.longest, replicas, exact=False)
        demand = dataclasses.replace(
            demand, batch=("sequences_per_batch", _round_up(rows, replicas))
        )
        plan = make_plan(demand, footprint)
        lengths = ", ".join(f"{name} {length}" for name, length in work.limits.items())
        self._job.show_plan(plan, {"batch": f"up to {plan.microbatch_size} sequences ({lengths})"})
        return plan

    def _rows(self, work: Work, plan: Plan, count: int) -> int:
        """A whole batch, unless all the input so far is smaller than one."""
        needed = plan.microbatch_size
        if count < needed and not self._has_experts:  # Experts' capacity depends on the batch.
            needed = min(needed, _round_up(_round_up(count, 8), plan.mesh.replicas))
        compiled = [
            rows for name, rows, _ in self._programs if name == work.name and rows >= needed
        ]
        return min(compiled, default=needed)

    def _shared(self, work: Work, rows: int, needs: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """Lengths for each batch. Compiling costs more than a few batches of extra padding."""
        longest = tuple(map(max, zip(*needs, strict=True)))
        offered = {
            lengths for name, size, lengths in self._programs if (name, size) == (work.name, rows)
        }
        offered |= {need for need in needs if needs.count(need) >= _BATCHES_WORTH_A_PROGRAM}

        def best(need: tuple[int, ...]) -> tuple[int, ...]:
            fitting = [o for o in offered if all(a >= b for a, b in zip(o, need, strict=True))]
            return min([*fitting] or [longest], key=sum)

        return [best(need) for need in needs]

    def _load(self, program: InferenceProgram) -> None:
        absent = {n: v for n, v in program.survey.variables.items() if n not in self._arrays}
        if not absent:
            return
        assert self._source is not None
        sources = Sources()
        sources.take(self._source, {name: name for name in absent})
        sources.check(absent, absent, "Give the gin file that the model was trained with.")
        sources.report(absent, absent)
        if unused := [n for n in sources.unused(self._source) if not n.startswith("teacher/")]:
            console.warn(
                f"The model does not use {len(unused)} stored weights: {console.listed(unused, 3)}."
            )
        for name, value in sources.values(absent, seed=0):
            self._arrays[name] = program.mesh.put(value, absent[name])


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def _lengths(work: Work, examples: Sequence[Example], may_shorten: bool) -> tuple[int, ...]:
    def bucket(name: str) -> int:
        longest = max(_SHORTEST_BUCKET, *(len(example[name]) for example in examples))
        return min(work.limits[name], 2 ** math.ceil(math.log2(longest)))

    return tuple(bucket(name) if may_shorten else limit for name, limit in work.limits.items())


def _padded(rows: Sequence[Sequence[int]], length: int) -> np.ndarray:
    array = np.zeros((len(rows), length), np.int32)
    for index, ids in enumerate(rows):
        array[index, : len(ids)] = ids
    return array


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
