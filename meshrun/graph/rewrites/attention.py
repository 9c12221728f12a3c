"""Builds Mesh-TF's self-attention and cross-attention as one op, with a gradient of its own."""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from meshrun.graph.computation import Tensors
from meshrun.graph.rewrites.kernel_call import KernelCall, like
from meshrun.layout.forms import FUSED_DTYPES, FUSED_HEAD_SIZES, AttentionShape
from meshrun.libraries.compat import mtf, mtf_attention, tf, tf1, transformer_layers

_OWN_ATTENTION = mtf_attention.attention
_OWN_BIAS = transformer_layers.SelfAttention.compute_bias
_OWN_CROSS_BIAS = transformer_layers.enc_dec_attention_bias
_QUERY_DIMS = ["length", "heads", "d_kv"]  # After those of the rows.
_KEY_DIMS = ["memory_length", "heads", "d_kv"]


class Attention(KernelCall):
    def __init__(self, operands: Tensors, causal: bool, fused: bool, for_training: bool) -> None:
        q, k = operands["q"], operands["k"]
        *rows, length, heads, _ = q.shape.dims
        memory = k.shape.dims[-3]
        # For the gradient, the kernel keeps a number for each query; the plain form, all weights.
        per_query = mtf.Shape([*rows, heads, length])
        saved = (per_query, tf.float32) if fused else (per_query + memory, q.dtype)
        options = {"causal": causal, "fused": fused}
        results = {"out": like(q)} | ({"saved": saved} if for_training else {})
        function = "attention" if for_training else "inference_attention"
        super().__init__(function, operands, results, options, 4 * q.size * memory.size)
        self.scope = _scope()

    @property
    def shape(self) -> AttentionShape:
        operands = self.operands
        q, k = operands["q"], operands["k"]
        sizes = q.shape.dims[-3].size, k.shape.dims[-3].size, q.shape.dims[-1].size
        causal = self.options["causal"]
        return AttentionShape(*sizes, q.dtype.name, causal, "bias" in operands, "keep" in operands)

    def gradient(self, grad_ys: list[Any]) -> list[Any]:
        operands = self.operands
        d_out = mtf.transpose(grad_ys[0], self.outputs[0].shape)
        gradients = KernelCall(
            "attention_gradients",
            operands | self.results | {"d_out": d_out},
            {name: like(operands[name]) for name in ("q", "k", "v", "bias") if name in operands},
            self.options,
            2 * self.flops,
        )
        return [gradients.results.get(name) for name in operands]


@dataclasses.dataclass(frozen=True)
class _Bias:
    """What a layer's bias is made of. It is built only when its attention's form is known."""

    as_mesh_tf_builds_it: Callable[[], Any]
    unsupported_reason: str | None
    q_segments: Any
    k_segments: Any
    causal: bool = False
    by_offset: Callable[[], Any] = lambda: None


class AttentionRewriter:
    """Stands in for Mesh-TF's functions, and calls them for any layer that it does not cover."""

    def __init__(self, fused: bool, for_training: bool) -> None:
        self._fused = fused
        self._for_training = for_training
        self._rows = ["outer_batch", "batch"] if for_training else ["batch"]
        # By the layer's scope, why the fused kernels do not cover it; None if they do.
        self.why_plain: dict[str, str | None] = {}

    def self_attention_bias(
        self, layer: Any, context: Any, memory_position: Any, *rest: Any, **named: Any
    ) -> Any:
        def own(context: Any = context, memory_position: Any = memory_position) -> Any:
            return _OWN_BIAS(layer, context, memory_position, *rest, **named)

        def by_offset() -> Any:
            """Returns Mesh-TF's bias for one query, with a key at every offset from it."""
            length = context.length_dim.size
            offsets = mtf.range(context.mesh, mtf.Dimension("offset", 2 * length - 1), tf.int32)
            unmasked = copy.copy(context)
            unmasked.position = length - 1
            unmasked.read_priority = unmasked.sequence_id = unmasked.subsequence_id = None
            bias = own(unmasked, offsets)
            return bias and mtf.transpose(bias, bias.shape - offsets.shape + offsets.shape)

        # Any other class may want the bias as a tensor.
        if type(layer) is not transformer_layers.SelfAttention or layer.attention_func == "hybrid":
            self.why_plain[_scope()] = f"{layer.attention_func or type(layer).__name__} layers"
            return own()
        relative = layer.relative_attention_type
        reasons = {
            "a prefix that is attended to in full": context.model.input_full_attention,
            "contextual relative attention": relative == "contextual",
            "hyper-prompts": named.get("use_prompt_kv"),
            "both absolute and relative positions": relative and not context.position_is_default,
        }
        segments = _tensor(context.subsequence_id) or _tensor(context.sequence_id)
        causal = context.model.autoregressive
        return _Bias(own, _first(reasons), segments, segments, causal, by_offset)

    def cross_attention_bias(self, layer: Any, context: Any, *rest: Any, **named: Any) -> Any:
        def own() -> Any:
            return _OWN_CROSS_BIAS(layer, context, *rest, **named)

        if type(layer) is not transformer_layers.EncDecAttention:
            self.why_plain[_scope()] = f"{type(layer).__name__} layers"
            return own()
        reason = _first({"a relative bias between the stacks": layer.relative_attention_type})
        segments = _tensor(context.sequence_id), _tensor(context.encoder_sequence_id)
        return _Bias(own, reason, *(segments if all(segments) else (None, None)))

    def attention(self, *arguments: Any, **named: Any) -> Any:
        bound = inspect.signature(_OWN_ATTENTION).bind(*arguments, **named)
        bound.apply_defaults()
        given = bound.arguments
        bias, q = given["bias"], given["q"]
        if not isinstance(bias, _Bias):
            self.why_plain.setdefault(_scope(), "layers of your own")
            return _OWN_ATTENTION(**given)
        if unsupported_reason := bias.unsupported_reason or _unsupported_reason(
            given, bias, self._rows
        ):
            self.why_plain[_scope()] = unsupported_reason
            return _OWN_ATTENTION(**given | {"bias": bias.as_mesh_tf_builds_it()})
        size, dtype = given["key_dim"].size, q.dtype.name
        reasons = {f"heads of size {size}": size not in FUSED_HEAD_SIZES}
        why_plain = self.why_plain[_scope()] = _first(reasons | {dtype: dtype not in FUSED_DTYPES})
        fused = self._fused and not why_plain
        operation = Attention(_operands(given, bias), bias.causal, fused, self._for_training)
        return operation.results["out"]


def _unsupported_reason(given: dict[str, Any], bias: _Bias, rows: list[str]) -> str | None:
    q, k, v = given["q"], given["k"], given["v"]
    names = [x.shape.dimension_names for x in (q, k, v)]
    segments = [x.shape.dims[:-1] for x in (bias.q_segments, bias.k_segments) if x]
    is_usual = names == [rows + _QUERY_DIMS, rows + _KEY_DIMS, rows + _KEY_DIMS]
    is_usual &= all(dims == q.shape.dims[:-3] for dims in segments)
    reasons = {
        "ensembles, one head, or heads that share keys": not is_usual,
        "an extra logit": given["extra_logit"] is not None,
        "a z-loss on the scores": given["z_loss_coeff"] is not None,
        "dropout that differs between queries": given["dropout_rate"]
        and given["dropout_broadcast_dims"] != [given["context"].length_dim],
    }
    return _first(reasons)


def _operands(given: dict[str, Any], bias: _Bias) -> Tensors:
    q, k = given["q"], given["k"]
    *rows, memory, heads, _ = k.shape.dims
    operands = {
        "q": q,
        "k": k,
        "v": given["v"],
        "q_segments": bias.q_segments or mtf.ones(q.mesh, q.shape.dims[:-2], tf.int32),
        "k_segments": bias.k_segments or mtf.ones(q.mesh, k.shape.dims[:-2], tf.int32),
        "bias": bias.by_offset(),
    }
    if given["dropout_rate"]:  # Mesh-TF's own draw, so that a seed gives the same run.
        ones = mtf.ones(q.mesh, [*rows, heads, memory], q.dtype)
        operands["keep"] = mtf.dropout(ones, True, 1.0 - given["dropout_rate"])
    return {name: tensor for name, tensor in operands.items() if tensor is not None}


def _first(reasons: dict[str, Any]) -> str | None:
    return next((name for name, applies in reasons.items() if applies), None)


def _tensor(value: Any) -> Any | None:
    return value if isinstance(value, mtf.Tensor) else None


def _scope() -> str:
    return str(tf1.get_variable_scope().name)
