"""One training step as one XLA program: microbatches, accumulation and the update."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from meshrun.errors import UsageError
from meshrun.graph.computation import Tensors
from meshrun.graph.lowering import module
from meshrun.graph.model import feature_specs
from meshrun.graph.summary import GraphSummary, summarize_graph
from meshrun.graph.training.graphs import LAST_STEP, LOSS, RATE, TrainingGraphs, gradient_specs
from meshrun.graph.training.update import Update
from meshrun.job import ProgramRequest
from meshrun.layout.forms import AttentionShape
from meshrun.layout.plan import mesh_error_message
from meshrun.runtime.xla.device_mesh import DeviceMesh

_CLIP_EPSILON = 1e-6  # PyTorch's.


class StepFunction:
    """Composes Mesh-TF's gradients and update into one jax function, ready to be exported."""

    def __init__(self, training: TrainingGraphs, request: ProgramRequest, mesh: DeviceMesh) -> None:
        training = dataclasses.replace(training, forms=request.forms)
        self._request = request
        self.mesh = mesh
        layout, microbatches = request.mesh, request.microbatches
        # Left to itself, XLA sums gradients over the replicas after every microbatch. So each
        # replica accumulates its own where it can, and the sums are exchanged once.
        is_plain = layout.replicas == layout.parts("batch") and not layout.shard_state
        self._accumulates_per_replica = is_plain and microbatches > 1 and layout.replicas > 1
        self._gradients = self._summarize(training)
        if self._accumulates_per_replica and self._replicas_interact():
            self._accumulates_per_replica = False
            self._gradients = self._summarize(training)
        # The planner has checked every other shape; expert groups are known only now.
        if self._loop_mesh.layout.unsupported_reason(self._gradients.shapes):
            raise UsageError(mesh_error_message(layout, self._gradients.shapes))
        self._update = Update(training, self._gradients)
        self._training, self._settings = training, training.settings
        self._denominator = training.loss_denominator(training.rows(request.rows))
        self.variables = self._update.variables | self._gradients.variables
        self.flops = self._gradients.flops * microbatches * self.copies
        # A flat batch would lose its sharding when reshaped inside the program.
        dims = (("microbatch", microbatches), *training.batch_dims(request.rows // microbatches))
        self.batch = feature_specs(training.features, dims, training.lengths)

    @property
    def copies(self) -> int:
        """How many copies of the gradient graph run side by side."""
        return self._request.mesh.replicas if self._accumulates_per_replica else 1

    @property
    def fused_layers(self) -> tuple[AttentionShape, ...]:
        return self._gradients.fused_layers

    @property
    def _loop_mesh(self) -> DeviceMesh:
        return self.mesh.within_replica() if self._accumulates_per_replica else self.mesh

    def _summarize(self, training: TrainingGraphs) -> GraphSummary:
        request = self._request
        model = dataclasses.replace(
            training.model, mesh=self._loop_mesh.layout, recompute=request.recompute
        )
        parts = request.microbatches * self.copies
        training = dataclasses.replace(training, model=model)
        return summarize_graph(training.gradients(request.rows // parts, parts))

    def _replicas_interact(self) -> bool:
        """Whether layers assign variables, or weights such as experts' are split over replicas."""
        layout = self._request.mesh
        axes = {
            axis for v in self._gradients.variables.values() for axis in layout.partition(v.names)
        }
        return bool(self._gradients.assigned) or layout.axis_of("batch") in axes

    def jit(self) -> Any:
        """Returns (state, batch, counters, hyperparameters) -> (state, metrics)."""
        gradients = module.lower(self._gradients, self._loop_mesh)
        update, schedule = self._update.lower(self.mesh), None
        if self._training.schedule:
            schedule = module.lower(summarize_graph(self._training.scheduled_rate()), self.mesh)
        accumulate = (
            self._accumulate_per_replica if self._accumulates_per_replica else self._accumulate
        )

        def train_step(
            state: Tensors, batch: Tensors, counters: Any, hyperparameters: Any
        ) -> tuple[Tensors, Tensors]:
            sums, assigned = accumulate(gradients, state, batch, counters)
            state, counts = state | assigned, _counts(batch)
            sums, metrics = self._scaled(sums, counts["target_tokens"])
            counters, (rate, last_step, decay) = jnp.append(counters, -1), hyperparameters
            if schedule:
                scheduled = schedule(self.mesh, {}, {LAST_STEP: last_step}, counters)[0][RATE]
                rate = jnp.where(rate < 0, scheduled, rate)
            metrics |= counts | ({RATE: rate} if self._training.takes_rate else {})
            return state | update(state, sums, counters, rate, decay), metrics

        layouts = {name: self.mesh.sharding(spec.names) for name, spec in self.variables.items()}
        return jax.jit(train_step, out_shardings=(layouts, self.mesh.sharding()))

    def _scaled(self, sums: Tensors, target_tokens: Any) -> tuple[Tensors, Tensors]:
        """Returns the gradients for the optimizer, with the loss and their norm before clipping."""
        gradients = {name: sums[name] for name in gradient_specs(self._gradients)}
        norm = jnp.sqrt(jnp.sum(jnp.stack([jnp.sum(jnp.square(g)) for g in gradients.values()])))
        if not self._settings.optimizer.loss_is_per_token:
            return gradients, {"loss": sums[LOSS], "gradient_norm": norm}
        scale = self._denominator / jnp.maximum(target_tokens, 1)
        measured = {"loss": sums[LOSS] * scale, "gradient_norm": norm * scale}
        if limit := self._settings.optimizer.max_grad_norm:
            scale *= jnp.minimum(limit / (norm * scale + _CLIP_EPSILON), 1)
        return {name: gradient * scale for name, gradient in gradients.items()}, measured

    def _accumulate_per_replica(
        self, gradients: module.Module, state: Tensors, batch: Tensors, counters: Any
    ) -> tuple[Tensors, Tensors]:
        axis = str(self._request.mesh.axis_of("batch"))
        whole = {name for name, size in self._request.mesh.axes if name == axis or size == 1}
        names = next(iter(self.batch.values())).names
        by_rows = PartitionSpec(*(axis if name == "batch" else None for name in names))

        def one_replica(weights: Tensors, rows: Tensors, counters: Any, replica: Any) -> Tensors:
            first = replica[0] * self._request.microbatches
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
        weights = {name: state[name] for name in self._gradients.variables}
        return summed(weights, batch, counters, jnp.arange(self.copies)), {}

    def _accumulate(
        self,
        gradients: module.Module,
        state: Tensors,
        batch: Tensors,
        counters: Any,
        first: Any = 0,
    ) -> tuple[Tensors, Tensors]:
        """Returns the float32 sums of loss and gradients, and the variables that layers assigned.

        Microbatches are numbered from `first`, which keeps their random draws apart.
        """
        mesh = self._loop_mesh
        if self._request.microbatches == 1:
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
        items = (first + jnp.arange(self._request.microbatches), batch)
        if not (self._accumulates_per_replica and mesh.platform == "gpu"):
            return jax.lax.scan(add_microbatch, start, items)[0]
        # With the last microbatch outside the loop, GPUs exchange each layer's gradients while
        # they work out the next. The barrier keeps two microbatches from being in memory at once.
        sums = jax.lax.scan(add_microbatch, start, jax.tree.map(lambda x: x[:-1], items))[0]
        last = jax.tree.map(lambda x: x[-1], items)
        return add_microbatch(*jax.lax.optimization_barrier((sums, last)))[0]


def _counts(batch: Tensors) -> Tensors:
    """Returns the batch's example and token counts.

    The devices count them, since no host sees the whole batch. They are float32, so that XLA can
    sum them over the replicas together with the loss.
    """
    tokens = {n: jnp.sum(ids != 0, dtype=jnp.float32) for n, ids in batch.items() if "_" not in n}
    in_rows = batch.get("targets_segmentation", batch["targets"] != 0).max(axis=-1)
    return {
        "examples": in_rows.sum(dtype=jnp.float32),
        "tokens": sum(tokens.values()),
        "target_tokens": tokens["targets"],
    }
