"""The same arithmetic as Mesh-TF's, in forms that XLA's CPU backend runs faster."""

import functools
import math
from typing import Any

import numpy as np
from tensorflow.compiler.tf2xla.python import xla

from meshrun.graph.computation import all_operations, set_lowering
from meshrun.libraries import compat
from meshrun.libraries.compat import mtf, tf, tf1

FEW_ROWS = 128
_MUCH_WIDER = 2
_LONG_STRIDE = 2**14  # Elements between the terms of a sum.


def apply(graph: Any, is_split: bool) -> None:
    """Changes how some of the graph's ops are lowered."""
    for operation in all_operations(graph.operations):
        if _is_strided_sum(operation):
            operation.lower = functools.partial(_lower_as_product, operation)
        elif _is_cache_read(operation):
            operation.lower = functools.partial(_lower_as_matrix_product, operation)
        elif not is_split and (write := _cache_write(operation)):  # A scatter partitions badly.
            operation.lower = functools.partial(_lower_as_scatter, operation, *write)


def with_weights_first(equation: str, operands: tuple[Any, ...]) -> Any | None:
    """Multiplies a decoding step's few rows by weights. Returns None for any other product.

    The CPU repacks the right operand at every call, which for a few rows takes as long as the
    multiplying. So the weights go on the left, transposed once, outside the loop.
    """
    terms, result = equation.split("->")
    here = tf1.get_default_graph()
    if len(operands) != 2 or (operands[0].graph is here) == (operands[1].graph is here):
        return None
    (row_dims, rows), (weight_dims, weights) = sorted(
        zip(terms.split(","), operands, strict=True), key=lambda pair: pair[1].graph is not here
    )
    summed = row_dims[-1:]
    kept = weight_dims.replace(summed, "")
    is_matrix = len(weight_dims) == 2 and len(kept) == 1 and summed not in result
    if not is_matrix or kept in row_dims or math.prod(rows.shape[:-1]) > FEW_ROWS:
        return None
    if weight_dims[0] == summed:
        with weights.graph.as_default():
            weights = tf.transpose(weights)
    dims = kept + row_dims[:-1]
    product = tf.einsum(f"{kept}{summed},{row_dims}->{dims}", weights, rows)
    return tf.einsum(f"{dims}->{result}", pin_operands(product))


def pin_operands(product: Any) -> Any:
    """Keeps XLA from swapping a product's operands to save transposing its result."""
    (value,) = xla.optimization_barrier(product)
    return tf.ensure_shape(value, product.shape)


def as_weight_gradient(equation: str, operands: tuple[Any, ...]) -> Any | None:
    """Computes a weight's gradient from two matrices. Returns None for any other product.

    With more dimensions, XLA transposes an operand first, and slowly. A matrix it reads in place.
    """
    terms, result = equation.split("->")
    by_last = {term[-1:]: x for term, x in zip(terms.split(","), operands, strict=True)}
    summed = {term[:-1] for term in terms.split(",")}
    if len(operands) != 2 or len(summed) != 1 or sorted(by_last) != sorted(result):
        return None
    left, right = (tf.reshape(by_last[kept], [-1, by_last[kept].shape[-1]]) for kept in result)
    if right.shape[1] >= _MUCH_WIDER * left.shape[1]:  # Then moving the narrow one pays.
        return tf.einsum("lt,tr->lr", pin_operands(tf.transpose(left)), right)
    return tf.einsum("tl,tr->lr", left, right)


def _is_strided_sum(operation: Any) -> bool:
    """Matches a sum over a large tensor's leading dimensions, as in a bias's gradient."""
    if not isinstance(operation, mtf.ReduceOperation) or operation._reduction_fn_string != "SUM":
        return False
    (whole,), (kept,) = operation.inputs, operation.outputs
    is_leading = set(whole.shape.dims[-kept.shape.ndims :]) == set(kept.shape.dims)
    return bool(is_leading and whole.dtype.is_floating and whole.size > kept.size >= _LONG_STRIDE)


def _lower_as_product(operation: Any, lowering: Any) -> None:
    (whole,), (kept,) = operation.inputs, operation.outputs
    values, count = lowering.export_to_tf_tensor(whole), whole.shape.ndims - kept.shape.ndims
    shapes = [mtf.Shape(whole.shape.dims[:count]), whole.shape]
    ones = tf.ones(values.shape[:count], values.dtype)
    equation = mtf.ops._einsum_equation(shapes, kept.shape)
    set_lowering(lowering, kept, tf.einsum(equation, ones, values))


def _cache_write(operation: Any) -> tuple[Any, Any, Any] | None:
    """Matches `old * (1 - one_hot) + new * one_hot`, and returns its three parts."""
    if not isinstance(operation, mtf.AddOperation):
        return None
    products = [term.operation for term in operation.inputs]
    if not all(isinstance(p, mtf.EinsumOperation) and len(p.inputs) == 2 for p in products):
        return None
    (old, inverse), (new, mask) = (product.inputs for product in products)
    one_hot, difference = mask.operation, inverse.operation
    if not (isinstance(one_hot, mtf.OneHotOperation) and isinstance(difference, mtf.AddOperation)):
        return None
    one, negation = (term.operation for term in difference.inputs)
    length = one_hot._output_dim

    is_write = (
        (one_hot._on_value, one_hot._off_value) == (1, 0)
        and isinstance(one, mtf.ImportOperation)
        and np.array_equal(tf.get_static_value(one._tf_tensor), 1)
        and getattr(negation, "_tf_fn", None) is tf1.negative
        and negation.inputs == [mask]
        and old.shape == operation.outputs[0].shape
        and old.shape.dims[-2:-1] == [length]
        and new.shape == old.shape - length
        and set(mask.shape.dims) < set(old.shape.dims[:-1])
    )
    return (old, new, one_hot) if is_write else None


def _lower_as_scatter(operation: Any, old: Any, new: Any, one_hot: Any, lowering: Any) -> None:
    """Writes one position in place. Like the blend, XLA drops a write that is out of range."""
    cache, entry, position = map(lowering.export_to_tf_tensor, (old, new, one_hot.inputs[0]))
    rows = mtf.Shape(new.shape.dims[:-1])
    position = mtf.ops._expand_dims(position, one_hot.inputs[0].shape, rows)
    position = tf.broadcast_to(position, entry.shape[:-1])
    indices = [*np.indices(rows.to_integer_list, np.int32), position]
    written = tf.tensor_scatter_nd_update(cache, tf.stack(indices, axis=-1), entry)
    set_lowering(lowering, operation.outputs[0], written)


def _is_cache_read(operation: Any) -> bool:
    """Matches one position's queries times the keys, or its weights times the values."""
    if not isinstance(operation, mtf.EinsumOperation) or len(operation.inputs) != 2:
        return False
    small, cache = operation.inputs
    if cache.shape.dimension_names[-3:] != compat.BY_HEAD:
        return False
    ends = {frozenset(tensor.shape.dims) for tensor in (small, operation.outputs[0])}
    return ends == {frozenset((cache.shape - dim).dims) for dim in cache.shape.dims[-2:]}


def _lower_as_matrix_product(operation: Any, lowering: Any) -> None:
    """Lowers to one einsum. Mesh-TF would multiply out a copy of the cache, and then sum it."""
    inputs, (output,) = operation.inputs, operation.outputs
    equation = mtf.ops._einsum_equation([x.shape for x in inputs], output.shape)
    set_lowering(lowering, output, tf.einsum(equation, *map(lowering.export_to_tf_tensor, inputs)))
