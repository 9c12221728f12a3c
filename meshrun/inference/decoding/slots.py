"""The devices' side of the loop: slots with KV caches, which inputs enter and tokens extend."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshrun import upgrades
from meshrun.inference.decoding import entries, screening, search
from meshrun.inference.decoding.bans import Bans
from meshrun.inference.decoding.logits import Logits
from meshrun.inference.decoding.search import Arrivals, Method, Numbers, Sequences, Status
from meshrun.job import Search
from meshrun.job.spec import HIDDEN, Program
from meshrun.libraries import versions
from meshrun.runtime.devices import hardware
from meshrun.runtime.xla.device_mesh import DeviceMesh
from meshrun.runtime.xla.programs import ENCODED, INFERENCE_COUNTERS, PlacedProgram, Tensors

# An accelerator would idle while the host looks at each token. On a CPU, a look is all but free.
TOKENS_PER_VISIT = {"cpu": 1, "gpu": 8, "tpu": 8}
# A screen that fails costs time. Each failure spends an eighth of this, and each other step earns
# one, so a model whose best tokens lie too close is screened only now and then.
_SCREEN_CREDIT = 32


class State(NamedTuple):
    caches: Tensors
    sequences: Sequences


class Report(NamedTuple):
    """What the host reads after each visit."""

    status: Any
    position: Any
    beams: Any  # The finished ones or, where none has finished, those still going.
    log_probs: Any  # Of each of their tokens.
    beam_count: Any
    entries_needed: Any
    screen_failed: Any


class Slots(PlacedProgram):
    """A compiled step, (weights, state, numbers) -> (state, report), that works in place."""

    def __init__(
        self, step: Program, mesh: DeviceMesh, method: Method, options: Any = None
    ) -> None:
        super().__init__(step, mesh, options)
        self.method = method
        self.count = step.request.rows
        self._width = step.request.kind.beams  # A search may have fewer beams than the program.
        self.input_length = dict(step.request.lengths)["inputs"]
        self._entry_count, self.positions = _sizes_of(step)
        self.caches = {name: spec for name, spec in step.inputs.items() if "entries" in spec.names}
        self._weight_names = list(step.held_variables)
        self.screened_table = _table_to_screen(step, mesh, method)
        self._screen_credit = _SCREEN_CREDIT
        self._by_slot = mesh.sharding(["batch"])
        self.layout = State(
            {name: mesh.sharding(spec.names) for name, spec in self.caches.items()},
            jax.tree.map(lambda _: self._by_slot, self.abstract_state.sequences),
        )
        self.empty: Callable[[], State] = jax.jit(self._empty, out_shardings=self.layout)
        self._admit = jax.jit(
            self._with_arrivals, out_shardings=self.layout, donate_argnums=0, static_argnums=3
        )

    @functools.cached_property
    def abstract_state(self) -> State:
        state: State = jax.eval_shape(self._empty)
        return state

    def put(self, numbers: Numbers) -> Numbers:
        """Sends the numbers to the devices, so that no visit has to."""
        whole = self.mesh.sharding()
        placed: Numbers = jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, whole, lambda _: x), numbers
        )
        return placed

    def no_arrivals(self) -> Arrivals:
        """Returns empty arrays on the host, for the caller to fill in."""

        def zeros(*more: int, dtype: str = "int32") -> Any:
            return np.zeros((self.count, *more), dtype)

        numbers = {name: zeros() for name in Arrivals._fields}
        key, tokens = zeros(2, dtype="uint32"), zeros(self.positions + 1)
        return Arrivals(**numbers)._replace(is_new=zeros(dtype="bool"), key=key, tokens=tokens)

    def admit(self, state: State, encoded: Tensors, arrivals: Arrivals, is_prompt: bool) -> State:
        """Starts new inputs. With `is_prompt`, their encoding goes into self-attention's caches."""
        new: State = self._admit(state, encoded, arrivals, self._width if is_prompt else 1)
        return new

    def advance(self, weights: Tensors, state: State, numbers: Numbers) -> tuple[State, Report]:
        used = {name: weights[name] for name in self._weight_names}
        tries_screen = np.bool_(self._screen_credit > 0)
        state, report = self.compiled(used, state, numbers, tries_screen)
        if self.screened_table:
            change = -_SCREEN_CREDIT // 8 if tries_screen and report.screen_failed else 1
            self._screen_credit = min(_SCREEN_CREDIT, self._screen_credit + change)
        return state, report

    def _lowering(self, step: Callable[..., Tensors]) -> "jax.stages.Lowered":
        def one_token(
            weights: Tensors, numbers: Numbers, tries_screen: jax.Array, state: State
        ) -> tuple[State, Any]:
            old, features = self._before_step(state.sequences)
            found = step(
                weights, state.caches | features, jnp.zeros(INFERENCE_COUNTERS.shape, "int32")
            )
            caches = {name: found.get(name, cache) for name, cache in state.caches.items()}
            if table := self.screened_table:  # XLA drops the step's own logits.
                matters = (old.status == Status.RUNNING.value) & (old.position >= old.first)
                hidden = found[f"{HIDDEN}{table}"][:, 0]
                best, is_enough = screening.likeliest(
                    hidden, weights[table], numbers.screen, matters, tries_screen
                )
                return State(caches, search.extend(old, best, self.method, numbers)), ~is_enough
            layouts = self._by_slot, self._by_slot, self.mesh.sharding()
            extend = self._on_each_device(self._extend, layouts, self._by_slot)
            new = extend(old, found["logits"][:, : self.method.beams], numbers)
            return State(caches, new), False

        def visit(
            weights: Tensors, state: State, numbers: Numbers, tries_screen: jax.Array
        ) -> tuple[State, Report]:
            count = TOKENS_PER_VISIT[self.mesh.platform]
            state, screen_failed = lax.fori_loop(
                0,
                count,
                lambda _, carried: one_token(weights, numbers, tries_screen, carried[0]),
                (state, jnp.bool_(False)),
                unroll=count == 1,
            )
            return state, _report(state.sequences, screen_failed)

        whole, shapes = self.mesh.sharding(), self.method.ban_shapes
        weights = jax.tree.map(self.mesh.abstract, self.portable.held_variables)
        bans = Bans(*(np.zeros(shape, "int32") for shape in shapes)) if shapes else None
        numbers = Numbers.of(Search(1, 0.0, -1, 1), 1, bans)
        if table := self.screened_table:
            numbers = numbers._replace(screen=jax.eval_shape(screening.of_table, weights[table]))
        return jax.jit(
            visit,
            in_shardings=(None, self.layout, whole, whole),
            out_shardings=(self.layout, whole),
            donate_argnums=1,
        ).lower(weights, self.abstract_state, numbers, np.True_)

    def _before_step(self, old: Sequences) -> tuple[Sequences, Tensors]:
        """Returns the sequences with an entry for their last tokens, and the step's inputs."""
        is_running, reuses = old.status == Status.RUNNING.value, self.method.reuses_entries
        allotted, places = entries.allot(old.entries, old.position, is_running, self._width, reuses)
        seen, spare = self._with_spare_beams(allotted.seen), self._width - self.method.beams
        features = {
            "ids": self._with_spare_beams(search.last_tokens(old)),
            "position": jnp.minimum(old.position, self.positions - 1),
            "input_length": old.input_length,
            "places": jnp.pad(places, [(0, 0), (0, spare)], constant_values=-1),
            "seen": seen,
            "entry_positions": allotted.positions,
        }
        return old._replace(entries=allotted), upgrades.step_inputs(features, self.portable.inputs)

    def _extend(self, old: Sequences, scores: jax.Array, numbers: Numbers) -> Sequences:
        # The controls need them by row in any case.
        lie_transposed = self.mesh.platform == "cpu" and not self.method.has_controls
        return search.extend(old, Logits(scores, lie_transposed), self.method, numbers)

    def _with_spare_beams(self, values: jax.Array) -> jax.Array:
        """Repeats the last beam up to the program's width. The copies write nothing."""
        spare = (0, self._width - self.method.beams)
        return jnp.pad(values, [(0, 0), spare, *[(0, 0)] * (values.ndim - 2)], mode="edge")

    def _start(self, arrivals: Arrivals) -> Sequences:
        return search.start(arrivals, self.method.beams, self._width, self._entry_count)

    def _empty(self) -> State:
        caches = {name: jnp.zeros(spec.shape, spec.dtype) for name, spec in self.caches.items()}
        nobody = jax.tree.map(jnp.zeros_like, self.no_arrivals())
        return State(caches, self._start(nobody))

    def _with_arrivals(self, state: State, encoded: Tensors, new: Arrivals, copies: int) -> State:
        layout = {name: self.layout.caches[name] for name in encoded}
        fill = self._on_each_device(
            functools.partial(_fill, window=self.input_length, copies=copies),
            (layout, self.mesh.sharding(ENCODED), self._by_slot),
            layout,
        )
        filled = fill({name: state.caches[name] for name in encoded}, encoded, new)
        fresh = self._start(new)
        return State(state.caches | filled, search.by_slot(new.is_new, fresh, state.sequences))

    def _on_each_device(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        """Runs a function on each shard. XLA would gather the operands of a scatter or a loop."""
        in_specs, out_specs = jax.tree.map(lambda sharding: sharding.spec, (inputs, outputs))
        return jax.shard_map(
            function, mesh=self.mesh.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )


def _sizes_of(step: Program) -> tuple[int, int]:
    """Returns the entries of self-attention's caches, and the most positions of a sequence."""
    lengths, width = dict(step.request.lengths), step.request.kind.beams
    if "entries" in lengths:
        return lengths["entries"], lengths["targets"]
    count = upgrades.entry_count(step.inputs)
    return count, count // width


def _table_to_screen(step: Program, mesh: DeviceMesh, method: Method) -> str | None:
    """Returns the output layer, if only its best token is needed and int8 finds that sooner."""
    if method.keeps_log_probs or not step.output_table or step.request.kind.beams > 1:
        return None
    table = step.held_variables[step.output_table]
    is_one_cpu = mesh.platform == "cpu" and mesh.layout.size == 1
    # The product is built with parts of jax that only the version for preparing is known to have.
    has_product = is_one_cpu and hardware.has_vnni() and versions.can_prepare()
    is_large = table.shape[0] >= screening.SMALLEST_VOCABULARY and table.names[0] == "vocab"
    dtypes = {spec.dtype for spec in step.inputs.values() if "entries" in spec.names}
    is_exact = dtypes | {table.dtype} == {"float32"}
    return step.output_table if has_product and is_large and is_exact else None


def _fill(
    caches: Tensors, encoded: Tensors, arrivals: Arrivals, window: int, copies: int
) -> Tensors:
    """Copies encoded inputs into the new slots' caches, with `copies` entries for a token."""
    (new_slots,) = jnp.nonzero(arrivals.is_new, size=len(arrivals.is_new))
    offsets = jnp.arange(window * copies) // copies

    def with_one(number: jax.Array, caches: Tensors) -> Tensors:
        slot = new_slots[number]
        is_own = (offsets < arrivals.input_length[slot])[:, None, None]

        def write(cache: jax.Array, tokens: jax.Array) -> jax.Array:
            block = jnp.take(tokens, arrivals.start[slot] + offsets, axis=0, mode="clip")
            block = jnp.where(is_own, block, 0).swapaxes(0, 1)
            return lax.dynamic_update_slice(cache, block[None], (slot, 0, 0, 0))

        return {name: write(cache, encoded[name]) for name, cache in caches.items()}

    return dict(lax.fori_loop(0, arrivals.is_new.sum(), with_one, caches))


def _report(sequences: Sequences, screen_failed: jax.Array) -> Report:
    finished = jnp.isfinite(sequences.finished_scores).sum(-1)
    going = jnp.isfinite(sequences.log_probs).sum(-1)
    has_finished = (finished > 0)[:, None, None]
    beams = jnp.where(has_finished, sequences.finished, sequences.tokens)
    log_probs = jnp.where(has_finished, sequences.finished_log_probs, sequences.token_log_probs)
    count = jnp.where(finished > 0, finished, jnp.maximum(going, 1))
    needed = entries.needed(sequences.entries)
    return Report(
        sequences.status, sequences.position, beams, log_probs, count, needed, screen_failed
    )
