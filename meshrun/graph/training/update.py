"""The optimizer's update of all the trained variables."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from meshrun.errors import blame_input
from meshrun.graph.computation import Tensors
from meshrun.graph.rewrites import adafactor
from meshrun.graph.summary import BUILD_FAILED, GraphSummary, summarize_graph
from meshrun.graph.training.graphs import GRADIENT, RATE, TrainingGraphs, gradient_specs
from meshrun.layout import Footprint, Forms, TensorSpec
from meshrun.libraries.compat import mtf, tf, tf1
from meshrun.runtime.xla.device_mesh import DeviceMesh
from meshrun.settings.sections import OptimizerSettings

_NOT_DECAYED = re.compile(r"(scale|bias)$")  # Norms and biases, which Trainer spares too.


@dataclasses.dataclass(frozen=True)
class _Use:
    """A graph that was built for the variable `built_for`, applied to the variable `name`."""

    graph: GraphSummary
    built_for: str = ""
    name: str = ""

    def own(self, key: str) -> str:
        """Returns the name here of a weight, a slot or a gradient of the graph."""
        start = GRADIENT if key.startswith(GRADIENT) else ""
        return start + self.name + key.removeprefix(start + self.built_for)

    def renamed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self.own(key): value for key, value in values.items()}


class Update:
    """Layers repeat, so where the optimizer allows, one graph serves all variables of a shape.

    Building and tracing a graph for each variable would take a sixth of a cold launch.
    """

    def __init__(self, training: TrainingGraphs, gradients: GraphSummary) -> None:
        trained = [key.removeprefix(GRADIENT) for key in gradient_specs(gradients)]
        self._decayed = [name for name in trained if not _NOT_DECAYED.search(name)]
        self._uses: list[_Use] = []
        if _goes_by_shape_alone(training):
            alike = collections.defaultdict(list)
            for name in trained:
                alike[gradients.variables[name]].append(name)
            for names in alike.values():
                graph = summarize_graph(training.update(gradients, names[:1]))
                self._uses += [_Use(graph, names[0], name) for name in names]
        else:
            self._uses.append(_Use(summarize_graph(training.update(gradients, trained))))
        self.variables = {k: v for u in self._uses for k, v in u.renamed(u.graph.variables).items()}
        self.initializers = {
            k: v for use in self._uses for k, v in use.renamed(use.graph.initializers).items()
        }

    def lower(self, mesh: DeviceMesh) -> Callable[..., Tensors]:
        """Returns (state, summed gradients, counters, rate, weight decay) -> updated variables."""
        # Only now, since the estimator engine's old jax cannot import it.
        from meshrun.graph.lowering import module

        graphs = {use.built_for: use.graph for use in self._uses}
        modules = {name: module.lower(graph, mesh) for name, graph in graphs.items()}

        def update(state: Tensors, sums: Tensors, counters: Any, rate: Any, decay: Any) -> Tensors:
            updated: Tensors = {}
            for use in self._uses:
                variables = {key: state[use.own(key)] for key in use.graph.variables}
                keys = use.graph.computation.inputs
                inputs = {key: rate if key == RATE else sums[use.own(key)] for key in keys}
                updated |= use.renamed(modules[use.built_for](mesh, variables, inputs, counters)[1])
            for name in filter(updated.__contains__, self._decayed):
                updated[name] -= (rate * decay * state[name]).astype(updated[name].dtype)
            return updated

        return update


def _goes_by_shape_alone(training: TrainingGraphs) -> bool:
    """Whether the optimizer treats variables of one shape alike, whatever their names."""
    with tf.Graph().as_default(), blame_input(BUILD_FAILED):
        optimizer = training.optimizer(learning_rate=1.0)
    return isinstance(optimizer, AdamW) or adafactor.is_mesh_tfs_own(optimizer)


def one_row_gradients(training: TrainingGraphs, rewrites: bool) -> GraphSummary:
    training = dataclasses.replace(training, outer_batch=1, forms=Forms(rewrites))
    return summarize_graph(training.gradients(microbatch_size=1, microbatches=1))


def smallest_graphs(
    training: TrainingGraphs, rewrites: bool
) -> tuple[Footprint, GraphSummary, Update]:
    """Returns what the planner needs, with the gradients and the update of one sequence on one
    device.
    """
    gradients = one_row_gradients(training, rewrites)
    update = Update(training, gradients)
    state = [TensorSpec(v.dims, v.dtype) for v in (update.variables | gradients.variables).values()]
    summed = tuple(gradient_specs(gradients).values())
    return gradients.footprint(tuple(state), summed), gradients, update


class AdamW(mtf.optimize.Optimizer):
    """With the bias correction that Mesh-TF's Adam lacks. `Update` decays the weights."""

    def __init__(self, settings: OptimizerSettings, learning_rate: Any) -> None:
        self._settings = settings
        self._rate = learning_rate

    def apply_grad(self, grad: Any, var: Any) -> list[Any]:
        def slot(name: str, shape: Any) -> Any:
            zeros = tf1.zeros_initializer()
            return mtf.get_variable(
                var.mesh, f"{var.name}/adamw_{name}", shape, initializer=zeros, trainable=False
            )

        beta1, beta2 = self._settings.adam_beta1, self._settings.adam_beta2
        # The count is a slot, so that it starts with the moments whenever they start afresh.
        slots = (slot("m", var.shape), slot("v", var.shape), slot("step", []))
        mean = slots[0] * beta1 + grad * (1 - beta1)
        square = slots[1] * beta2 + mtf.square(grad) * (1 - beta2)
        count = slots[2] + 1
        size = mtf.sqrt(square / _correction(beta2, count)) + self._settings.adam_epsilon
        change = mean / size * (mtf.reciprocal(_correction(beta1, count)) * self._rate)
        return [*map(mtf.assign, slots, (mean, square, count)), mtf.assign_sub(var, change)]


def _correction(beta: float, count: Any) -> Any:
    """Returns 1 - beta ** count, without the cancellation that float32 would suffer."""
    logarithm = math.log(beta) if beta else -math.inf
    return mtf.cwise(lambda steps: -tf.math.expm1(steps * logarithm), [count])
