"""Calls a StableHLO module from jax. The only file that uses jax's private interfaces."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src.interpreters import mlir
from jax._src.lib import _jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from meshrun.graph.computation import KERNEL_MARKER, LAYOUT_MARKER

# From a tensor's dimension names to its sharding.
Shardings = Callable[[Sequence[str]], jax.sharding.NamedSharding]
# From a marker's description to the jax function that it stands for.
Kernels = Callable[[str], Callable[..., Any]]
_DTYPES = {"i1": "bool", "f32": "float32", "bf16": "bfloat16", "f16": "float16", "i32": "int32"}


@dataclasses.dataclass(frozen=True, eq=False)
class Callee:
    name: str
    code: bytes = dataclasses.field(repr=False)
    results: tuple[jax.core.ShapedArray, ...] = dataclasses.field(repr=False)
    shardings: Shardings = dataclasses.field(repr=False)
    kernels: Kernels = dataclasses.field(repr=False)
    platform: str  # By jax's name. The kernels are lowered by its rules.


def from_hlo(serialized_hlo: bytes) -> bytes:
    return bytes(_jax.mlir.hlo_to_stablehlo(serialized_hlo))


def call(callee: Callee, arguments: Sequence[Any]) -> list[Any]:
    return list(_call.bind(*arguments, callee=callee))


def flops_before_partitioning(exported: Any) -> float:
    """Returns XLA's count for the whole program. Only the CPU client can count uncompiled."""
    computation = _jax.mlir.mlir_module_to_xla_computation(exported.mlir_module(), False, False)
    client = jax.local_devices(backend="cpu")[0].client
    return float(_jax.hlo_module_cost_analysis(client, computation.as_hlo_module())["flops"])


def _lower(context: Any, *operands: Any, callee: Callee) -> Any:
    module = ir.Module.parse(callee.code)
    markers = _custom_calls(module)
    for marker in markers[LAYOUT_MARKER]:
        _replace_with_constraint(context, marker, callee.shardings)
    main: Any = ir.SymbolTable(module.operation)["main"]
    result_types = main.type.results
    parent = context.module_context
    name = mlir.merge_mlir_modules(parent.module, callee.name, module, parent.symbol_table)
    # With several platforms, jax's functions take the platform's number, which TensorFlow's lack.
    one_platform = parent.replace(
        platforms=[callee.platform],
        shape_poly_state=None,
        lowering_cache=None,
        cached_primitive_lowerings=None,
    )
    inner = context.replace(module_context=one_platform, platforms=None, dim_var_values=())
    for marker in markers[KERNEL_MARKER]:  # Only now can they call the parent's functions.
        _replace_with_kernel(inner, marker, callee.kernels)
    return func.CallOp(result_types, ir.FlatSymbolRefAttr.get(name), list(operands)).results


def _custom_calls(module: Any) -> dict[str, list[Any]]:
    found = collections.defaultdict(list)

    def visit(operation: Any) -> Any:
        if operation.name == "stablehlo.custom_call":
            found[operation.attributes["call_target_name"].value].append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _replace_with_kernel(context: Any, marker: Any, kernels: Kernels) -> None:
    kernel = kernels(marker.attributes["backend_config"].value)
    types = [(value.type.shape, _DTYPES[str(value.type.element_type)]) for value in marker.operands]
    avals = [jax.core.ShapedArray(shape, jax.numpy.dtype(dtype)) for shape, dtype in types]
    with ir.InsertionPoint(marker):
        inner = context.replace(primitive=None, avals_in=avals, tokens_out=None)
        results = mlir.lower_fun(kernel)(inner, *marker.operands)
    if len(results) == 1:
        marker.results[0].replace_all_uses_with(results[0])
    for element in [use.owner for use in marker.results[0].uses]:  # Several results are a tuple.
        element.results[0].replace_all_uses_with(results[element.attributes["index"].value])
        element.erase()
    marker.erase()


def _replace_with_constraint(context: Any, marker: Any, shardings: Shardings) -> None:
    (value,) = marker.operands
    if value.type.rank:
        sharding = shardings(marker.attributes["backend_config"].value.split(","))
        # Only the shape reaches the constraint, so any dtype will do.
        aval = jax.core.ShapedArray(value.type.shape, "float32")
        with ir.InsertionPoint(marker):
            value = mlir.wrap_with_sharding_op(
                context, value, aval, sharding._to_sdy_sharding(aval.ndim)
            )
    marker.results[0].replace_all_uses_with(value)
    marker.erase()


_call = Primitive("meshrun_module")
_call.multiple_results = True
_call.def_abstract_eval(lambda *_, callee: callee.results)
mlir.register_lowering(_call, _lower)
