"""A Mesh-TF backend that turns a graph into a pure TensorFlow function at global shapes."""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensorflow.compiler.tf2xla.python import xla

from meshrun.errors import UsageError
from meshrun.graph.computation import (
    LAYOUT_MARKER,
    Computation,
    Tensors,
    build_graph,
    is_contraction,
)
from meshrun.graph.rewrites import cpu_forms, dense_products, int8, lookups
from meshrun.layout.precision import INTEGERS
from meshrun.libraries import compat
from meshrun.libraries.compat import mtf, tf, tf1

_PHILOX = tf.random.Algorithm.PHILOX.value


def run_computation(
    computation: Computation,
    variables: Tensors,
    inputs: Tensors,
    counters: Any,
    *,
    gather_embeddings: bool,
    mark_layouts: bool,
    for_cpu: bool,
) -> tuple[Tensors, Tensors]:
    """Traces the computation's outputs and the new values of the variables it assigns.

    `counters` holds the step, the seed and the microbatch: all that a random draw depends on.
    """
    has_loop = computation.name == "decode"
    with compat.attention_caches_by_head() if for_cpu and has_loop else contextlib.nullcontext():
        built = build_graph(computation, inputs, counters[0])
    graph = built.mesh.graph
    if computation.inference_dtype not in (None, *INTEGERS):
        dense_products.apply(graph, for_cpu, computation.inference_dtype == "float16")
    if gather_embeddings:
        lookups.apply(graph)
    if for_cpu:
        cpu_forms.apply(graph, is_split=mark_layouts)
    if computation.inference_dtype in INTEGERS:
        int8.apply(graph, variables, for_cpu, gather_embeddings)
        variables = int8.as_floats(variables, graph)
    mesh = _FunctionalMesh(variables, counters, for_cpu)
    lowering_class = _MarkingLowering if mark_layouts else mtf.Lowering
    with compat.counted_while_loops(mesh.loop_iterations), compat.shared_constants():
        lowering = lowering_class(graph, {built.mesh: mesh}, autostack=False)
    outputs = {name: lowering.export_to_tf_tensor(value) for name, value in built.outputs.items()}
    return outputs, mesh.assigned


class _FunctionalMesh(mtf.placement_mesh_impl.PlacementMeshImpl):
    """A mesh of one device. XLA partitions the result afterwards."""

    def __init__(self, variables: Tensors, counters: Any, for_cpu: bool) -> None:
        super().__init__([], [], [""])
        self.variables = variables
        self.assigned: Tensors = {}
        self.loop_iterations: list[Any] = []
        self._key = tf.bitcast(counters[None, :2], tf.uint64)
        self._microbatch = counters[2]
        self._draws, self._for_cpu = 0, for_cpu

    class LaidOutVariable:
        def __init__(self, variable: Any, mesh: "_FunctionalMesh") -> None:
            self._name, self._mesh = variable.name, mesh
            self.laid_out_tensor = mesh.LaidOutTensor([mesh.variables[self._name]])

        def assign_to_slices(self, assign_fn: Any, values: list[Any]) -> Any:
            old = collections.ChainMap(self._mesh.assigned, self._mesh.variables)[self._name]
            new = tf.cast(values[0], old.dtype)
            if assign_fn is mtf.assign_add_slice:
                new = old + new
            elif assign_fn is mtf.assign_sub_slice:
                new = old - new
            elif assign_fn is not mtf.assign_slice:
                raise UsageError(
                    f"{self._name} is assigned by a function of its own. "
                    "Use mtf.assign, mtf.assign_add or mtf.assign_sub."
                )
            self._mesh.assigned[self._name] = new
            return tf.no_op()

    def slicewise(self, fn: Callable[..., Any], *inputs: Any) -> Any:
        # The inherited method opens a device and a variable scope per op, which slows tracing.
        result = fn(*(x.tensor_list[0] if isinstance(x, self.LaidOutTensor) else x for x in inputs))
        if isinstance(result, tuple):
            return tuple(self.LaidOutTensor([part]) for part in result)
        return self.LaidOutTensor([result])

    def import_tf_tensor(self, _x: Any, tf_x: Any) -> Any:
        return self.LaidOutTensor([tf_x])

    def export_to_tf_tensor(self, _x: Any, laid_out_x: Any) -> Any:
        return laid_out_x.tensor_list[0]

    def einsum(self, equation: str, *operands: Any) -> Any:
        if self._for_cpu:
            is_decoding = bool(self.loop_iterations)
            form = cpu_forms.with_weights_first if is_decoding else cpu_forms.as_weight_gradient
            if (product := form(equation, operands)) is not None:
                return product
        *terms, result = equation.replace("->", ",").split(",")
        if len(operands) == 2 and _swap_saves_copying(terms, result, operands):
            return tf.einsum(f"{terms[1]},{terms[0]}->{result}", *operands[::-1])
        return tf.einsum(equation, *operands)

    def Print(self, x: Any, *_: Any, **__: Any) -> Any:  # noqa: N802
        return x  # A compiled program cannot print, as on the original's TPU path.

    def random(self, shape: Any, tf_fn: Any, kwargs: dict[str, Any]) -> Any:
        self._draws += 1
        iteration = functools.reduce(lambda a, b: a * 65537 + b, self.loop_iterations, 0)
        # Philox counts elements in the first word; the others keep the streams apart.
        words = tf.stack([[0, self._draws], [self._microbatch, iteration]])
        stream = {
            "shape": tf.constant(shape.to_integer_list, tf.int32),
            "key": self._key,
            "counter": tf.bitcast(words, tf.uint64),
            "alg": _PHILOX,
        }
        dtype = tf.as_dtype(kwargs.get("dtype", tf.float32))
        low, high = kwargs.get("minval", 0), kwargs.get("maxval", 1)
        if tf_fn is tf1.random.normal:
            noise = tf.raw_ops.StatelessRandomNormalV2(**stream, dtype=dtype)
            noise = noise * kwargs.get("stddev", 1.0) + kwargs.get("mean", 0.0)
        elif tf_fn is not tf1.random.uniform:
            raise UsageError("A layer draws with a function other than mtf's uniform and normal.")
        elif dtype.is_integer:
            limits = {"minval": tf.cast(low, dtype), "maxval": tf.cast(high, dtype)}
            noise = tf.raw_ops.StatelessRandomUniformIntV2(**stream, **limits)
        else:
            noise = tf.raw_ops.StatelessRandomUniformV2(**stream, dtype=dtype) * (high - low) + low
        return self.LaidOutTensor([noise])


def _swap_saves_copying(terms: list[str], result: str, operands: Sequence[Any]) -> bool:
    """Returns whether a CPU would copy less if the product's operands were swapped.

    It transposes a left operand whose summed dimensions are not last. That is so for both operands
    of an expert's gradient, and the smaller is cheaper to move.
    """
    must_move = all(term[-1:] in result for term in terms)
    return must_move and operands[0].shape.num_elements() > operands[1].shape.num_elements()


class _MarkingLowering(mtf.Lowering):
    """Tags products and reshapes with their dimension names, for the layout rules to act on.

    With only variables and batches sharded, XLA gathers whole expert weights on every device.
    """

    def set_tensor_lowering(self, tensor: Any, laid_out_tensor: Any) -> None:
        operation = tensor.operation
        if is_contraction(operation) or isinstance(operation, mtf.ReshapeOperation):
            (value,) = laid_out_tensor.tensor_list
            names = ",".join(tensor.shape.dimension_names)
            marked = xla.custom_call_v2(LAYOUT_MARKER, [value], [value], names)
            laid_out_tensor = type(laid_out_tensor)(list(marked))
        super().set_tensor_lowering(tensor, laid_out_tensor)
