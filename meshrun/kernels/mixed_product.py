"""A product of uint8 by int8, which a CPU runs with VNNI. jax's own would convert both to int32."""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir


def unsigned_by_signed(left: jax.Array, right: jax.Array) -> Any:
    """Returns `left @ right.T` in int32. Call it inside `jax.jit`."""
    return _product.bind(left, right)


def _lower(_context: Any, left: Any, right: Any) -> list[Any]:
    shape = [ir.RankedTensorType(operand.type).shape[0] for operand in (left, right)]
    result = ir.RankedTensorType.get(shape, ir.IntegerType.get_signless(32))
    rows_by_rows = stablehlo.DotDimensionNumbers.get([], [], [1], [1])
    return [stablehlo.dot_general(result, left, right, rows_by_rows)]


_product = Primitive("unsigned_by_signed")
_product.def_abstract_eval(
    lambda left, right: jax.core.ShapedArray((left.shape[0], right.shape[0]), jax.numpy.int32)
)
mlir.register_lowering(_product, _lower)
