"""Calls a StableHLO module from jax. The only file that uses jax's private interfaces."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src.interpreters import mlir
from jax._src.lib import _jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

# From a tensor's dimension names to its sharding.
Shardings = Callable[[Sequence[str]], jax.sharding.NamedSharding]


@dataclasses.dataclass(frozen=True, eq=False)
class Callee:
    name: str
    code: bytes = dataclasses.field(repr=False)
    results: tuple[jax.core.ShapedArray, ...] = dataclasses.field(repr=False)
    marker: str  # The custom call that stands for a sharding constraint.
    shardings: Shardings = dataclasses.field(repr=False)


def from_hlo(serialized_hlo: bytes) -> bytes:
    return bytes(_jax.mlir.hlo_to_stablehlo(serialized_hlo))


def call(callee: Callee, arguments: Sequence[Any]) -> list[Any]:
    return list(_call.bind(*arguments, callee=callee))


def flops_before_partitioning(exported: Any) -> float:
    """XLA's count for the whole program. Only the CPU client can analyse an uncompiled one."""
    computation = _jax.mlir.mlir_module_to_xla_computation(exported.mlir_module(), False, False)
    client = jax.local_devices(backend="cpu")[0].client
    return float(_jax.hlo_module_cost_analysis(client, computation.as_hlo_module())["flops"])


def _lower(context: Any, *operands: Any, callee: Callee) -> Any:
    module = ir.Module.parse(callee.code)
    for marker in _custom_calls(module, callee.marker):
        _replace_with_constraint(context, marker, callee.shardings)
    main: Any = ir.SymbolTable(module.operation)["main"]
    result_types = main.type.results
    parent = context.module_context
    name = mlir.merge_mlir_modules(parent.module, callee.name, module, parent.symbol_table)
    return func.CallOp(result_types, ir.FlatSymbolRefAttr.get(name), list(operands)).results


def _custom_calls(module: Any, target: str) -> list[Any]:
    found = []

    def visit(operation: Any) -> Any:
        is_custom = operation.name == "stablehlo.custom_call"
        if is_custom and operation.attributes["call_target_name"].value == target:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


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
