"""Lowers embedding lookups, which Mesh-TF writes as one-hot products, as gathers and sums."""

import functools
from typing import Any

from meshrun.graph.computation import all_operations, is_contraction, set_lowering, transposed
from meshrun.libraries.compat import mtf, tf

# For smaller tables, such as the 32 relative positions, the product is the faster form.
MIN_TABLE_ROWS = 512


def is_lookup(operation: Any) -> bool:
    return match(operation) is not None


def apply(graph: Any) -> None:
    """Lowers lookups as gathers. A shared table's gradients are summed once, in float32."""
    gradients: dict[Any, Any] = {}  # Their float32 values, as they are lowered.
    are_gradients = set()
    for operation in all_operations(graph.operations):
        parts = match(operation)
        if parts and parts[1] in parts[2].shape.dims:
            operation.lower = functools.partial(lower, operation, *parts)
        elif parts:
            operation.lower = functools.partial(_lower_gradient, operation, *parts, gradients)
            are_gradients.update(operation.outputs)
        elif (
            isinstance(operation, mtf.AddOperation)
            and are_gradients & set(operation.inputs)
            and all(term.shape == operation.outputs[0].shape for term in operation.inputs)
        ):
            operation.lower = functools.partial(_lower_sum, operation, gradients)
            are_gradients.update(operation.outputs)


def lower(
    operation: Any, indices: Any, rows: Any, table: Any, lowering: Any, rows_of: Any = None
) -> None:
    """Lowers a lookup. For a table in another form, `rows_of` applies a gather to it."""
    ids, in_range = _ids_in_range(indices, rows, lowering)
    columns, output = (table.shape - rows).dims, operation.outputs[0]
    gather = functools.partial(tf.gather, indices=tf.where(in_range, ids, 0))
    if rows_of:
        found = tf.cast(rows_of(gather), output.dtype)
    else:
        values = lowering.export_to_tf_tensor(table)
        found = gather(transposed(values, table.shape.dims, [rows, *columns]))
    keep = tf.reshape(in_range, ids.shape.as_list() + [1] * len(columns))
    result, dims = tf.where(keep, found, tf.zeros([], found.dtype)), indices.shape.dims + columns
    set_lowering(lowering, output, transposed(result, dims, output.shape.dims))


def _lower_gradient(
    operation: Any, indices: Any, rows: Any, terms: Any, gradients: dict[Any, Any], lowering: Any
) -> None:
    """Sums a table's gradient in float32, since a frequent token adds thousands of terms."""
    ids, in_range = _ids_in_range(indices, rows, lowering)
    columns, output = (terms.shape - indices.shape).dims, operation.outputs[0]
    values = tf.cast(lowering.export_to_tf_tensor(terms), tf.float32)
    values = transposed(values, terms.shape.dims, indices.shape.dims + columns)
    sums = tf.math.unsorted_segment_sum(values, tf.where(in_range, ids, -1), rows.size)
    gradients[output] = transposed(sums, [rows, *columns], output.shape.dims)
    set_lowering(lowering, output, tf.cast(gradients[output], output.dtype))


def _lower_sum(operation: Any, gradients: dict[Any, Any], lowering: Any) -> None:
    first, second = (
        tf.cast(gradients.get(term, lowering.export_to_tf_tensor(term)), tf.float32)
        for term in operation.inputs
    )
    output = operation.outputs[0]
    gradients[output] = first + second
    set_lowering(lowering, output, tf.cast(gradients[output], output.dtype))


def _ids_in_range(indices: Any, rows: Any, lowering: Any) -> tuple[Any, Any]:
    """Returns the ids, and which are in range. Others have a one-hot row of zeros."""
    ids = lowering.export_to_tf_tensor(indices)
    return ids, (ids >= 0) & (ids < rows.size)


def match(operation: Any) -> tuple[Any, Any, Any] | None:
    """Returns the indices, table rows and other operand of a lookup or its gradient, or None."""
    if not is_contraction(operation) or len(operation.inputs) != 2:
        return None
    for one_hot, operand in (operation.inputs, operation.inputs[::-1]):
        source = one_hot.operation
        if not isinstance(source, mtf.OneHotOperation) or not operand.dtype.is_floating:
            continue
        rows, indices = source._output_dim, source.inputs[0]
        if (source._on_value, source._off_value) != (1, 0) or rows.size < MIN_TABLE_ROWS:
            continue
        given, wanted = set(operand.shape.dims), set(operation.outputs[0].shape.dims)
        index_dims = set(indices.shape.dims)
        columns = given - index_dims - {rows}
        table, found = columns | {rows}, columns | index_dims
        if (given, wanted) in ((table, found), (found, table)):
            return indices, rows, operand
    return None
