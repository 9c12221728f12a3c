"""A Mesh-TF op that stands for a function of `meshrun.kernels.calls`.

TensorFlow lowers it to a marker, which `stablehlo.py` replaces when jax builds the step.
"""

import json
from collections.abc import Mapping
from typing import Any

from tensorflow.compiler.tf2xla.python import xla

from meshrun.graph.computation import KERNEL_MARKER, Tensors, set_lowering
from meshrun.libraries.compat import mtf, tf


class KernelCall(mtf.Operation):
    """An op that calls a kernel. It keeps only inputs and outputs, which recomputation copies."""

    def __init__(
        self,
        function: str,
        operands: Tensors,
        results: Mapping[str, tuple[Any, Any]],
        options: Mapping[str, Any],
        flops: int = 0,
    ) -> None:
        """`results` has a shape and a dtype for each. `flops` is what Mesh-TF's products take."""
        super().__init__(list(operands.values()), name=function)
        self._outputs = [
            mtf.Tensor(self, *kind, index=i) for i, kind in enumerate(results.values())
        ]
        self.function = function
        self.options = dict(options)
        self.flops = flops
        self._operand_names = list(operands)
        self._result_names = list(results)

    @property
    def operands(self) -> Tensors:
        return dict(zip(self._operand_names, self.inputs, strict=True))

    @property
    def results(self) -> Tensors:
        return dict(zip(self._result_names, self.outputs, strict=True))

    def lower(self, lowering: Any) -> None:
        values = xla.custom_call_v2(
            KERNEL_MARKER,
            [lowering.export_to_tf_tensor(tensor) for tensor in self.inputs],
            [tf.TensorSpec(tensor.shape.to_integer_list, tensor.dtype) for tensor in self.outputs],
            json.dumps([self.function, self._operand_names, self._result_names, self.options]),
        )
        for tensor, value in zip(self.outputs, values, strict=True):
            set_lowering(lowering, tensor, value)


def like(tensor: Any) -> tuple[Any, Any]:
    return tensor.shape, tensor.dtype
