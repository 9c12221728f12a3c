"""Has Mesh-TF build low-rank adapters (LoRA) beside the matrices of a training graph."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from meshrun.checkpoints.adapters import DOWN, ROW_GAIN, ROWS, UP
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.libraries import compat
from meshrun.libraries.compat import mtf, tf, tf1
from meshrun.settings import Settings

UP_PRODUCT = "lora_up"  # Its result is added to the matrix's at once, and is not kept.
_LENGTHS = ("length", "memory_length")


@contextlib.contextmanager
def with_adapters(
    settings: Settings, is_frozen: Callable[[str], bool], new_token_ids: Sequence[int]
) -> Iterator[None]:
    if not settings.run.lora_rank:
        yield
        return
    targets = [target.strip() for target in settings.run.lora_targets.split(",") if target.strip()]
    matrices: list[str] = []
    frozen_tables: dict[Any, Any] = {}  # By the tables that take their place.

    def with_new_rows(weights: Any) -> Any:
        if not (new_token_ids and "vocab" in weights.shape.dimension_names):
            return weights
        table = _with_trained_rows(weights, new_token_ids)
        frozen_tables[table] = weights
        return table

    def adapted(result: Any, x: Any, matrix: Any) -> Any:
        matrix = frozen_tables.get(matrix, matrix)
        if not _is_plain_product(result, x, matrix):
            return result
        name = matrix.operation.name
        matrices.append(name)
        if is_frozen(name) or not any(_names(target, name) for target in targets):
            return result
        return result + _adapter(x, matrix, result.shape, settings)

    with (
        compat.weight_products_followed_by(adapted),
        compat.layer_weights_followed_by(with_new_rows),
    ):
        yield
    for target in targets:
        if not any(_names(target, name) for name in matrices):
            known = dict.fromkeys(_module(name).rpartition("/")[2] for name in matrices)
            raise UsageError(
                f"--lora_targets names {target!r}, and the model has no such matrix. "
                f"It has {console.listed(known, 12) or 'none that LoRA can adapt'}."
            )


def _is_plain_product(result: Any, x: Any, matrix: Any) -> bool:
    """Whether an adapter can be merged into this matrix as `down @ up`."""
    if not isinstance(matrix.operation, mtf.Variable) or matrix.shape.ndims != 2:
        return False
    rows, columns = matrix.shape.dims
    return (
        matrix.operation.trainable
        and (x.shape - result.shape).dims == [rows]
        and columns not in x.shape.dims
    )


def _module(variable: str) -> str:
    return variable.removesuffix("/kernel")


def _names(target: str, variable: str) -> bool:
    """Whether a target names a matrix: as the end of its name, as in PEFT, or as a pattern."""
    module = _module(variable)
    if target in ("all", "all-linear"):
        return not module.endswith("/logits")
    return bool(re.search(rf"(^|/)(?:{target})$", module))


def _named_under(matrix: Any) -> Any:
    getter = tf1.get_variable_scope().custom_getter
    scope = tf1.VariableScope(reuse=False, name=matrix.operation.name, custom_getter=getter)
    return tf1.variable_scope(scope, auxiliary_name_scope=False)


def _with_trained_rows(table: Any, ids: Sequence[int]) -> Any:
    """Returns the table with a variable in the place of these tokens' rows."""
    if table.shape.ndims != 2:
        raise UsageError("LoRA cannot train new tokens for an ensemble. Drop --lora_rank.")
    vocabulary, tokens = table.shape.get_dim_by_name("vocab"), mtf.Dimension("new_tokens", len(ids))
    shape = [tokens, *(table.shape - vocabulary).dims]
    dtype = mtf.VariableDType(tf.float32, tf.float32, table.dtype)
    with _named_under(table):
        rows = mtf.get_variable(table.mesh, ROWS, shape, dtype, initializer=tf1.zeros_initializer())
        numbers = mtf.import_tf_tensor(table.mesh, tf.constant(list(ids), tf.int32), [tokens])
        places = mtf.one_hot(numbers, vocabulary, dtype=table.dtype)
        others = table * (1 - mtf.reduce_sum(places, reduced_dim=tokens))
        return others + mtf.einsum([places, rows * ROW_GAIN], table.shape)


def _adapter(x: Any, matrix: Any, shape: Any, settings: Settings) -> Any:
    rows, columns = matrix.shape.dims
    rank = mtf.Dimension("lora_rank", settings.run.lora_rank)
    dtype = mtf.VariableDType(tf.float32, tf.float32, x.dtype)
    with _named_under(matrix):
        bound = rows.size**-0.5  # As PEFT begins.
        uniform = tf1.random_uniform_initializer(-bound, bound)
        down = mtf.get_variable(x.mesh, DOWN, [rows, rank], dtype, initializer=uniform)
        zeros = tf1.zeros_initializer()
        up = mtf.get_variable(x.mesh, UP, [rank, columns], dtype, initializer=zeros)
        # One mask for all positions, like the rest of Mesh-TF's dropout.
        noise = [dim for dim in x.shape.dims if dim.name not in _LENGTHS]
        x = mtf.dropout(x, True, rate=settings.run.lora_dropout, noise_shape=noise)
        narrow = mtf.einsum([x, down], x.shape - rows + rank) * settings.run.lora_scale
        return mtf.einsum([narrow, up], shape, name=UP_PRODUCT)
