"""A model's weights on the devices, each in the form that the programs take it in."""

import dataclasses
from collections.abc import Mapping

import jax

from meshrun.checkpoints import Weights, restore
from meshrun.inference import quantization
from meshrun.inference.decoding import screening
from meshrun.job import Program, Variable
from meshrun.layout.precision import INTEGERS, int8_parts
from meshrun.runtime.xla.device_mesh import DeviceMesh
from meshrun.runtime.xla.programs import Tensors


class HeldWeights:
    def __init__(self, weights: Weights | Tensors, may_drop_layers: bool) -> None:
        """`weights` are stored ones, or a training run's arrays, which are on the mesh already."""
        self.source = None if isinstance(weights, dict) else weights
        self.arrays: Tensors = dict(weights) if isinstance(weights, dict) else {}
        self._may_drop_layers = may_drop_layers
        self._held_as: dict[str, Variable] = {}  # Where absent, an array is as it is stored.
        self._screens: dict[str, screening.Screen] = {}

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

    def screen_of(self, table: str) -> screening.Screen:
        """Returns the rough copy of an output table that is held already."""
        if table not in self._screens:
            self._screens[table] = screening.of_table(self.arrays[table])
        return self._screens[table]

    def _load(
        self, absent: dict[str, Variable], wanted: Mapping[str, Variable], mesh: DeviceMesh
    ) -> None:
        assert self.source is not None
        sources = restore.for_inference(self.source, absent, self._may_drop_layers)
        in_int8 = [name for name in absent if wanted[name].dtype in INTEGERS]
        for name in in_int8:  # One at a time, so that the floats are never all held.
            floats = {name: dataclasses.replace(wanted[name], dtype=absent[name].dtype)}
            matrix = sources.placed(mesh, {name: absent[name]}, held_as=floats)[name]
            parts = int8_parts(name, absent[name].names)
            found = quantization.quantize(matrix, bool(parts.mean), wanted[name].dtype)
            values, others = jax.block_until_ready(found)
            for part, array in zip((name, *parts), (values, *others), strict=True):
                if part:
                    self.arrays[part] = jax.device_put(array, mesh.sharding(wanted[part].names))
        rest = {name: variable for name, variable in absent.items() if name not in in_int8}
        self.arrays |= sources.placed(mesh, rest, held_as=wanted)
        self._held_as |= {name: wanted[name] for name in absent}
