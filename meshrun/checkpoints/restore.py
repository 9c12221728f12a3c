"""Decides where each variable's first value comes from, and supplies it."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshrun.checkpoints import token_rows
from meshrun.checkpoints.formats.orbax_store import OrbaxCheckpoint
from meshrun.checkpoints.initializers import initial_value
from meshrun.checkpoints.weights import STEP, Weights, is_slot
from meshrun.errors import UsageError, VocabularyError
from meshrun.io import console
from meshrun.job.spec import Initializer, Variable
from meshrun.runtime.xla.device_mesh import DeviceMesh

# (Today's, 2019's) names of the same variables.
_RENAMED_NORMS = (
    (r"(layer_\d+/)rms_norm/", r"\1layer_norm/"),
    (r"(^|/)(encoder|decoder|transformer)/rms_norm/", r"\1\2/final_layer_norm/"),
    (r"(final_)?layer_norm/", "rms_norm/"),
)
_PARTS = ("shared", "encoder", "decoder")


class Stored(NamedTuple):
    weights: Weights
    name: str


@dataclasses.dataclass
class VariableSources:
    """The stored value of each variable that has one. The rest start from their initializers."""

    stored: dict[str, Stored] = dataclasses.field(default_factory=dict)
    wanted: dict[str, Weights] = dataclasses.field(default_factory=dict)
    renamed: int = 0
    grown: set[str] = dataclasses.field(default_factory=set)
    new_token_ids: Sequence[int] = ()

    def take(self, weights: Weights, names: Mapping[str, str]) -> None:
        """Loads each variable in `names` from the stored name it maps to. Later calls win."""
        for variable, name in names.items():
            self.wanted[variable] = weights
            spellings = [name, *(re.sub(old, new, name) for old, new in _RENAMED_NORMS)]
            found = next((spelling for spelling in spellings if spelling in weights.shapes), None)
            if found:
                self.stored[variable] = Stored(weights, found)
                self.renamed += found != name

    def grow_tables(
        self, variables: Mapping[str, Variable], weights: Collection[str], new: Sequence[int] = ()
    ) -> None:
        """Lets a stored table have fewer tokens than the model's, and starts the `new` afresh."""
        self.new_token_ids = new
        for name in filter(self.stored.__contains__, weights):
            variable, shape = variables[name], self._shape(name)
            is_short = self._differs_only_in_vocabulary(name, variable) and shape < variable.shape
            has_new = bool(new) and "vocab" in variable.names and shape == variable.shape
            if has_new or (is_short and len(shape) == len(variable.shape)):
                self.grown.add(name)

    def check(self, variables: Mapping[str, Variable], weights: Collection[str], fix: str) -> None:
        """Checks that each weight that was asked for is stored, in the right shape."""
        missing = [n for n in weights if n in self.wanted and n not in self.stored]
        if missing:
            raise UsageError(
                f"{self.wanted[missing[0]].name} lacks {len(missing)} of the model's "
                f"{len(weights)} weights: {console.listed(missing, 3)}. {fix}"
            )
        misshapen = [
            n
            for n in variables
            if n in self.stored and n not in self.grown and self._shape(n) != variables[n].shape
        ]
        if wrong := [name for name in misshapen if name in weights]:
            found = (
                f"{n} is {list(self._shape(n))} there, {list(variables[n].shape)} here"
                for n in wrong
            )
            source = self.stored[wrong[0]].weights.name
            misfit = f"{source} does not fit the model: {console.listed(found, 3)}."
            if all(self._differs_only_in_vocabulary(name, variables[name]) for name in wrong):
                raise VocabularyError(
                    f"{misfit} The vocabulary is of another size.",
                    "Check --vocabulary and --extra_ids.",
                )
            raise UsageError(f"{misfit} {fix}")
        for slot in misshapen:  # Adafactor's, factored another way.
            del self.stored[slot]

    def report(self, variables: Collection[str], weights: Collection[str]) -> None:
        counts: dict[str, collections.Counter[bool]] = collections.defaultdict(collections.Counter)
        for variable in variables:
            source = self.stored[variable].weights.name if variable in self.stored else ""
            counts[source][variable in weights] += 1
        fresh = counts.pop("", collections.Counter())
        parts = [
            f"{n[True]} variables{f' and {n[False]} optimizer slots' if n[False] else ''} from {at}"
            for at, n in counts.items()
        ]
        if fresh[True]:
            parts.append(f"{fresh[True]} variables initialized at random")
        console.say(f"Weights: {'; '.join(parts)}")
        asked_for = (self.wanted.keys() & set(variables)) - set(weights)
        if absent := asked_for - self.stored.keys():
            console.say(f"{len(absent)} optimizer slots were not stored, and start fresh.")
        if self.grown:
            tables = console.listed(sorted(self.grown), 3)
            console.detail(f"Grown for the added tokens: {tables}.")
        if self.renamed:
            console.detail("Layer norms were matched between their 2019 names and today's.")

    def unused(self, weights: Weights) -> list[str]:
        """Returns the stored weights that no variable takes."""
        taken = {name for source, name in self.stored.values() if source is weights}
        return sorted(n for n in weights.shapes.keys() - taken - {STEP} if not is_slot(n))

    def values(
        self,
        variables: Mapping[str, Variable],
        initializers: Mapping[str, Initializer] | None = None,
        seed: int = 0,
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the values in a bundle's order, singly, so the host never holds the model."""
        for name, variable in sorted(variables.items()):
            if name in self.stored:
                value = self.stored[name].weights.read(self.stored[name].name)
                yield name, self._grow(name, value, variable) if name in self.grown else value
            else:
                assert initializers is not None
                yield name, initial_value(name, variable, initializers[name], seed)

    def placed(
        self,
        mesh: DeviceMesh,
        variables: Mapping[str, Variable],
        initializers: Mapping[str, Initializer] | None = None,
        seed: int = 0,
        held_as: Mapping[str, Variable] | None = None,
    ) -> dict[str, Any]:
        """Puts the variables on the mesh. Each host reads only its shards of an Orbax store.

        A variable whose spec in `held_as` differs is transposed to it.
        """
        arrays: dict[str, Any] = {}
        for checkpoint in dict.fromkeys(source.weights for source in self.stored.values()):
            if isinstance(checkpoint, OrbaxCheckpoint):
                names = {
                    stored: name
                    for name, (weights, stored) in self.stored.items()
                    if weights is checkpoint and name in variables and name not in self.grown
                }
                wanted = {stored: mesh.abstract(variables[name]) for stored, name in names.items()}
                arrays |= {names[n]: value for n, value in checkpoint.read_sharded(wanted).items()}
        specs = held_as or variables
        for name in arrays:
            if specs[name].dims != variables[name].dims:
                arrays[name] = mesh.transposed(arrays[name], specs[name])
        rest = {name: variable for name, variable in variables.items() if name not in arrays}
        for name, value in self.values(rest, initializers, seed):
            is_as_stored = specs[name].dims == rest[name].dims
            arrays[name] = mesh.put(value if is_as_stored else value.T, specs[name])
        return arrays

    def _shape(self, variable: str) -> tuple[int, ...]:
        weights, name = self.stored[variable]
        return weights.shapes[name]

    def _differs_only_in_vocabulary(self, name: str, variable: Variable) -> bool:
        pairs = zip(variable.dims, self._shape(name), strict=False)
        return {dim for (dim, size), stored in pairs if size != stored} == {"vocab"}

    def _grow(self, name: str, value: np.ndarray, variable: Variable) -> np.ndarray:
        axis, new = variable.names.index("vocab"), list(self.new_token_ids)
        stored = np.moveaxis(value, axis, 0)
        table = token_rows.pad_rows(stored, variable.shape[axis])
        if new:
            table[new] = token_rows.first_values(name, stored, new)
        return np.moveaxis(table, 0, axis)


def from_one(weights: Weights, variables: Iterable[str]) -> VariableSources:
    sources = VariableSources()
    sources.take(weights, {name: name for name in variables})
    return sources


def for_inference(
    weights: Weights, variables: Mapping[str, Variable], may_drop_layers: bool
) -> VariableSources:
    """Takes every variable from `weights`, which must have no layer that the model lacks.

    Other stored weights may be left over, since a layer can have some for training alone.
    """
    sources, fix = from_one(weights, variables), "Give the config that it was trained with."
    sources.check(variables, variables, fix)
    # A program may have only the encoder, and a later one then adds the rest.
    others = {"teacher", *_PARTS} - set(map(_part_of, variables))
    unused = [name for name in sources.unused(weights) if _part_of(name) not in others]
    if not may_drop_layers and (dropped := sorted(_layers_of(unused) - _layers_of(variables))):
        raise UsageError(
            f"{weights.name} has layers that the model lacks: {console.listed(dropped, 3)}. {fix}"
        )
    sources.report(variables, variables)
    if unused:
        console.warn(
            f"The model does not use {len(unused)} stored weights: {console.listed(unused, 3)}."
        )
    return sources


def _part_of(variable: str) -> str:
    return variable.removeprefix("student/").partition("/")[0]


def _layers_of(variables: Iterable[str]) -> set[str]:
    return {found[0] for name in variables if (found := re.match(r".*block_\d+/layer_\d+", name))}
