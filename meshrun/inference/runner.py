"""Runs a trained model over token ids: batches them, and keeps programs and weights at hand."""

import collections
import contextlib
import dataclasses
import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeVar

import jax
import numpy as np

from meshrun.checkpoints import Weights
from meshrun.cluster import hosts
from meshrun.errors import MeshrunError, UsageError, blame_input, not_finite, summarize
from meshrun.inference import windows
from meshrun.inference.decoding.search import Method
from meshrun.inference.decoding.shapes import Shape
from meshrun.inference.decoding.slots import Slots
from meshrun.inference.held_weights import HeldWeights
from meshrun.inference.windows import chunks
from meshrun.io import console
from meshrun.job import ProgramKind, ProgramRequest
from meshrun.layout import batching
from meshrun.layout.batching import round_up
from meshrun.libraries import versions
from meshrun.runtime.xla import kernel_check, out_of_memory
from meshrun.runtime.xla.placed_job import PlacedJob
from meshrun.runtime.xla.programs import Encoder, InferenceProgram, PlacedProgram, Tensors
from meshrun.telemetry.placement import proof

Item = TypeVar("Item")
Example = Mapping[str, Sequence[int]]
Lengths = tuple[int, ...]  # In the order of a kind's features.
Batch = tuple[list[int], Lengths]  # The indices of its examples, and what they are padded to.

_SHORTEST_INPUTS, _SHORTEST_TARGETS = 32, 8
_BATCHES_WORTH_A_PROGRAM = 8


class Runner:
    def __init__(self, placed: PlacedJob, is_proved: bool = False) -> None:
        """`is_proved` is for the mesh of a training run, whose placement is proved already."""
        self.job = placed.job
        self.placed = placed
        self._is_proved = is_proved
        self._has_announced = is_proved
        self._programs: dict[ProgramRequest, InferenceProgram] = {}
        self._slots: dict[tuple[ProgramRequest, Method], Slots] = {}
        # For each shape of decoding step that is not built, the steps that would have used it.
        self.steps_without: collections.Counter[Shape] = collections.Counter()
        self.weights = HeldWeights({}, self.job.is_original)
        self.int8_state: Literal["unchecked", "checking", "trusted"] = "trusted"
        self._calls = 0
        self.seed = self.job.settings.run.seed  # For Mesh-TF's loop.

    @property
    def has_run_out_of_memory(self) -> bool:
        return self.job.plan != self.placed.job.plan

    def use(self, weights: Weights | Tensors) -> None:
        """Sets the weights: stored ones, or arrays that are on the mesh already."""
        self.weights = HeldWeights(weights, self.job.is_original)
        if self.weights.source is not None:
            self.weights.source.shapes  # noqa: B018  It refuses a wrong LoRA base, before compiling.
        self.int8_state = "unchecked" if self.job.model.precision.is_int8 else "trusted"
        self._calls = 0

    def windows(
        self, items: Iterable[Item], results_each: int = 1, **options: bool
    ) -> Iterator[list[Item]]:
        return windows.of(items, self.job.plan.microbatch_size, results_each, **options)

    def map(
        self,
        kind: ProgramKind,
        limits: Mapping[str, int],
        examples: Sequence[Example],
        output: str,
        most_rows: int | None = None,
    ) -> list[np.ndarray]:
        """Runs a program over the examples, and returns one of its outputs for each, in order."""
        groups = collections.defaultdict(list)  # Long rows go apart, in smaller batches.
        for index, example in enumerate(examples):
            longest = max(_buckets(kind, limits, [example])) if self._may_regroup(kind) else 0
            groups[longest if batching.is_long(longest) else 0].append(index)
        results: dict[int, np.ndarray] = {}
        for long_length, indices in groups.items():
            group = [examples[index] for index in indices]
            while any(index not in results for index in indices):
                rows = self._rows(kind, len(group), most_rows)
                with self.shrinking_if_out_of_memory(rows):
                    plan = self._long_batches if long_length else self._usual_batches
                    rows, batches = plan(kind, limits, group, rows)
                    for batch, lengths in batches:
                        features = _features(kind, [group[i] for i in batch], rows, lengths)
                        found = _output(self._run(kind, features), output)
                        results.update(zip((indices[i] for i in batch), found, strict=False))
        return [results[index] for index in range(len(examples))]

    @contextlib.contextmanager
    def shrinking_if_out_of_memory(self, rows: int) -> Iterator[None]:
        """Catches an out-of-memory error in batches of `rows`, and halves them for a retry."""
        replicas = self.job.plan.mesh.replicas
        fewer = rows // 2 // replicas * replicas
        with self._explain_memory(f"with batches of {rows}", fewer):
            try:
                yield
            except out_of_memory.ERROR_TYPES as error:
                # Other hosts may be waiting in the program. Experts' results depend on the batch.
                is_fixed = hosts.share().count > 1 or self.job.has_experts
                can_shrink = fewer and not is_fixed and versions.can_prepare()
                if not (can_shrink and out_of_memory.is_in_pool(error)):
                    raise
                traceback.clear_frames(error.__traceback__)  # They hold the failed batch's arrays.
                console.warn(f"Out of memory with batches of {rows}. Going on with {fewer}.")
                plan = dataclasses.replace(self.job.plan, batch_size=fewer, microbatches=1)
                self.job = dataclasses.replace(self.job, plan=plan)

    @contextlib.contextmanager
    def _explain_memory(self, when: str, fewer_rows: int = 0) -> Iterator[None]:
        """Turns an out-of-memory error into advice. Training handles its own."""
        try:
            yield
        except out_of_memory.ERROR_TYPES as error:
            if self.job.mode == "train" or not out_of_memory.is_anywhere(error):
                raise
            if out_of_memory.is_outside_pool(error):
                raise out_of_memory.smaller_pool_error(error, is_training=False) from error
            fix = "Use devices with more memory, more devices, shorter lengths or fewer beams."
            if fewer_rows and self.job.programs:
                command = self.job.command_with(batch_size=fewer_rows)
                fix = f"Where TensorFlow is installed, make a --job for smaller ones: {command}"
            elif fewer_rows:
                fix = f"Run again with --batch_size={fewer_rows}."
            reason = summarize(error)[:200].rstrip(".")
            raise MeshrunError(f"Out of memory {when} ({reason}). {fix}") from error

    def _may_regroup(self, kind: ProgramKind) -> bool:
        return kind.rows_are_independent and not self.job.has_experts

    def _usual_batches(
        self, kind: ProgramKind, limits: Mapping[str, int], examples: Sequence[Example], rows: int
    ) -> tuple[int, list[Batch]]:
        order = list(range(len(examples)))
        if not self._may_regroup(kind):
            lengths = tuple(limits[name] for name in kind.features)
            return rows, [(batch, lengths) for batch in chunks(order, rows)]
        order.sort(key=lambda index: [-len(examples[index][name]) for name in kind.features])
        batches = list(chunks(order, rows))
        needs = [_buckets(kind, limits, [examples[i] for i in batch]) for batch in batches]
        return rows, list(zip(batches, self._batch_lengths(kind, rows, needs), strict=True))

    def _long_batches(
        self, kind: ProgramKind, limits: Mapping[str, int], examples: Sequence[Example], rows: int
    ) -> tuple[int, list[Batch]]:
        plan, need = self.job.plan, _buckets(kind, limits, examples)
        rows = min(rows, batching.rows_at(max(need), plan.microbatch_size, plan.mesh.replicas, 2))
        at_hand = [(_lengths_of(request), request.rows) for request in self.at_hand(kind)]
        if versions.can_prepare():  # Padding to the next size would cost more than a program.
            at_hand = [one for one in at_hand if max(one[0]) == max(need)]
        lengths, rows = min((one for one in at_hand if _holds(one[0], need)), default=(need, rows))
        return rows, [(batch, lengths) for batch in chunks(range(len(examples)), rows)]

    def run(self, kind: ProgramKind, features: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Runs one batch, whose size is the caller's and cannot shrink."""
        rows = len(features[kind.features[0]])
        with self._explain_memory(f"with batches of {rows}", rows // 2):
            return self._run(kind, features)

    def _run(self, kind: ProgramKind, features: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        rows = len(features[kind.features[0]])
        program = self.program(kind, rows, {n: features[n].shape[1] for n in kind.features})
        self.announce_compiling()
        weights = self.weights_for(program)
        number, self._calls = self._calls, self._calls + 1
        outputs = self.with_proof(lambda: program(weights, features, number, self.seed), program)
        found = dict(jax.device_get(outputs))
        if not all(np.isfinite(value).all() for value in found.values()):
            raise not_finite(self.job.model.precision.name)
        return found

    def announce_compiling(self) -> None:
        if not self._has_announced:
            console.say("Compiling...")
        self._has_announced = True

    def with_proof(self, work: Callable[[], Item], *programs: PlacedProgram) -> Item:
        """Calls `work`. The first call also proves which devices its programs run on."""
        if self._is_proved:
            return work()
        for program in programs:
            program.compiled  # noqa: B018  So that the trace holds the run alone.
        first, *others = programs
        done, _ = proof.prove(self.placed, first, work, lambda _: self.weights.arrays, others)
        self._is_proved = True
        return done

    def program(self, kind: ProgramKind, rows: int, lengths: Mapping[str, int]) -> InferenceProgram:
        return self.program_for(self.job.request(kind, rows, tuple(lengths.items())))

    def program_for(self, request: ProgramRequest) -> InferenceProgram:
        """Returns a program, or the same with plain attention if its fused kernels fail."""
        if request in self._programs:
            return self._programs[request]
        portable = self.placed.program(request)
        placed_as = Encoder if request.kind.name == "encode" else InferenceProgram
        program = placed_as(portable, self.placed.mesh(portable.request.mesh))
        if portable.kernel_check:
            try:
                kernel_check.check(program)
                with kernel_check.blame_kernels(program):
                    program.compiled  # noqa: B018
            except kernel_check.KernelError as error:
                kernel_check.announce_failure(error, self.job.settings.launch.attention)
                self.job = self.job.with_unfused_inference()
                return self.program(request.kind, request.rows, dict(request.lengths))
        self._programs[request] = program
        return program

    def slots_for(self, step: ProgramRequest, method: Method) -> Slots:
        if (step, method) not in self._slots:
            program = self.program_for(step)
            self._slots[step, method] = Slots(program.portable, program.mesh, method)
        return self._slots[step, method]

    def at_hand(self, kind: ProgramKind) -> list[ProgramRequest]:
        """Returns the programs of this kind that are built already."""
        requests = [*self._programs, *(program.request for program in self.job.programs)]
        plan = self.job.plan
        if self.has_run_out_of_memory:
            requests = [r for r in requests if r.rows <= plan.microbatch_size]
        return [r for r in requests if (r.kind, r.mesh) == (kind, plan.mesh)]

    def rows_for(self, count: int) -> int:
        """Returns the rows of a batch for `count` examples: a whole batch, unless they are few."""
        plan = self.job.plan
        if self.job.has_experts:  # Their capacity depends on the batch.
            return plan.microbatch_size
        return min(plan.microbatch_size, round_up(round_up(count, 8), plan.mesh.replicas))

    def weights_for(self, *programs: PlacedProgram) -> Tensors:
        portables = [program.portable for program in programs]
        with contextlib.ExitStack() as scope:
            if self.weights.lacks_any(portables):
                assert self.weights.source is not None
                # Predicting seldom needs another program, except for int8's check.
                if self.job.mode == "predict" and self.int8_state != "checking":
                    self.placed.builder.release()
                unread = f"Cannot read the weights of {self.weights.source.name}"
                fix = "They must stay in place until they are first used."
                scope.enter_context(blame_input(unread, fix))
                scope.enter_context(self._explain_memory("while loading the weights"))
            return self.weights.for_programs(portables, programs[0].mesh)

    def _rows(self, kind: ProgramKind, count: int, most: int | None) -> int:
        needed = self.rows_for(count)
        if most:
            return min(needed, round_up(most, self.job.plan.mesh.replicas))
        at_hand = self._usual_at_hand(kind) if self._may_regroup(kind) else self.at_hand(kind)
        return min((r.rows for r in at_hand if r.rows >= needed), default=needed)

    def _usual_at_hand(self, kind: ProgramKind) -> list[ProgramRequest]:
        """Returns `at_hand` without programs for long rows, unless nothing can be built."""
        at_hand = self.at_hand(kind)
        if not versions.can_prepare():
            return at_hand
        return [request for request in at_hand if not batching.is_long(max(_lengths_of(request)))]

    def _batch_lengths(self, kind: ProgramKind, rows: int, needs: list[Lengths]) -> list[Lengths]:
        """Picks each batch's lengths. Compiling costs more than a few batches of padding."""
        longest = tuple(map(max, zip(*needs, strict=True)))
        offered = {_lengths_of(r) for r in self._usual_at_hand(kind) if r.rows == rows}
        if not self.job.programs:  # A prepared job may run where nothing can be built.
            offered |= {need for need in needs if needs.count(need) >= _BATCHES_WORTH_A_PROGRAM}
        fitting = ([one for one in offered if _holds(one, need)] for need in needs)
        return [min(options or [longest], key=sum) for options in fitting]


def _output(outputs: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    if name not in outputs:
        raise UsageError(
            "This model's scoring program gives no score for each token. If it is from a job, "
            "prepare that again."
        )
    return outputs[name]


def _buckets(kind: ProgramKind, limits: Mapping[str, int], examples: Sequence[Example]) -> Lengths:
    def bucket(name: str) -> int:
        shortest = _SHORTEST_INPUTS if name.startswith("inputs") else _SHORTEST_TARGETS
        longest = max(shortest, *(len(example[name]) for example in examples))
        return min(limits[name], 2 ** math.ceil(math.log2(longest)))

    return tuple(map(bucket, kind.features))


def _lengths_of(request: ProgramRequest) -> Lengths:
    return tuple(length for _, length in request.lengths)


def _holds(lengths: Lengths, need: Lengths) -> bool:
    return all(a >= b for a, b in zip(lengths, need, strict=True))


def _features(
    kind: ProgramKind, examples: list[Example], rows: int, lengths: Lengths
) -> dict[str, np.ndarray]:
    """Pads a batch. Spare rows repeat a real one, since an empty row might never stop decoding."""
    features = {}
    for name, length in zip(kind.features, lengths, strict=True):
        features[name] = np.zeros((rows, length), np.int32)
        for row, example in enumerate(examples + examples[:1] * (rows - len(examples))):
            features[name][row, : len(example[name])] = example[name]
    return features
