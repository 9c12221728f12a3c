"""One training step as one XLA program: microbatches, accumulation and the update."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from meshrun import hosts
from meshrun.errors import UsageError
from meshrun.layout.plan import Plan, refusal
from meshrun.layout.tensors import TensorSpec
from meshrun.program import module
from meshrun.program.compiled_program import Program
from meshrun.program.device_mesh import DeviceMesh
from meshrun.program.graph import Tensors
from meshrun.program.model import feature_specs
from meshrun.program.survey import Survey, survey
from meshrun.program.training import LOSS, Training, gradient_specs

_COUNTERS = TensorSpec((("counter", 2),), "int32")


class TrainStep(Program):
    def __init__(self, training: Training, plan: Plan, mesh: DeviceMesh) -> None:
        self.plan, self.mesh = plan, mesh
        # Left to itself, XLA sums gradients over the replicas after every microbatch. So each
        # replica runs the loop alone where it can, and the sums are exchanged once.
        is_plain = plan.mesh.replicas == plan.mesh.parts("batch") and not plan.mesh.shard_state
        self._alone = is_plain and plan.microbatches > 1 and plan.mesh.replicas > 1
        self._gradients = self._survey(training)
        if self._alone and self._replicas_interact():
            self._alone = False
            self._gradients = self._survey(training)
        if self._loop_mesh.layout.obstacle(
            self._gradients.shapes
        ):  # Only experts can get this far.
            raise UsageError(refusal(plan.mesh, self._gradients.shapes))
        self._update = survey(training.update(self._gradients))
        self.weights = self._gradients.variables
        self.variables = self._update.variables | self.weights  # With the optimizer's slots.
        self.trained_count = len(gradient_specs(self._gradients))
        self.flops = self._gradients.flops * plan.microbatches * self._copies
        # A flat batch would lose its sharding when reshaped inside the program.
        dims = (("microbatch", plan.microbatches), *training.batch_dims(plan.microbatch_size))
        self._batch = feature_specs(training.features, dims, training.lengths)

    @property
    def _copies(self) -> int:
        """How many copies of the gradient graph run side by side."""
        return self.plan.mesh.replicas if self._alone else 1

    @property
    def _loop_mesh(self) -> DeviceMesh:
        return self.mesh.within_replica() if self._alone else self.mesh

    def _survey(self, training: Training) -> Survey:
        plan, copies = self.plan, self._copies
        model = dataclasses.replace(
            training.model, mesh=self._loop_mesh.layout, recompute=plan.recompute
        )
        training = dataclasses.replace(training, model=model)
        return survey(
            training.gradients(plan.microbatch_size // copies, plan.microbatches * copies)
        )

    def _replicas_interact(self) -> bool:
        """Through experts or other weights split over the batch axis, or assigned variables."""
        layout = self.plan.mesh
        axes = {
            axis for v in self._gradients.variables.values() for axis in layout.partition(v.names)
        }
        return bool(self._gradients.assigned) or layout.axis_of("batch") in axes

    def _jit(self) -> Any:
        """(state, batch, counters) -> (state, metrics). The old state's memory is reused."""
        gradients = module.lower(self._gradients, self._loop_mesh)
        update = module.lower(self._update, self.mesh)

        def train_step(state: Tensors, batch: Tensors, counters: Any) -> tuple[Tensors, Tensors]:
            accumulate = self._accumulate_alone if self._alone else self._accumulate
            sums, assigned = accumulate(gradients, state, batch, counters)
            state = state | assigned
            metrics, updated = update(self.mesh, state, sums, jnp.append(counters, -1))
            squares = [jnp.sum(jnp.square(sums[name])) for name in gradient_specs(self._gradients)]
            metrics |= {"loss": sums[LOSS], "gradient_norm": jnp.sqrt(jnp.sum(jnp.stack(squares)))}
            return state | updated, metrics | _counts(batch)

        layouts = {name: value.sharding for name, value in self.arguments[0].items()}
        return jax.jit(train_step, out_shardings=(layouts, self.mesh.sharding()), donate_argnums=0)

    @property
    def arguments(self) -> tuple[Tensors, Tensors, Any]:
        state = {name: self.mesh.abstract(spec) for name, spec in self.variables.items()}
        batch = {name: self.mesh.abstract(spec) for name, spec in self._batch.items()}
        return state, batch, self.mesh.abstract(_COUNTERS)

    def total_flops(self) -> float:
        return super().total_flops() * self._copies

    def put_batch(self, features: Mapping[str, np.ndarray]) -> Tensors:
        """Deals this host's rows out to the microbatches in turn, as the original does."""
        placed = {}
        for name, spec in self._batch.items():
            count, *outer, _, length = spec.shape
            rows = np.moveaxis(features[name].reshape(*outer, -1, count, length), -2, 0)
            put = self.mesh.put_share if hosts.share().count > 1 else self.mesh.put
            placed[name] = put(rows, spec)
        return placed

    def __call__(
        self, state: Tensors, batch: Tensors, step: int, seed: int
    ) -> tuple[Tensors, Tensors]:
        counters = self.mesh.put(np.array([step, seed]), _COUNTERS)
        state, metrics = self.compiled(state, batch, counters)
        return state, metrics

    def _accumulate_alone(
        self, gradients: module.Module, state: Tensors, batch: Tensors, counters: Any
    ) -> tuple[Tensors, Tensors]:
        axis = str(self.plan.mesh.axis_of("batch"))
        whole = {name for name, size in self.plan.mesh.axes if name == axis or size == 1}
        names = next(iter(self._batch.values())).names
        by_rows = PartitionSpec(*(axis if name == "batch" else None for name in names))

        def one_replica(weights: Tensors, rows: Tensors, counters: Any, replica: Any) -> Tensors:
            first = replica[0] * self.plan.microbatches
            return dict(
                jax.lax.psum(self._accumulate(gradients, weights, rows, counters, first)[0], axis)
            )

        summed = jax.shard_map(
            one_replica,
            mesh=self.mesh.mesh,
            in_specs=(PartitionSpec(), by_rows, PartitionSpec(), PartitionSpec(axis)),
            out_specs=PartitionSpec(),
            axis_names=whole,
            check_vma=False,
        )
        weights = {name: state[name] for name in self.weights}
        return summed(weights, batch, counters, jnp.arange(self._copies)), {}

    def _accumulate(
        self,
        gradients: module.Module,
        state: Tensors,
        batch: Tensors,
        counters: Any,
        first: Any = 0,
    ) -> tuple[Tensors, Tensors]:
        """The float32 sums of loss and gradients, and the variables that layers assigned.

        Microbatches are numbered from `first`, which keeps their random draws apart.
        """
        mesh = self._loop_mesh
        if self.plan.microbatches == 1:
            only = {name: value[0] for name, value in batch.items()}
            return gradients(mesh, state, only, jnp.append(counters, first))

        def add_microbatch(carry: tuple[Tensors, Tensors], item: tuple[Any, Tensors]) -> Any:
            (sums, assigned), (index, features) = carry, item
            terms, assigned = gradients(
                mesh, state | assigned, features, jnp.append(counters, index)
            )
            return (jax.tree.map(jnp.add, sums, terms), assigned), None

        zeros = {
            name: jnp.zeros(spec.shape, jnp.float32)
            for name, spec in self._gradients.outputs.items()
        }
        start = (zeros, {name: state[name] for name in self._gradients.assigned})
        items = (first + jnp.arange(self.plan.microbatches), batch)
        return jax.lax.scan(add_microbatch, start, items)[0]


def _counts(batch: Tensors) -> Tensors:
    """Counted on the devices, since no host sees the whole batch.

    In float32, so that XLA can sum them over the replicas together with the loss.
    """
    tokens = {n: jnp.sum(ids != 0, dtype=jnp.float32) for n, ids in batch.items() if "_" not in n}
    in_rows = batch.get("targets_segmentation", batch["targets"] != 0).max(axis=-1)
    return {
        "examples": in_rows.sum(dtype=jnp.float32),
        "tokens": sum(tokens.values()),
        "target_tokens": tokens["targets"],
    }
