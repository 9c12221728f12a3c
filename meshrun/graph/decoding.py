"""The two Mesh-TF graphs of meshrun's decoding loop: the encoder, and one token's step.

Each attention layer of the decoder has two caches, named by its place in the stack. The encoder
fills those of cross-attention or, for a language model, the start of those of self-attention.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from meshrun.graph.computation import Computation, Tensors
from meshrun.graph.model import Model, decoder_of, feature_specs
from meshrun.graph.rewrites import dense_products
from meshrun.graph.rewrites.kernel_call import KernelCall, like
from meshrun.job.spec import HIDDEN, PACKED_INPUTS
from meshrun.layout import TensorSpec
from meshrun.libraries import compat
from meshrun.libraries.compat import mtf, mtf_attention, tf, tf1, transformer, transformer_layers

_SELF, _CROSS = transformer_layers.SelfAttention, transformer_layers.EncDecAttention
_PARTS = ("keys", "values")
_MUST_BE_OFF = (  # Settings of attention layers that these graphs do not cover.
    *("num_memory_heads", "shared_kv", "attention_kwargs", "attention_func"),
    *("keep_query_heads_dims", "hyperprompt_length_encoder", "hyperprompt_length_decoder"),
)


def unsupported_reason(model: Model) -> str | None:
    """Names the part of the model that these graphs do not cover, if there is one."""
    stacks = _stacks(model)
    if any(stack.ensemble_dim for stack in stacks):
        return "ensembles"
    if transformer.get_vocab_embedding_cls().__name__ != "VocabEmbedding":
        return "this kind of embedding"
    if any(type(stack.layer_stack).__name__ != "LayerStack" for stack in stacks):
        return "this kind of layer stack"
    layers = [layer for stack in stacks for layer in stack.layer_stack.layers]
    if not any(type(layer) is (_CROSS if model.has_encoder else _SELF) for layer in layers):
        return "a decoder without attention to its input"
    return next(filter(None, map(_unsupported_part, layers)), None)


def has_absolute_positions(model: Model) -> bool:
    """Returns whether the model knows only the positions that it was trained with."""
    return any(stack.positional_embedding for stack in _stacks(model))


def _stacks(model: Model) -> list[Any]:
    network = model.build()
    network = getattr(network, "student", network)
    return [network.encoder, network.decoder] if model.has_encoder else [network]


def _unsupported_part(layer: Any) -> str | None:
    if type(layer) is transformer_layers.DenseReluDense:
        return None
    if type(layer) not in (_SELF, _CROSS):
        return f"{type(layer).__name__} layers"
    biases = (None, "bias", "bias_shared") if type(layer) is _SELF else (None,)
    unusual = ["num_heads"] if layer.num_heads == 1 else []
    unusual += ["relative_attention_type"] if layer.relative_attention_type not in biases else []
    unusual += [name for name in _MUST_BE_OFF if getattr(layer, name)]
    return f"this {type(layer).__name__}.{unusual[0]}" if unusual else None


def encoder(model: Model, rows: int, length: int, cache_dtype: str) -> Computation:
    """Builds the graph from packed rows to each token's keys and values: [token, heads, d_kv]."""

    def build(mesh: Any, features: Tensors) -> Tensors:
        ids, segments, position = (features[name] for name in PACKED_INPUTS)
        with _network(model, mesh) as (network, decoder, shared):
            if model.has_encoder:
                encoded = _encode(model, network, features, shared)
                # The decoder runs on a dummy token, for the keys and values that it records.
                start = mtf.zeros(mesh, [ids.shape.dims[0], mtf.Dimension("length", 1)], tf.int32)
                as_memory = mtf.layers.rename_length_to_memory_length
                context = _first_part(
                    *(model, decoder, start, None, shared),
                    sequence_id=1,
                    encoder_output=as_memory(encoded),
                    encoder_sequence_id=as_memory(segments),
                )
                states = [x for state in context.constant_states for x in state[:2]]
            else:
                context = _first_part(model, decoder, ids, position, shared, sequence_id=segments)
                states = context.new_states
        names = _caches(decoder, _CROSS if model.has_encoder else _SELF)
        token = mtf.Dimension("token", rows * length)
        outputs = {
            name: mtf.cast(mtf.reshape(x, [token, *x.shape.dims[2:]]), tf.as_dtype(cache_dtype))
            for name, x in zip(names, states, strict=True)
        }
        _keep_only_ancestors(mesh.graph, outputs)
        return outputs

    inputs = feature_specs(PACKED_INPUTS, (("batch", rows),), {"inputs": length})
    return Computation("encode", inputs, build)


def states(model: Model, rows: int, length: int) -> Computation:
    """Builds the graph from packed rows to the encoder's last states, without any decoder."""

    def build(mesh: Any, features: Tensors) -> Tensors:
        with _network(model, mesh) as (network, _, shared):
            return {"states": mtf.to_float(_encode(model, network, features, shared))}

    inputs = feature_specs(PACKED_INPUTS, (("batch", rows),), {"inputs": length})
    return Computation("states", inputs, build)


def _encode(model: Model, network: Any, features: Tensors, shared: Tensors) -> Any:
    ids, segments, position = (features[name] for name in PACKED_INPUTS)
    encoded, _ = network.encoder.call_simple(
        *(ids, None, False, "infer", model.variable_dtype),
        sequence_id=segments,
        position=position,
        shared_params=shared,
    )
    return encoded


def step(
    model: Model, slots: int, beams: int, lengths: Mapping[str, int], cache_dtype: str
) -> Computation:
    """Builds the graph from each beam's last token to its logits and the updated caches."""
    # A language model's input is the start of its own sequence.
    positions = lengths["targets"] + (0 if model.has_encoder else lengths["inputs"])
    own_entries = lengths.get("entries", positions * beams)

    def build(mesh: Any, features: Tensors) -> Tensors:
        ids, position = features["ids"], features["position"]
        length = mtf.Dimension("length", positions)
        attention = _CachedAttention(features)
        with _network(model, mesh) as (_, decoder, shared):
            context = transformer.Context(
                *(decoder, mesh, ids.shape.dims, length, model.variable_dtype),
                mode="incremental",
                position=position,
                shared_params=shared,
                inputs=ids,
            )
            with compat.attention_layers_replaced(attention), tf1.variable_scope(decoder.name):
                logits = decoder._call_internal(context, ids)
        outputs = {"logits": mtf.to_float(logits), **attention.written}
        if output_layer := dense_products.match(logits.operation):
            hidden, table, _ = output_layer
            outputs[f"{HIDDEN}{table.operation.name}"] = hidden
        return outputs

    batch, beam, memory = ("batch", slots), ("beam", beams), ("memory_length", own_entries)
    inputs = {
        "ids": TensorSpec((batch, beam), "int32"),
        "position": TensorSpec((batch,), "int32"),
        "input_length": TensorSpec((batch,), "int32"),
        "places": TensorSpec((batch, beam), "int32"),
        "seen": TensorSpec((batch, beam, memory), "bool"),
        "entry_positions": TensorSpec((batch, memory), "int32"),
    }
    decoder = decoder_of(model.build())
    for kind, entries in ((_SELF, own_entries), (_CROSS, lengths["inputs"])):
        for name, layer in _caches(decoder, kind).items():
            heads, size = ("heads", layer.num_heads), ("d_kv", layer.key_value_size)
            inputs[name] = TensorSpec((batch, heads, ("entries", entries), size), cache_dtype)
    return Computation("step", inputs, build)


class _CachedAttention:
    """Mesh-TF's projections and bias, around a kernel that reads the caches where they lie."""

    def __init__(self, features: Tensors) -> None:
        self._features = features
        self.written: Tensors = {}

    def self_attention(self, layer: Any, context: Any, x: Any) -> Any:
        params = layer.make_params(context)
        q, positions = params.compute_q(x), self._features["entry_positions"]
        memory = positions.shape.dims[-1]
        bias = layer.compute_bias(context, positions, x, params.query_heads_dims, q)
        bias = bias or mtf.zeros(context.mesh, [], context.activation_dtype)
        new = {"k": params.compute_k(x), "v": params.compute_v(x)}
        new |= {name: self._features[name] for name in ("places", "seen")}
        return params.compute_output(self._attend(context, q, bias, memory, new), x.shape)

    def cross_attention(self, layer: Any, context: Any, x: Any) -> Any:
        params = layer.make_params(context)
        memory = self._features[f"{context.layer_index}/keys"].shape.get_dim_by_name("entries")
        positions = mtf.range(context.mesh, memory, tf.int32)
        is_input = mtf.less(positions, self._features["input_length"])
        bias = mtf_attention.visibility_mask_to_attention_bias(is_input, context.activation_dtype)
        out = self._attend(context, params.compute_q(x), bias, memory, {})
        return params.compute_output(out, x.shape)

    def _attend(self, context: Any, q: Any, bias: Any, memory: Any, new: Tensors) -> Any:
        batch, _, heads, _ = q.shape.dims
        names = {part: f"{context.layer_index}/{part}" for part in _PARTS}
        caches = {part: self._features[name] for part, name in names.items()}
        operands = {"q": q, "bias": mtf.broadcast(bias, [batch, heads, memory]), **caches, **new}
        results = {"out": like(q)} | {part: like(caches[part]) for part in _PARTS if new}
        found = KernelCall("decoding_attention", operands, results, {}).results
        self.written |= {name: found[part] for part, name in names.items() if new}
        return found["out"]


@contextlib.contextmanager
def _network(model: Model, mesh: Any) -> Iterator[tuple[Any, Any, Tensors]]:
    """Enters the model's variable scope, and yields its network, decoder and shared weights."""
    whole = model.build()
    network = getattr(whole, "student", whole)
    with contextlib.nullcontext() if network is whole else tf1.variable_scope("student"):
        shared = network._shared_params(mesh, model.variable_dtype) if model.has_encoder else {}
        yield network, decoder_of(whole), shared


def _caches(decoder: Any, kind: type) -> dict[str, Any]:
    """Returns the layer of each cache, for one kind of attention."""
    layers = enumerate(decoder.layer_stack.layers)
    return {f"{i}/{part}": layer for i, layer in layers if type(layer) is kind for part in _PARTS}


def _first_part(
    model: Model, decoder: Any, ids: Any, position: Any, shared: Tensors, **more: Any
) -> Any:
    """Runs the decoder over whole rows, and returns the context that holds its states."""
    *batch, length = ids.shape.dims
    in_order = mtf.range(ids.mesh, length, tf.int32)
    is_absolute = position is not None and decoder.positional_embedding
    priority = None if decoder.input_full_attention else in_order
    context = transformer.Context(
        *(decoder, ids.mesh, batch, length, model.variable_dtype),
        mode="first_part",
        position=position if is_absolute else in_order,
        position_is_default=not is_absolute,
        new_states=[],
        constant_states=[],
        shared_params=shared,
        write_priority=priority,
        read_priority=priority,
        inputs=ids,
        **more,
    )
    with tf1.variable_scope(decoder.name):
        decoder._call_internal(context, ids)
    return context


def _keep_only_ancestors(graph: Any, outputs: Tensors) -> None:
    """Drops the ops that no output needs, so they are not traced, nor their weights loaded."""
    needed = {tensor.operation for tensor in outputs.values()}
    for operation in reversed(graph.operations):
        if operation in needed:
            needed.update(tensor.operation for tensor in operation.inputs)
    for operations in (graph.operations, graph.all_variables):
        operations[:] = [operation for operation in operations if operation in needed]
