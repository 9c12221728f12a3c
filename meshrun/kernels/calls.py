"""The jax functions that a Mesh-TF graph can call, each laid out over the mesh.

Each takes a `DeviceMesh`, named arrays and its options, and returns named arrays.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from meshrun.kernels import adafactor, cached_attention, elementwise, loss, plain_attention
from meshrun.kernels.plain_attention import Operands
from meshrun.runtime.xla.device_mesh import DeviceMesh

Arrays = dict[str, Any]
_ROWS = ("outer_batch", "batch")
# The dimensions that split each of attention's arrays. Lengths are never split.
_SPLIT_BY = {
    **dict.fromkeys(["q", "k", "v", "out", "d_out"], (*_ROWS, "", "heads")),
    **dict.fromkeys(["q_segments", "k_segments"], _ROWS),
    **dict.fromkeys(["keep", "saved"], (*_ROWS, "heads")),
    "bias": ("heads",),
}
_DECODING_SPLIT_BY = {
    **dict.fromkeys(["q", "k", "v", "out"], ("batch", "", "heads")),
    **dict.fromkeys(["keys", "values", "bias"], ("batch", "heads")),
    **dict.fromkeys(["places", "seen"], ("batch",)),
}


def attention(mesh: DeviceMesh, arrays: Arrays, *, causal: bool, fused: bool) -> Arrays:
    def forward(rows: Arrays) -> Arrays:
        out, saved = _attention_form(mesh, fused)[0](Operands(**rows), causal)
        return {"out": out, "saved": saved}

    return _over_rows_and_heads(mesh, forward, arrays, ("out", "saved"), fused)


def inference_attention(mesh: DeviceMesh, arrays: Arrays, *, causal: bool, fused: bool) -> Arrays:
    """Returns attention's result alone, in memory that grows only linearly with the lengths."""

    def forward(rows: Arrays) -> Arrays:
        if fused:
            return {"out": _attention_form(mesh, fused)[0](Operands(**rows), causal)[0]}
        return {"out": plain_attention.in_blocks(Operands(**rows), causal)}

    with_outer_batch = {name: x if name == "bias" else x[None] for name, x in arrays.items()}
    return {"out": _over_rows_and_heads(mesh, forward, with_outer_batch, ["out"], fused)["out"][0]}


def attention_gradients(mesh: DeviceMesh, arrays: Arrays, *, causal: bool, fused: bool) -> Arrays:
    """Returns each gradient under its operand's name."""
    names = [name for name in plain_attention.Gradients._fields if name in arrays]
    if mesh.platform == "gpu" and not fused:  # Or XLA would keep the float32 scores as well.
        arrays = arrays | {"saved": jax.lax.optimization_barrier(arrays["saved"])}

    def backward(rows: Arrays) -> Arrays:
        results = [rows.pop(name) for name in ("out", "saved", "d_out")]
        gradients = _attention_form(mesh, fused)[1](Operands(**rows), *results, causal)
        return {name: getattr(gradients, name) for name in names}

    return _over_rows_and_heads(mesh, backward, arrays, names, fused)


def _attention_form(mesh: DeviceMesh, fused: bool) -> Sequence[Callable[..., Any]]:
    if not fused:
        return plain_attention.forward, plain_attention.backward
    from meshrun.kernels import fused_attention  # Importing Pallas takes half a second.

    passes = fused_attention.forward, fused_attention.backward
    return [functools.partial(each, interpret=mesh.platform == "cpu") for each in passes]


def _over_rows_and_heads(
    mesh: DeviceMesh,
    function: Callable[[Arrays], Arrays],
    arrays: Arrays,
    results: Sequence[str],
    per_shard: bool,
) -> Arrays:
    """Runs an attention function. A fused one runs on each shard, as XLA cannot split it."""

    def with_one_batch_dimension(arrays: Arrays) -> Arrays:
        rows = arrays["q"].shape[:2]
        found = function(
            {n: x if n == "bias" else x.reshape(-1, *x.shape[2:]) for n, x in arrays.items()}
        )
        return {n: x if n == "bias" else x.reshape(*rows, *x.shape[1:]) for n, x in found.items()}

    def on_one_shard(arrays: Arrays) -> Arrays:
        found = with_one_batch_dimension(arrays)
        row_axes = tuple(filter(None, map(mesh.layout.axis_of, _ROWS)))
        if "bias" in found and row_axes:
            summed = jax.lax.psum(found["bias"].astype("float32"), row_axes)
            found["bias"] = summed.astype(found["bias"].dtype)
        return found

    if not per_shard or mesh.layout.size == 1:
        found = with_one_batch_dimension(arrays)
        return {name: _lay_out(mesh, x, *_SPLIT_BY[name]) for name, x in found.items()}
    return _on_each_shard(mesh, on_one_shard, _SPLIT_BY, arrays, results)


def _on_each_shard(
    mesh: DeviceMesh, function: Any, split: dict[str, Any], arrays: Arrays, results: Sequence[str]
) -> Arrays:
    context = _context(mesh)
    sharded = jax.shard_map(
        function,
        mesh=context,
        in_specs=({name: _spec(mesh, split[name]) for name in arrays},),
        out_specs={name: _spec(mesh, split[name]) for name in results},
        axis_names=set(context.axis_names) - set(context.manual_axes),
        check_vma=False,
    )
    return dict(sharded(arrays))


def decoding_attention(mesh: DeviceMesh, arrays: Arrays) -> Arrays:
    """Attends over caches. Given new keys and values, it also returns the updated caches."""
    results = ["out", "keys", "values"] if "k" in arrays else ["out"]

    def on_one_shard(arrays: Arrays) -> Arrays:
        keys, values, bias = arrays["keys"], arrays["values"], arrays["bias"][:, :, None]
        if "k" in arrays:
            keys = cached_attention.write(keys, arrays["k"], arrays["places"])
            values = cached_attention.write(values, arrays["v"], arrays["places"])
            bias = cached_attention.hiding_unseen(bias, arrays["seen"])
        out = cached_attention.attend(arrays["q"], keys, values, bias, mesh.platform == "cpu")
        return dict(zip(results, (out, keys, values), strict=False))

    if mesh.layout.size == 1:
        return on_one_shard(arrays)
    return _on_each_shard(mesh, on_one_shard, _DECODING_SPLIT_BY, arrays, results)


def softmax_loss(
    mesh: DeviceMesh, arrays: Arrays, *, skips_padding: bool, teacher: Any = None, **options: Any
) -> Arrays:
    """Returns the loss, and under their own names the gradients of `hidden` and `table`."""
    hidden, replicas = arrays["hidden"], mesh.layout.parts("batch")
    tokens = math.prod(hidden.shape[:-1]) // replicas
    form = loss.of_real_tokens if skips_padding else loss.loss_and_gradients

    def by_replica(states: Any) -> Any:
        return _lay_out(mesh, states.reshape(replicas, tokens, -1), "batch")

    if teacher:
        theirs = by_replica(arrays["teacher_hidden"]), arrays["teacher_table"]
        options["teacher"] = loss.Teacher(*theirs, **teacher)
    total, d_hidden, d_table = form(
        by_replica(hidden),
        arrays["table"],
        arrays["targets"].reshape(replicas, tokens),
        arrays["weights"].reshape(replicas, tokens),
        lay_out=functools.partial(_lay_out, mesh),
        **options,
    )
    d_hidden = _lay_out(mesh, d_hidden.reshape(hidden.shape), *_ROWS)
    return {"loss": total, "hidden": d_hidden, "table": d_table}


def rms_norm(_mesh: DeviceMesh, arrays: Arrays, *, epsilon: float) -> Arrays:
    return {"out": elementwise.rms_norm(**arrays, epsilon=epsilon)}


def rms_norm_gradients(mesh: DeviceMesh, arrays: Arrays, *, epsilon: float) -> Arrays:
    d_x, d_scale = elementwise.rms_norm_gradients(**_with_barrier(mesh, arrays), epsilon=epsilon)
    return {"x": d_x, "scale": d_scale}


def gated_gelu(_mesh: DeviceMesh, arrays: Arrays) -> Arrays:
    return {"out": elementwise.gated_gelu(**arrays)}


def gated_gelu_gradients(mesh: DeviceMesh, arrays: Arrays) -> Arrays:
    d_x, d_gate = elementwise.gated_gelu_gradients(**_with_barrier(mesh, arrays))
    return {"x": d_x, "gate": d_gate}


def adafactor_update(mesh: DeviceMesh, arrays: Arrays, **options: Any) -> Arrays:
    found = adafactor.update(**arrays, **options, sums_as_products=mesh.platform == "cpu")
    return dict(zip(("change", "by_row", "by_column"), found, strict=True))


def _with_barrier(mesh: DeviceMesh, arrays: Arrays) -> Arrays:
    """Makes a gradient recompute its float32 terms, which XLA would store in the forward pass.

    A TPU's compiler weighs that by itself, and fuses these ops into the products around them.
    """
    if mesh.platform == "tpu":
        return arrays
    return arrays | {"x": jax.lax.optimization_barrier(arrays["x"])}


def _context(mesh: DeviceMesh) -> Any:
    """Returns the mesh to shard over. The step's own `shard_map` may have taken an axis."""
    current = jax.sharding.get_abstract_mesh()
    return mesh.mesh if current.empty else current


def _spec(mesh: DeviceMesh, names: Sequence[str]) -> PartitionSpec:
    return PartitionSpec(*map(mesh.layout.axis_of, names))


def _lay_out(mesh: DeviceMesh, value: Any, *names: str) -> Any:
    if mesh.layout.size == 1:
        return value
    sharding = NamedSharding(_context(mesh), _spec(mesh, names))
    return jax.lax.with_sharding_constraint(value, sharding)


BY_NAME: dict[str, Callable[..., Arrays]] = {
    function.__name__: function
    for function in (
        *(attention, attention_gradients, inference_attention, decoding_attention),
        *(softmax_loss, adafactor_update),
        *(rms_norm, rms_norm_gradients, gated_gelu, gated_gelu_gradients),
    )
}
