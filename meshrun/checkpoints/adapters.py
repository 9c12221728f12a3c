"""Low-rank adapters (LoRA) together with the weights that they adapt."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from meshrun.checkpoints import digests, token_rows
from meshrun.checkpoints.weights import Weights, is_slot
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.job import Variable

DOWN, UP = "lora_a", "lora_b"  # [inputs, rank] and [rank, outputs], under their matrix's name.
ROWS = "lora_rows"  # [new tokens, d_model], under their table's name.
# The rows are held divided by this. A table's values are far larger than an adapter's, and would
# hardly move at the adapters' rate.
ROW_GAIN = 16.0
RECORD_KEY = "lora"
_VOCAB_DIVISOR = 128


@dataclasses.dataclass(frozen=True)
class AdapterRecord:
    """The settings that are saved beside adapters."""

    base: str | None
    base_identity: str | None  # None for an adapter that PEFT wrote.
    rank: int
    alpha: float
    dropout: float
    token_ids: Sequence[int] = ()  # Those whose rows are among the adapters, in their order.
    table_size: int | None = None  # Of the tables with those rows. None for PEFT's.


def adapted_matrices(names: Iterable[str]) -> list[str]:
    return [name.removesuffix(f"/{DOWN}") for name in names if name.endswith(f"/{DOWN}")]


def tables_with_rows(names: Iterable[str]) -> list[str]:
    return [name.removesuffix(f"/{ROWS}") for name in names if name.endswith(f"/{ROWS}")]


def table_size(variables: Mapping[str, Variable]) -> int | None:
    """Returns the number of tokens in the tables that have trained rows, if any has."""
    return next((dict(variables[n].dims)["vocab"] for n in tables_with_rows(variables)), None)


def is_of_adapter(name: str) -> bool:
    """Whether a variable is an adapter's matrix, new tokens' rows, or an optimizer slot of one."""
    return any(f"/{part}" in name for part in (DOWN, UP, ROWS))


def _token_axis(table: str) -> int:
    """Returns 0 for an embedding, which has a row per token, and 1 for the output layer."""
    return int(table.endswith("/kernel"))


def _by_token(table: str, value: Any) -> Any:
    return value.T if _token_axis(table) else value


class Adapted:
    """Adapters and their base, read as the merged model. The base is opened on first use."""

    def __init__(
        self, adapters: Weights, record: AdapterRecord, open_base: Callable[[bool], Weights]
    ) -> None:
        """`open_base(True)` opens the base with its weights, and `False` with only its config."""
        self.adapters = adapters
        self.record = record
        self.open_base = open_base
        self.name = adapters.name
        self.folder = adapters.folder

    @functools.cached_property
    def base(self) -> Weights:
        base = self.open_base(True)
        if not digests.matches(self.record.base_identity, base):
            raise UsageError(
                f"The adapters of {self.name} were trained on other weights than those now in "
                f"{base.name}. Name the right ones with --lora_base."
            )
        shapes, rank = self.adapters.shapes, self.record.rank

        def fits(matrix: str) -> bool:
            shape = tuple(base.shapes.get(matrix, ()))
            found = (shapes[f"{matrix}/{DOWN}"], shapes.get(f"{matrix}/{UP}"))
            return len(shape) == 2 and found == ((shape[0], rank), (rank, shape[1]))

        def rows_fit(table: str) -> bool:
            shape = tuple(base.shapes.get(table, ()))
            count, width = shapes[f"{table}/{ROWS}"]
            is_wide = len(shape) == 2 and shape[1 - _token_axis(table)] == width
            return is_wide and count == len(self.record.token_ids)

        misfits = [matrix for matrix in adapted_matrices(shapes) if not fits(matrix)]
        if misfits := misfits + [name for name in tables_with_rows(shapes) if not rows_fit(name)]:
            raise UsageError(
                f"The adapters of {self.name} do not fit {base.name}: "
                f"{console.listed(misfits, 3)}. Name their own base with --lora_base."
            )
        return base

    @functools.cached_property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        # The base's optimizer slots belong to weights that the adapters have since changed.
        shapes = {n: shape for n, shape in self.base.shapes.items() if not is_slot(n)}
        for table in tables_with_rows(self.adapters.shapes):
            sizes, needed = list(shapes[table]), max(self.record.token_ids) + 1
            if needed > sizes[_token_axis(table)]:
                rounded = needed + -needed % _VOCAB_DIVISOR
                sizes[_token_axis(table)] = self.record.table_size or rounded
            shapes[table] = tuple(sizes)
        return shapes

    @property
    def step(self) -> int:
        return self.adapters.step

    @property
    def identity(self) -> str:
        text = f"{self.adapters.identity} {self.record.alpha}"
        return hashlib.sha256(text.encode()).hexdigest()

    def read(self, variable: str) -> np.ndarray:
        if f"{variable}/{ROWS}" in self.adapters.shapes:
            value = np.asarray(_by_token(variable, self._table_by_token(variable)))
        else:
            value = self.base.read(variable)
        if f"{variable}/{DOWN}" not in self.adapters.shapes:
            return value
        down, up = (
            np.asarray(self.adapters.read(f"{variable}/{half}"), np.float32) for half in (DOWN, UP)
        )
        scale = np.float32(self.record.alpha / self.record.rank)
        return np.asarray(np.asarray(value, np.float32) + scale * down @ up)

    def _table_by_token(self, table: str) -> np.ndarray:
        """Returns the base's table with a row for each token, and the trained rows in it."""
        size = self.shapes[table][_token_axis(table)]
        rows = token_rows.pad_rows(_by_token(table, self.base.read(table)), size)
        rows[list(self.record.token_ids)] = ROW_GAIN * self.adapters.read(f"{table}/{ROWS}")
        return rows


class FirstRows:
    """The initial rows of a new LoRA run's added tokens. Rows that were trained are kept."""

    step = 0

    def __init__(
        self, start: Weights, variables: Mapping[str, Variable], ids: Sequence[int]
    ) -> None:
        self._start, self._ids = start, ids
        self.name, self.folder = start.name, start.folder
        names = (f"{table}/{ROWS}" for table in tables_with_rows(variables))
        self.shapes = {name: variables[name].shape for name in names}

    @property
    def identity(self) -> str:
        return self._start.identity

    def read(self, variable: str) -> np.ndarray:
        start, table = self._start, variable.removesuffix(f"/{ROWS}")
        stored = _by_token(table, start.read(table))
        trained = list(start.record.token_ids) if isinstance(start, Adapted) else []
        rows = np.asarray(stored[trained], np.float32)
        if new := self._ids[len(trained) :]:
            rows = np.concatenate([rows, token_rows.first_values(table, stored, new)])
        return rows / np.float32(ROW_GAIN)


def merged_on_devices(
    state: Mapping[str, Any], scale: float, token_ids: tuple[int, ...]
) -> dict[str, Any]:
    """Returns a training run's weights with the adapters merged in, for inference."""
    merged = {name: value for name, value in state.items() if not is_of_adapter(name)}
    for name in tables_with_rows(state):
        put = _row_setter(state[name].sharding, name, token_ids)
        merged[name] = put(state[name], state[f"{name}/{ROWS}"])
    for name in adapted_matrices(state):
        merge = _merger(state[name].sharding)
        merged[name] = merge(merged[name], state[f"{name}/{DOWN}"], state[f"{name}/{UP}"], scale)
    return merged


@functools.cache
def _row_setter(sharding: Any, name: str, ids: tuple[int, ...]) -> Any:
    import jax

    def put(table: Any, rows: Any) -> Any:
        rows = (rows * ROW_GAIN).astype(table.dtype)
        return _by_token(name, _by_token(name, table).at[np.array(ids)].set(rows))

    return jax.jit(put, out_shardings=sharding)


@functools.cache
def _merger(sharding: Any) -> Any:
    import jax  # Reading adapters needs none.

    def merge(matrix: Any, down: Any, up: Any, scale: float) -> Any:
        change = jax.numpy.matmul(scale * down, up, precision="highest")
        return (matrix + change).astype(matrix.dtype)

    return jax.jit(merge, out_shardings=sharding)
