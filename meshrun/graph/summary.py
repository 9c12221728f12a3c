"""Reads variables, shapes and arithmetic off a Mesh-TF graph, without lowering it."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from meshrun.errors import blame_input
from meshrun.graph.computation import (
    Computation,
    Tensors,
    all_operations,
    build_graph,
    is_contraction,
    spec_of,
)
from meshrun.graph.fingerprint import fingerprint
from meshrun.graph.rewrites import lookups
from meshrun.graph.rewrites.attention import Attention
from meshrun.graph.rewrites.kernel_call import KernelCall
from meshrun.graph.rewrites.rewrites import SoftmaxLoss
from meshrun.graph.training import lora
from meshrun.job.spec import Variable, with_int8
from meshrun.layout import Dims, Footprint, TensorSpec, precision
from meshrun.layout.forms import AttentionShape
from meshrun.libraries.compat import mtf, tf, tf1

_LAYER = re.compile(r".*?(block_\d+/[^/]+|layer_\d+)")
BUILD_FAILED = "Mesh-TF cannot build the model as gin configures it"


@dataclasses.dataclass(frozen=True)
class GraphSummary:
    computation: Computation
    variables: dict[str, Variable]
    initializers: dict[str, Any]
    assigned: tuple[str, ...]  # The variables that the graph writes to.
    outputs: dict[str, TensorSpec]
    shapes: frozenset[Dims]
    activations: tuple[tuple[str, TensorSpec], ...]
    fusable: tuple[tuple[str, TensorSpec], ...]  # These three are as in `Footprint`.
    why_plain: tuple[str, ...]
    sliced_logits: TensorSpec | None
    fused_layers: tuple[AttentionShape, ...]  # Each once.
    # Of matrix products alone, by the powers of the inputs' and the targets' length that they grow
    # with. A loop's body counts once.
    flops_by_power: dict[tuple[int, int], int]
    takes_any_length: bool  # Local attention, pooling and experts divide a row into blocks.
    fingerprint: Callable[[], str | None]

    @property
    def flops(self) -> int:
        return sum(self.flops_by_power.values())

    @property
    def in_int8(self) -> dict[str, str]:
        """The matrices that the graph takes in int8, with their dtypes."""
        if (dtype := self.computation.inference_dtype) not in precision.INTEGERS:
            return {}
        matrices = self.variables.items()
        return {name: dtype for name, v in matrices if precision.is_held_in_int8(name, v.names)}

    @property
    def arguments(self) -> dict[str, Variable]:
        """The variables as its module takes them."""
        return with_int8(self.variables, self.in_int8)

    def footprint(
        self, state: tuple[TensorSpec, ...], gradients: tuple[TensorSpec, ...] = ()
    ) -> Footprint:
        """Returns the tensors that take memory. The summary must be of one sequence."""

        def unbatched(dims: Dims) -> Dims:
            return tuple(dim for dim in dims if dim[0] not in ("batch", "outer_batch"))

        def of_one_row(spec: TensorSpec) -> TensorSpec:
            return TensorSpec(unbatched(spec.dims), spec.dtype)

        # Beam search has a vocab dimension with one entry for each part that the mesh makes.
        shapes = (tuple(dim for dim in dims if dim != ("vocab", 1)) for dims in self.shapes)
        return Footprint(
            frozenset(map(unbatched, shapes)),
            state,
            gradients,
            tuple((layer, of_one_row(spec)) for layer, spec in self.activations),
            tuple((layer, of_one_row(spec)) for layer, spec in self.fusable),
            self.why_plain,
            self.sliced_logits and of_one_row(self.sliced_logits),
        )


def summarize_graph(computation: Computation) -> GraphSummary:
    with tf.Graph().as_default() as tf_graph, blame_input(BUILD_FAILED):
        inputs = {n: tf1.placeholder(s.dtype, s.shape) for n, s in computation.inputs.items()}
        built = build_graph(computation, inputs, tf1.placeholder(tf.int32, []))
    graph = built.mesh.graph
    operations = list(all_operations(graph.operations))
    products = [op for op in operations if is_contraction(op) and not lookups.is_lookup(op)]
    # Mesh-TF also builds the gradient of each one-hot matrix, which nothing reads and XLA drops.
    read = {tensor for op in operations for tensor in op.inputs} | set(built.outputs.values())
    products = [op for op in products if "/gradients" not in op.name or op.outputs[0] in read]
    assignments = [op for op in operations if isinstance(op, mtf.Assign)]
    kernels = [op for op in operations if isinstance(op, KernelCall)]
    # By name, since recomputation repeats ops under their own names.
    attention = {op.name: op for op in kernels if isinstance(op, Attention)}.values()
    why_plain = getattr(graph, "why_plain", {})
    saving = [op for op in attention if "saved" in op.results]
    fusable = [op for op in saving if why_plain[op.scope] is None]
    kept = [(op, "out") for op in attention]
    kept += [(op, "saved") for op in saving if op not in fusable]
    flops = collections.Counter[tuple[int, int]]()
    for op, count in _flops(products, kernels, operations, built.outputs):
        flops[_powers_of_lengths(op)] += count
    shapes = frozenset(spec_of(tensor).dims for op in operations for tensor in op.outputs)
    lengths = {dim for dims in shapes for dim in dims if dim[0] in ("length", "experts")}
    given = {dim for spec in computation.inputs.values() for dim in spec.dims}
    return GraphSummary(
        computation,
        variables={
            v.name: Variable(spec_of(v.value).dims, v.slice_dtype.name, v.master_dtype.name)
            for v in graph.all_variables
        },
        initializers=built.initializers,
        assigned=tuple(dict.fromkeys(v.name for op in assignments for v in op.variables)),
        outputs={name: spec_of(tensor) for name, tensor in built.outputs.items()},
        shapes=shapes,
        activations=(*_activations(products), *(_in_layer(op.results[name]) for op, name in kept)),
        fusable=tuple(_in_layer(op.results["saved"]) for op in fusable),
        why_plain=tuple(filter(None, why_plain.values())),
        sliced_logits=next((op.logits for op in kernels if isinstance(op, SoftmaxLoss)), None),
        fused_layers=tuple(sorted({op.shape for op in attention if op.options["fused"]})),
        flops_by_power=dict(flops),
        takes_any_length=lengths <= given and len(attention) == len(why_plain),
        fingerprint=functools.partial(fingerprint, graph.operations, built.outputs, tf_graph),
    )


def _flops(
    products: list[Any], kernels: list[Any], operations: list[Any], outputs: Tensors
) -> Iterator[tuple[Any, int]]:
    """Yields each op with its FLOPs."""
    for product in products:
        yield product, 2 * math.prod(dim.size for dim in _dims_of(product))
    needed = set(outputs.values())
    for operation in reversed(operations):
        if needed.intersection(operation.outputs):
            needed.update(operation.inputs)
    for kernel in kernels:
        # XLA drops the gradient of a frozen table of logits.
        is_frozen = isinstance(kernel, SoftmaxLoss) and kernel.results["table"] not in needed
        yield kernel, int(kernel.flops - (kernel.table_gradient_flops if is_frozen else 0))


def _powers_of_lengths(operation: Any) -> tuple[int, int]:
    """Returns how many of an op's dimensions run over the inputs, and over the targets."""
    names = {dim.name for dim in _dims_of(operation)}
    queries, keys = int("length" in names), int("memory_length" in names)
    if re.search(r"(^|/)encoder/", operation.name):
        return queries + keys, 0
    return (keys, queries) if "EncDecAttention" in operation.name else (0, queries + keys)


def _dims_of(operation: Any) -> set[Any]:
    return {dim for tensor in operation.inputs for dim in tensor.shape.dims}


def _activations(products: list[Any]) -> tuple[tuple[str, TensorSpec], ...]:
    kept = (op for op in products if "/gradients" not in op.name and lora.UP_PRODUCT not in op.name)
    results = {op.name: op.outputs[0] for op in kept}
    return tuple(_in_layer(x) for x in results.values() if "batch" in x.shape.dimension_names)


def _in_layer(tensor: Any) -> tuple[str, TensorSpec]:
    layer = _LAYER.match(tensor.operation.name)
    return layer[0] if layer else "", spec_of(tensor)
