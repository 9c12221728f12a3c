"""PyTorch's AdamW, as a Mesh-TF optimizer."""

import math
from typing import Any

from meshrun.libraries.compat import mtf, tf, tf1
from meshrun.settings.sections import OptimizerSettings


class AdamW(mtf.optimize.Optimizer):
    """With the bias correction that Mesh-TF's Adam lacks. `Update` decays the weights."""

    def __init__(self, settings: OptimizerSettings, learning_rate: Any) -> None:
        self._settings = settings
        self._rate = learning_rate

    def apply_grad(self, grad: Any, var: Any) -> list[Any]:
        def slot(name: str, shape: Any) -> Any:
            zeros = tf1.zeros_initializer()
            return mtf.get_variable(
                var.mesh, f"{var.name}/adamw_{name}", shape, initializer=zeros, trainable=False
            )

        beta1, beta2 = self._settings.adam_beta1, self._settings.adam_beta2
        # The count is a slot, so that it starts with the moments whenever they start afresh.
        slots = (slot("m", var.shape), slot("v", var.shape), slot("step", []))
        mean = slots[0] * beta1 + grad * (1 - beta1)
        square = slots[1] * beta2 + mtf.square(grad) * (1 - beta2)
        count = slots[2] + 1
        size = mtf.sqrt(square / _correction(beta2, count)) + self._settings.adam_epsilon
        change = mean / size * (mtf.reciprocal(_correction(beta1, count)) * self._rate)
        return [*map(mtf.assign, slots, (mean, square, count)), mtf.assign_sub(var, change)]


def _correction(beta: float, count: Any) -> Any:
    """Returns 1 - beta ** count, without the cancellation that float32 would suffer."""
    logarithm = math.log(beta) if beta else -math.inf
    return mtf.cwise(lambda steps: -tf.math.expm1(steps * logarithm), [count])
