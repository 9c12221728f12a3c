"""Builds Mesh-TF graphs whose variables, inputs and step all come from outside."""

import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from meshrun.layout import Dims, TensorSpec
from meshrun.libraries.compat import mtf, tf, tf1

Tensors = dict[str, Any]
# Custom calls that stand for a sharding constraint, and for a function written in jax.
LAYOUT_MARKER = "meshrun_layout"
KERNEL_MARKER = "meshrun_kernel"


@dataclasses.dataclass(frozen=True)
class Computation:
    """A function from named Mesh-TF tensors to named Mesh-TF tensors."""

    name: str
    inputs: Mapping[str, TensorSpec]
    build: Callable[[Any, Tensors], Tensors]  # Takes the mtf.Mesh and the inputs.
    # For inference, the precision that was asked for. See `dense_products.py` and `int8.py`.
    inference_dtype: str | None = None


@dataclasses.dataclass(frozen=True)
class BuiltGraph:
    mesh: Any
    outputs: Tensors
    initializers: dict[str, Any]


def build_graph(computation: Computation, inputs: Tensors, step: Any) -> BuiltGraph:
    """Builds into the current TensorFlow graph, without creating a TensorFlow variable."""
    initializers: dict[str, Any] = {}

    def name_only(name: str, **arguments: Any) -> Any:
        initializers[name] = arguments.get("initializer")
        return types.SimpleNamespace(name=f"{name}:0", device="")

    # Schedules and Adafactor look the step up in this collection.
    tf1.add_to_collection(tf1.GraphKeys.GLOBAL_STEP, tf.cast(step, tf.int64))
    with tf1.variable_scope(tf1.VariableScope(reuse=False, custom_getter=name_only)):
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        imported = {
            name: mtf.import_tf_tensor(mesh, inputs[name], shape_of(spec.dims), name="input")
            for name, spec in computation.inputs.items()
        }
        return BuiltGraph(mesh, computation.build(mesh, imported), initializers)


def shape_of(dims: Dims) -> Any:
    return mtf.Shape([mtf.Dimension(*dim) for dim in dims])


def spec_of(tensor: Any) -> TensorSpec:
    return TensorSpec(tuple((d.name, int(d.size)) for d in tensor.shape.dims), tensor.dtype.name)


def all_operations(operations: list[Any]) -> Iterator[Any]:
    """Yields the operations of a graph, and those inside its loops."""
    for operation in operations:
        yield operation
        if isinstance(operation, mtf.WhileLoopOperation):
            yield from all_operations(operation._cond_ops + operation._body_ops)


def is_contraction(operation: Any) -> bool:
    """Returns whether this is a matrix product. Mesh-TF's elementwise ones are einsums too."""
    if not isinstance(operation, mtf.EinsumOperation):
        return False
    tensors = operation.inputs + operation.outputs
    every_dim = {dim for tensor in tensors for dim in tensor.shape.dims}
    return all(len(tensor.shape.dims) < len(every_dim) for tensor in tensors)


def transposed(value: Any, dims: list[Any], wanted: list[Any]) -> Any:
    return tf.transpose(value, [dims.index(dim) for dim in wanted])


def set_lowering(lowering: Any, tensor: Any, value: Any) -> None:
    """Makes a TensorFlow tensor the result of lowering a Mesh-TF one."""
    lowering.set_tensor_lowering(tensor, lowering.mesh_impl(tensor).LaidOutTensor([value]))
