"""Lowers embedding lookups, which Mesh-TF writes as one-hot products, as gathers and sums."""

from typing import Any

from meshrun.compat import mtf, tf
from meshrun.graph.graph import is_contraction, set_lowering, transposed

# For smaller tables, such as the 32 relative positions, the product is the faster form.
MIN_TABLE_ROWS = 512


def is_lookup(operation: Any) -> bool:
    return _match(operation) is not None


def lower_lookup(operation: Any, lowering: Any) -> None:
    match = _match(operation)
    assert match is not None
    indices, rows, operand = match
    output = operation.outputs[0]
    ids = lowering.export_to_tf_tensor(indices)
    values = lowering.export_to_tf_tensor(operand)
    index_dims = indices.shape.dims
    columns = [dim for dim in operand.shape.dims if dim != rows and dim not in index_dims]
    # A one-hot row is all zeros for an index out of range, so those give and take nothing.
    in_range = (ids >= 0) & (ids < rows.size)
    if rows in operand.shape.dims:
        table = transposed(values, operand.shape.dims, [rows, *columns])
        found = tf.gather(table, tf.where(in_range, ids, 0))
        keep = tf.reshape(in_range, ids.shape.as_list() + [1] * len(columns))
        result, dims = tf.where(keep, found, tf.zeros([], found.dtype)), index_dims + columns
    else:
        # Summed in float32: a frequent token adds thousands of terms to one row.
        terms = tf.cast(transposed(values, operand.shape.dims, index_dims + columns), tf.float32)
        sums = tf.math.unsorted_segment_sum(terms, tf.where(in_range, ids, -1), rows.size)
        result, dims = tf.cast(sums, output.dtype), [rows, *columns]
    set_lowering(lowering, output, transposed(result, dims, output.shape.dims))


def _match(operation: Any) -> tuple[Any, Any, Any] | None:
    """The indices, the table's row dimension and the other operand, of a lookup or its gradient."""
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
