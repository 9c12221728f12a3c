"""The devices' side of the loop: slots with KV caches, which inputs enter and tokens extend."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshrun.inference.decoding import search
from meshrun.inference.decoding.bans import Bans
from meshrun.inference.decoding.logits import Logits
from meshrun.inference.decoding.search import Arrivals, Method, Numbers, Sequences
from meshrun.job import Program, Search
from meshrun.runtime.xla.device_mesh import DeviceMesh
from meshrun.runtime.xla.programs import ENCODED, INFERENCE_COUNTERS, PlacedProgram, Tensors

# An accelerator would idle while the host looks at each token. On a CPU, a look is all but free.
TOKENS_PER_VISIT = {"cpu": 1, "gpu": 8, "tpu": 8}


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
        self.positions = step.inputs["origins"].shape[-1]
        self.caches = {name: spec for name, spec in step.inputs.items() if "entries" in spec.names}
        self._weight_names = list(step.held_variables)
        self._by_slot = mesh.sharding(["batch"])
        self.layout = State(
            {name: mesh.sharding(spec.names) for name, spec in self.caches.items()},
            Sequences(*[self._by_slot] * len(Sequences._fields)),  # type: ignore[arg-type]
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
        state, report = self.compiled(used, state, numbers)
        return state, report

    def _lowering(self, step: Callable[..., Tensors]) -> "jax.stages.Lowered":
        def one_token(weights: Tensors, numbers: Numbers, _: jax.Array, state: State) -> State:
            sequences = state.sequences
            features = state.caches | {
                "ids": self._with_spare_beams(search.last_tokens(sequences)),
                # A slot that has stopped goes on writing, and must stay in its own part.
                "position": jnp.minimum(sequences.position, self.positions - 1),
                "input_length": sequences.input_length,
                "origins": self._with_spare_beams(sequences.origins),
            }
            found = step(weights, features, jnp.zeros(INFERENCE_COUNTERS.shape, "int32"))
            extend = self._on_each_device(
                self._extend,
                (self._by_slot, self._by_slot, self.mesh.sharding()),
                self._by_slot,
            )
            sequences = extend(sequences, found.pop("logits")[:, : self.method.beams], numbers)
            return State(state.caches | found, sequences)

        def visit(weights: Tensors, state: State, numbers: Numbers) -> tuple[State, Report]:
            body = functools.partial(one_token, weights, numbers)
            count = TOKENS_PER_VISIT[self.mesh.platform]
            state = lax.fori_loop(0, count, body, state, unroll=count == 1)
            return state, _report(state.sequences)

        whole, shapes = self.mesh.sharding(), self.method.ban_shapes
        bans = Bans(*(np.zeros(shape, "int32") for shape in shapes)) if shapes else None
        return jax.jit(
            visit,
            in_shardings=(None, self.layout, whole),
            out_shardings=(self.layout, whole),
            donate_argnums=1,
        ).lower(
            jax.tree.map(self.mesh.abstract, self.portable.held_variables),
            self.abstract_state,
            Numbers.of(Search(1, 0.0, -1, 1), 1, bans),
        )

    def _extend(self, old: Sequences, scores: jax.Array, numbers: Numbers) -> Sequences:
        # The controls need them by row in any case.
        lie_transposed = self.mesh.platform == "cpu" and not self.method.has_controls
        return search.extend(old, Logits(scores, lie_transposed), self.method, numbers)

    def _with_spare_beams(self, values: jax.Array) -> jax.Array:
        """Repeats the last beam up to the program's width. Nothing reads what the copies write."""
        spare = (0, self._width - self.method.beams)
        return jnp.pad(values, [(0, 0), spare, *[(0, 0)] * (values.ndim - 2)], mode="edge")

    def _empty(self) -> State:
        caches = {name: jnp.zeros(spec.shape, spec.dtype) for name, spec in self.caches.items()}
        nobody = jax.tree.map(jnp.zeros_like, self.no_arrivals())
        return State(caches, search.start(nobody, self.method.beams))

    def _with_arrivals(self, state: State, encoded: Tensors, new: Arrivals, copies: int) -> State:
        layout = {name: self.layout.caches[name] for name in encoded}
        fill = self._on_each_device(
            functools.partial(_fill, window=self.input_length, copies=copies),
            (layout, self.mesh.sharding(ENCODED), self._by_slot),
            layout,
        )
        filled = fill({name: state.caches[name] for name in encoded}, encoded, new)
        fresh = search.start(new, self.method.beams)
        return State(state.caches | filled, search.by_slot(new.is_new, fresh, state.sequences))

    def _on_each_device(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        """Runs a function on each shard. XLA would gather the operands of a scatter or a loop."""
        in_specs, out_specs = jax.tree.map(lambda sharding: sharding.spec, (inputs, outputs))
        return jax.shard_map(
            function, mesh=self.mesh.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )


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


def _report(sequences: Sequences) -> Report:
    finished = jnp.isfinite(sequences.finished_scores).sum(-1)
    going = jnp.isfinite(sequences.log_probs).sum(-1)
    has_finished = (finished > 0)[:, None, None]
    beams = jnp.where(has_finished, sequences.finished, sequences.tokens)
    log_probs = jnp.where(has_finished, sequences.finished_log_probs, sequences.token_log_probs)
    count = jnp.where(finished > 0, finished, jnp.maximum(going, 1))
    return Report(sequences.status, sequences.position, beams, log_probs, count)
