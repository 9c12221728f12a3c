"""A model's weights on the devices, each in the form that the programs take it in."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from meshrun.checkpoints import Weights, restore
from meshrun.errors import blame_input
from meshrun.job import Program, Variable
from meshrun.layout.precision import INT8, INT8_LARGEST, Int8Parts, int8_parts
from meshrun.runtime.xla.device_mesh import DeviceMesh
from meshrun.runtime.xla.programs import Tensors


class HeldWeights:
    def __init__(self, weights: Weights | Tensors, may_drop_layers: bool) -> None:
        """`weights` are stored ones, or a training run's arrays, which are on the mesh already."""
        self.source = None if isinstance(weights, dict) else weights
        self.arrays: Tensors = dict(weights) if isinstance(weights, dict) else {}
        self._may_drop_layers = may_drop_layers
        self._held_as: dict[str, Variable] = {}  # Where absent, an array is as it is stored.

    def lacks_any(self, programs: list[Program]) -> bool:
        return any(name not in self.arrays for one in programs for name in one.variables)

    def for_programs(self, programs: list[Program], mesh: DeviceMesh) -> Tensors:
        """Returns the programs' weights, and loads those that are not on the mesh yet."""
        stored = {name: v for one in programs for name, v in one.variables.items()}
        wanted = {name: v for one in programs for name, v in one.held_variables.items()}
        if absent := {name: v for name, v in stored.items() if name not in self.arrays}:
            self._load(absent, wanted, mesh)
        for name in stored:
            if self._held_as.get(name, stored[name]).dims != wanted[name].dims:
                self.arrays[name] = mesh.transposed(self.arrays[name], wanted[name])
                self._held_as[name] = wanted[name]
            if self.arrays[name].dtype != wanted[name].dtype:
                self.arrays[name] = self.arrays[name].astype(wanted[name].dtype)
        return {name: self.arrays[name] for name in wanted}

    def _load(
        self, absent: dict[str, Variable], wanted: Mapping[str, Variable], mesh: DeviceMesh
    ) -> None:
        assert self.source is not None
        sources = restore.for_inference(self.source, absent, self._may_drop_layers)
        in_int8 = [name for name in absent if wanted[name].dtype == INT8]
        unread = f"Cannot read the weights of {self.source.name}"
        with blame_input(unread, "They must stay in place until they are first used."):
            for name in in_int8:  # One at a time, so that the floats are never all held.
                floats = {name: dataclasses.replace(wanted[name], dtype=absent[name].dtype)}
                matrix = sources.placed(mesh, {name: absent[name]}, held_as=floats)[name]
                parts = int8_parts(name, absent[name].names)
                values, others = jax.block_until_ready(quantize(matrix, bool(parts.mean)))
                for part, array in zip((name, *parts), (values, *others), strict=True):
                    if part:
                        self.arrays[part] = jax.device_put(array, mesh.sharding(wanted[part].names))
            rest = {name: variable for name, variable in absent.items() if name not in in_int8}
            self.arrays |= sources.placed(mesh, rest, held_as=wanted)
        self._held_as |= {name: wanted[name] for name in absent}


@functools.partial(jax.jit, static_argnums=1)
def quantize(matrix: jax.Array, balances_columns: bool) -> tuple[jax.Array, Int8Parts]:
    """Returns an [outputs, inputs] matrix in int8, and the parts that make it floats again."""
    matrix, input_scale, mean = matrix.astype("float32"), None, None
    if balances_columns:
        # The root shares a column's spread between the weights and the activations.
        mean, spread = matrix.mean(0), jnp.sqrt(matrix.std(0))
        input_scale = jnp.where(spread > 0, spread, 1)
        matrix = (matrix - mean) / input_scale
    scale = jnp.abs(matrix).max(-1) / INT8_LARGEST
    values = jnp.round(matrix / jnp.where(scale > 0, scale, 1)[:, None]).astype(INT8)
    return values, Int8Parts(scale, input_scale, mean)
