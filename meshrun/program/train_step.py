"""One training step as one XLA program: microbatches, accumulation and the update."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshrun.errors import UsageError
from meshrun.layout.plan import Plan, refusal
from meshrun.layout.tensors import Footprint, TensorSpec
from meshrun.program import module
from meshrun.program.device_mesh import DeviceMesh
from meshrun.program.graph import Tensors
from meshrun.program.survey import Survey, survey
from meshrun.program.training import LOSS, Training, gradient_specs

_COUNTERS = TensorSpec((("counter", 2),), "int32")


def training_footprint(training: Training) -> tuple[Footprint, Survey]:
    """What the planner needs, from the graphs for the smallest batch on one device."""
    training = dataclasses.replace(training, outer_batch=1)
    gradients = survey(training.gradients(microbatch_size=1, microbatches=1))
    state = survey(training.update(gradients)).variables | gradients.variables
    summed = tuple(gradient_specs(gradients).values())
    return gradients.footprint(tuple(state.values()), summed), gradients


class TrainStep:
    def __init__(self, training: Training, plan: Plan, mesh: DeviceMesh) -> None:
        model = dataclasses.replace(training.model, mesh=plan.mesh)
        training = dataclasses.replace(training, model=model)
        self.plan, self.mesh = plan, mesh
        self._gradients = survey(training.gradients(plan.microbatch_size, plan.microbatches))
        if plan.mesh.obstacle(self._gradients.shapes):  # Only experts can get this far.
            raise UsageError(refusal(plan.mesh, self._gradients.shapes))
        self._update = survey(training.update(self._gradients))
        self.weights = self._gradients.variables
        self.variables = self._update.variables | self.weights  # With the optimizer's slots.
        self.trained_count = len(gradient_specs(self._gradients))
        self.flops = self._gradients.flops * plan.microbatches
        # A flat batch would lose its sharding when reshaped inside the program.
        self._batch = {
            name: TensorSpec((("microbatch", plan.microbatches), *spec.dims), spec.dtype)
            for name, spec in self._gradients.computation.inputs.items()
        }

    @functools.cached_property
    def function(self) -> Any:
        """(state, batch, counters) -> (state, metrics). The old state's memory is reused."""
        gradients = module.lower(self._gradients, self.mesh)
        update = module.lower(self._update, self.mesh)

        def train_step(state: Tensors, batch: Tensors, counters: Any) -> tuple[Tensors, Tensors]:
            sums, assigned = self._accumulate(gradients, state, batch, counters)
            state = state | assigned
            metrics, updated = update(self.mesh, state, sums, jnp.append(counters, -1))
            squares = [jnp.sum(jnp.square(sums[name])) for name in gradient_specs(self._gradients)]
            metrics |= {"loss": sums[LOSS], "gradient_norm": jnp.sqrt(jnp.sum(jnp.stack(squares)))}
            return state | updated, metrics

        layouts = {name: value.sharding for name, value in self.arguments[0].items()}
        return jax.jit(train_step, out_shardings=(layouts, self.mesh.sharding()), donate_argnums=0)

    @property
    def arguments(self) -> tuple[Tensors, Tensors, Any]:
        """The shapes and shardings of the function's arguments."""
        state = {name: self.mesh.abstract(spec) for name, spec in self.variables.items()}
        batch = {name: self.mesh.abstract(spec) for name, spec in self._batch.items()}
        return state, batch, self.mesh.abstract(_COUNTERS)

    @functools.cached_property
    def lowered(self) -> jax.stages.Lowered:
        return self.function.lower(*self.arguments)

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        return self.lowered.compile()

    def put_batch(self, features: Mapping[str, np.ndarray]) -> Tensors:
        """Deals rows out to microbatches in turn, as the original does."""
        placed = {}
        for name, spec in self._batch.items():
            count, *batch_shape, length = spec.shape
            rows = features[name].reshape(*batch_shape, count, length)
            placed[name] = self.mesh.put(np.moveaxis(rows, -2, 0), spec)
        return placed

    def __call__(
        self, state: Tensors, batch: Tensors, step: int, seed: int
    ) -> tuple[Tensors, Tensors]:
        counters = self.mesh.put(np.array([step, seed]), _COUNTERS)
        state, metrics = self.compiled(state, batch, counters)
        return state, metrics

    def _accumulate(
        self, gradients: module.Module, state: Tensors, batch: Tensors, counters: Any
    ) -> tuple[Tensors, Tensors]:
        """The float32 sums of loss and gradients, and the variables that layers assigned."""
        if self.plan.microbatches == 1:
            only = {name: value[0] for name, value in batch.items()}
            return gradients(self.mesh, state, only, jnp.append(counters, 0))

        def add_microbatch(carry: tuple[Tensors, Tensors], item: tuple[Any, Tensors]) -> Any:
            (sums, assigned), (index, features) = carry, item
            terms, assigned = gradients(
                self.mesh, state | assigned, features, jnp.append(counters, index)
            )
            return (jax.tree.map(jnp.add, sums, terms), assigned), None

        zeros = {
            name: jax.lax.with_sharding_constraint(
                jnp.zeros(spec.shape, jnp.float32), self.mesh.sharding(spec.names)
            )
            for name, spec in self._gradients.outputs.items()
        }
        start = (zeros, {name: state[name] for name in self._gradients.assigned})
        items = (jnp.arange(self.plan.microbatches), batch)
        return jax.lax.scan(add_microbatch, start, items)[0]
