"""What the training step and the inference programs have in common."""

import abc
import functools
from typing import Any

import jax

from meshrun.program import stablehlo
from meshrun.program.graph import Tensors


class Program(abc.ABC):
    """Each stage is made when it is first needed, so a plan can stop at any of them."""

    @functools.cached_property
    def function(self) -> Any:
        return self._jit()

    @property
    @abc.abstractmethod
    def arguments(self) -> tuple[Tensors, Tensors, Any]:
        """The shapes and shardings of the function's variables, batch and counters."""

    @functools.cached_property
    def lowered(self) -> jax.stages.Lowered:
        return self.function.lower(*self.arguments)

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        return self.lowered.compile()

    def total_flops(self) -> float:
        """XLA's count for all devices together if none repeated work, with a loop's body once."""
        return stablehlo.flops_before_partitioning(self.lowered)

    @abc.abstractmethod
    def _jit(self) -> Any: ...
