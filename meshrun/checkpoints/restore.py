"""Decides where each variable's first value comes from, and supplies it."""

import collections
import dataclasses
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from meshrun import console
from meshrun.checkpoints.bundle import STEP, Weights
from meshrun.compat import tf, tf1
from meshrun.errors import UsageError, blame_input
from meshrun.program.survey import Variable

# (Today's, 2019's) names of the same variables.
_RENAMED_NORMS = (
    (r"(layer_\d+/)rms_norm/", r"\1layer_norm/"),
    (r"(^|/)(encoder|decoder|transformer)/rms_norm/", r"\1\2/final_layer_norm/"),
    (r"(final_)?layer_norm/", "rms_norm/"),
)
_SLOT = re.compile(r"(_slot_(v|vr|vc|m)|/adam_[mv]|_momentum_v)$")


class Stored(NamedTuple):
    weights: Weights
    name: str


@dataclasses.dataclass
class Sources:
    """The stored value of each variable that has one. The rest start from their initializers."""

    stored: dict[str, Stored] = dataclasses.field(default_factory=dict)
    wanted: dict[str, Weights] = dataclasses.field(default_factory=dict)
    renamed: int = 0

    def take(self, weights: Weights, names: Mapping[str, str]) -> None:
        """Loads each variable in `names` from the stored name it maps to. Later calls win."""
        for variable, name in names.items():
            self.wanted[variable] = weights
            spellings = [name, *(re.sub(old, new, name) for old, new in _RENAMED_NORMS)]
            found = next((spelling for spelling in spellings if spelling in weights.shapes), None)
            if found:
                self.stored[variable] = Stored(weights, found)
                self.renamed += found != name

    @property
    def step(self) -> int:
        weights, name = self.stored.get(STEP, (None, ""))
        return int(weights.read(name)) if weights else 0

    def check(self, variables: Mapping[str, Variable], weights: Collection[str], fix: str) -> None:
        """Every weight that was not filtered out must be there, in the right shape."""
        missing = [n for n in weights if n in self.wanted and n not in self.stored]
        if missing:
            raise UsageError(
                f"{self.wanted[missing[0]].name} lacks {len(missing)} of the model's "
                f"{len(weights)} weights: {console.listed(missing, 3)}. {fix}"
            )
        misshapen = [
            n for n in variables if n in self.stored and self._shape(n) != variables[n].shape
        ]
        if wrong := [name for name in misshapen if name in weights]:
            found = (
                f"{n} is {list(self._shape(n))} there, {list(variables[n].shape)} here"
                for n in wrong
            )
            if all(self._differs_only_in_vocabulary(name, variables[name]) for name in wrong):
                fix = "The vocabulary is of another size: check --vocabulary and --extra_ids."
            source = self.stored[wrong[0]].weights.name
            raise UsageError(f"{source} does not fit the model: {console.listed(found, 3)}. {fix}")
        for slot in misshapen:  # Adafactor's, factored another way.
            del self.stored[slot]

    def report(self, variables: Collection[str], weights: Collection[str]) -> None:
        counts: dict[str, collections.Counter[bool]] = collections.defaultdict(collections.Counter)
        for variable in variables:
            source = self.stored[variable].weights.name if variable in self.stored else ""
            counts[source][variable in weights] += 1
        fresh = counts.pop("", collections.Counter())
        parts = [
            f"{count[True]} "
            f"variables{f' and {count[False]} optimizer slots' if count[False] else ''} "
            f"from {source}"
            for source, count in counts.items()
        ]
        if fresh[True]:
            parts.append(f"{fresh[True]} variables initialized at random")
        console.say(f"Weights: {'; '.join(parts)}")
        if counts and fresh[False]:
            console.notice(f"{fresh[False]} optimizer slots were not stored, and start fresh.")
        if self.renamed:
            console.notice("Layer norms were matched between their 2019 names and today's.")

    def unused(self, weights: Weights) -> list[str]:
        """Stored weights that no variable takes."""
        taken = {name for source, name in self.stored.values() if source is weights}
        return sorted(n for n in weights.shapes.keys() - taken - {STEP} if not _SLOT.search(n))

    def values(
        self, variables: Mapping[str, Variable], seed: int
    ) -> Iterator[tuple[str, np.ndarray]]:
        """One at a time, so that the host never holds the whole model."""
        for name, variable in variables.items():
            if name in self.stored:
                yield name, self.stored[name].weights.read(self.stored[name].name)
            else:
                yield name, _initial_value(name, variable, seed)

    def _shape(self, variable: str) -> tuple[int, ...]:
        weights, name = self.stored[variable]
        return weights.shapes[name]

    def _differs_only_in_vocabulary(self, name: str, variable: Variable) -> bool:
        pairs = zip(variable.dims, self._shape(name), strict=False)
        return {dim for (dim, size), stored in pairs if size != stored} == {"vocab"}


def _initial_value(name: str, variable: Variable, seed: int) -> np.ndarray:
    initializer = variable.initializer
    if initializer is None:  # tf.get_variable's default.
        is_float = tf.as_dtype(variable.dtype).is_floating
        initializer = tf1.glorot_uniform_initializer if is_float else tf1.zeros_initializer
    if isinstance(initializer, type):
        initializer = initializer()
    if isinstance(initializer, tf1.zeros_initializer):
        return np.zeros(variable.shape, np.float32)
    # Seeded by name, so that a weight does not depend on the mesh or on the other weights.
    tf.random.set_seed(zlib.crc32(name.encode()) << 31 | seed)
    dtype = tf.float32 if tf.as_dtype(variable.dtype).is_floating else tf.as_dtype(variable.dtype)
    with blame_input(f"The initializer of {name} failed"):
        return np.asarray(
            initializer(variable.shape, dtype=dtype) if callable(initializer) else initializer
        )
