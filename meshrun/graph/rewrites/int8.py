"""Lowers the products and the lookups of matrices that are held in int8.

Each output of a matrix has a scale. So has each row of activations, which makes a row's result
independent of the others.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from meshrun.graph.computation import Tensors, all_operations, transposed
from meshrun.graph.rewrites import cpu_forms, dense_products, lookups
from meshrun.layout.precision import INT8_LARGEST, UINT8_ZERO, Int8Parts, int8_parts, output_axis
from meshrun.libraries.compat import mtf, tf


class _Matrix(NamedTuple):
    values: Any  # [outputs, inputs]
    parts: Int8Parts
    outputs: Any  # Mesh-TF's dimension.

    def rows(self, take: Callable[[Any], Any]) -> Any:
        """Returns those of its rows that `take` picks, in float32."""
        scale, input_scale, mean = self.parts
        floats = tf.cast(_signed(take(self.values)), tf.float32) * take(scale)[..., None]
        return floats if mean is None else floats * input_scale + mean


def as_floats(variables: Tensors, graph: Any) -> Tensors:
    """Returns the variables in floats, for ops that `apply` does not cover. XLA drops the rest."""
    floats = dict(variables)
    for variable in graph.all_variables:
        if matrix := _matrix(variable.value, variables):
            dims = [matrix.outputs, *(variable.shape - matrix.outputs).dims]
            values = transposed(matrix.rows(tf.identity), dims, variable.shape.dims)
            floats[variable.name] = tf.cast(values, variable.slice_dtype)
    return floats


def apply(graph: Any, variables: Tensors, for_cpu: bool, gathers: bool) -> None:
    """Changes how the int8 matrices among `variables` are used. Call it after other rewrites."""
    for operation in all_operations(graph.operations):
        if product := dense_products.match(operation):
            x, weights, summed = product
            if (matrix := _matrix(weights, variables)) and matrix.outputs != summed:
                operation.lower = functools.partial(_product, operation, x, summed, matrix, for_cpu)
            elif for_cpu and operation in graph.operations:
                operation.lower = functools.partial(_float_product, operation, *product)
        elif gathers and (lookup := lookups.match(operation)):
            indices, rows, table = lookup
            if (matrix := _matrix(table, variables)) and matrix.outputs == rows:
                operation.lower = functools.partial(
                    lookups.lower, operation, indices, rows, table, rows_of=matrix.rows
                )


def _matrix(weights: Any, variables: Mapping[str, Any]) -> _Matrix | None:
    name, dimensions = weights.operation.name, weights.shape.dimension_names
    if not isinstance(weights.operation, mtf.Variable) or variables[name].dtype.is_floating:
        return None
    axis, parts = output_axis(dimensions), map(variables.get, int8_parts(name, dimensions))
    values = tf.transpose(variables[name], [axis, 1 - axis])
    return _Matrix(values, Int8Parts(*parts), weights.shape.dims[axis])


def _product(
    operation: Any, x: Any, summed: Any, matrix: _Matrix, for_cpu: bool, lowering: Any
) -> None:
    rows, parts = tf.cast(dense_products.as_rows(x, summed, lowering), tf.float32), matrix.parts
    offset = None
    if parts.mean is not None:
        offset, rows = tf.reduce_sum(rows * parts.mean, -1), rows * parts.input_scale
    scale = tf.reduce_max(tf.abs(rows), -1) / INT8_LARGEST
    rows = tf.cast(tf.round(rows / tf.where(scale > 0, scale, 1.0)[:, None]), tf.int8)

    def in_floats(sums: Any, row_axis: int) -> Any:
        by_row = functools.partial(tf.expand_dims, axis=1 - row_axis)
        result = tf.cast(sums, tf.float32) * (by_row(scale) * tf.expand_dims(parts.scale, row_axis))
        result = result if offset is None else result + by_row(offset)
        return tf.cast(result, operation.outputs[0].dtype)

    def product(left: Any, right: Any) -> Any:
        if matrix.values.dtype == tf.int8:
            return dense_products.rows_by_rows(left, right, tf.int32)
        if left.dtype == tf.uint8:
            sums = dense_products.rows_by_rows(left, right, tf.int32)
            return sums - UINT8_ZERO * tf.reduce_sum(tf.cast(right, tf.int32), -1)
        # A row of zeros finds what the offset adds, sooner than summing the weights would.
        left = _unsigned(tf.pad(left, [[0, 1], [0, 0]]))
        sums = dense_products.rows_by_rows(left, _signed(right), tf.int32)
        return sums[:-1] - sums[-1]

    if dense_products.takes_weights_first(rows, for_cpu):
        # Transposed last, so that the result's reader can undo that for free.
        result = tf.transpose(in_floats(cpu_forms.pin_operands(product(matrix.values, rows)), 1))
    else:
        result = in_floats(product(rows, matrix.values), 0)
    dense_products.set_result(operation, result, x.shape - summed + matrix.outputs, lowering)


def _float_product(operation: Any, x: Any, weights: Any, summed: Any, lowering: Any) -> None:
    """Multiplies on a CPU in the form whose rounding is the same for any count of rows."""
    rows, kept = (
        cpu_forms.pin_operands(dense_products.as_rows(x, summed, lowering)),
        weights.shape - summed,
    )
    matrix = lowering.export_to_tf_tensor(weights)
    result = cpu_forms.pin_operands(
        rows @ transposed(matrix, weights.shape.dims, [summed, *kept.dims])
    )
    dense_products.set_result(operation, result, x.shape - summed + kept, lowering)


def _signed(values: Any) -> Any:
    if values.dtype == tf.int8:
        return values
    return tf.cast(tf.cast(values, tf.int32) - UINT8_ZERO, tf.int8)


def _unsigned(values: Any) -> Any:
    return tf.cast(tf.cast(values, tf.int32) + UINT8_ZERO, tf.uint8)
