"""How inference multiplies activations by a weight matrix: on a CPU, and in float16."""

import functools
from typing import Any

from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2

from meshrun.graph.computation import all_operations, is_contraction, set_lowering, transposed
from meshrun.graph.rewrites import cpu_forms
from meshrun.libraries.compat import mtf, tf

_ROWS_BY_ROWS = xla_data_pb2.DotDimensionNumbers(
    lhs_contracting_dimensions=[1], rhs_contracting_dimensions=[1]
)


def apply(graph: Any, for_cpu: bool, in_float16: bool) -> None:
    """Changes how dense layers are lowered. `in_float16` narrows a float32 graph's operands."""
    for operation in all_operations(graph.operations):
        if not (operands := match(operation)):
            continue
        # T5's feed-forward layers put out more than float16 holds. Transformers spares them too.
        is_narrow = in_float16 and not operands[1].operation.name.endswith("wo/kernel")
        # Inside Mesh-TF's own loop, `cpu_forms` transposes the weights once, and not each time.
        if is_narrow or (for_cpu and operation in graph.operations):
            operation.lower = functools.partial(_lower, operation, *operands, for_cpu, is_narrow)


def match(operation: Any) -> tuple[Any, Any, Any] | None:
    """Returns a dense layer's activations, matrix and summed dimension, or else None."""
    if not is_contraction(operation) or len(operation.inputs) != 2:
        return None
    x, weights = operation.inputs
    summed = (x.shape - operation.outputs[0].shape).dims
    is_dense = (
        isinstance(weights.operation, mtf.Variable)
        and not isinstance(x.operation, mtf.OneHotOperation)
        and weights.shape.ndims == 2
        and len(summed) == 1
        and set(x.shape.dims) & set(weights.shape.dims) == set(summed)
        and operation.outputs[0].shape.ndims == x.shape.ndims
    )
    return (x, weights, summed[0]) if is_dense else None


def _lower(
    operation: Any, x: Any, weights: Any, summed: Any, for_cpu: bool, is_narrow: bool, lowering: Any
) -> None:
    kept, rows = weights.shape - summed, as_rows(x, summed, lowering)
    matrix = lowering.export_to_tf_tensor(weights)
    matrix = transposed(matrix, weights.shape.dims, (kept + summed).dims)
    if is_narrow:
        rows, matrix = tf.cast(rows, tf.float16), tf.cast(matrix, tf.float16)
    dtype = operation.outputs[0].dtype
    if takes_weights_first(rows, for_cpu):
        result = tf.transpose(cpu_forms.pin_operands(rows_by_rows(matrix, rows, dtype)))
    else:
        result = rows_by_rows(rows, matrix, dtype)
    set_result(operation, result, x.shape - summed + kept, lowering)


def as_rows(x: Any, summed: Any, lowering: Any) -> Any:
    """Returns activations as a matrix, whose columns are the summed dimension."""
    dims = (x.shape - summed + summed).dims
    rows = transposed(lowering.export_to_tf_tensor(x), x.shape.dims, dims)
    return tf.reshape(rows, [-1, summed.size])


def takes_weights_first(rows: Any, for_cpu: bool) -> bool:
    """Whether the weights go on the left. A CPU repacks the right operand at every call."""
    return for_cpu and rows.shape[0] <= cpu_forms.FEW_ROWS


def rows_by_rows(left: Any, right: Any, dtype: Any) -> Any:
    result = xla.dot_general(left, right, _ROWS_BY_ROWS, preferred_element_type=dtype)
    return tf.ensure_shape(result, [left.shape[0], right.shape[0]])


def set_result(operation: Any, result: Any, shape: Any, lowering: Any) -> None:
    """Makes a product's matrix, which unfolds to `shape`, the result of the op."""
    output, unfolded = operation.outputs[0], tf.reshape(result, shape.to_integer_list)
    set_lowering(lowering, output, transposed(unfolded, shape.dims, output.shape.dims))
