"""The Mesh-TF graphs that use a trained model: decoding, scoring and perplexity."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from meshrun.data.tokenizers import EOS
from meshrun.graph import decoding as own_loop
from meshrun.graph.computation import Computation, Tensors
from meshrun.graph.model import Model, feature_specs
from meshrun.graph.rewrites import rewrites
from meshrun.job import ProgramKind
from meshrun.layout.forms import MESH_TFS_OWN, Forms
from meshrun.libraries.compat import mtf, tf, transformer

PredictFn = Callable[..., Any] | None  # The original's `run.predict_fn`.


def of_kind(
    kind: ProgramKind,
    model: Model,
    rows: int,
    lengths: Mapping[str, int],
    predict_fn: PredictFn,
    forms: Forms = MESH_TFS_OWN,
) -> Computation:
    precision, dtype = model.precision, model.precision.activations
    if dtype == "float16":  # T5 overflows it, so only the operands of most products are narrowed.
        model = dataclasses.replace(
            model, precision=dataclasses.replace(precision, activations="float32")
        )
    elif dtype == "bfloat16":  # Training's weights are wider, and each step would cast them.
        model = dataclasses.replace(model, precision=dataclasses.replace(precision, weights=dtype))
    predict_fn = predict_fn if kind.uses_predict_fn else None
    match kind.name:
        case "encode":
            computation = own_loop.encoder(model, rows, lengths["inputs"], dtype)
        case "states":
            computation = own_loop.states(model, rows, lengths["inputs"])
        case "step":
            computation = own_loop.step(model, rows, kind.beams, lengths, dtype)
        case "decode":
            computation = decoding(model, rows, lengths["inputs"], kind, predict_fn)
        case "choices":
            computation = choices(model, rows, kind.features, lengths)
        case "perplexity":
            computation = perplexity(model, rows, kind.features, lengths)
        case "score":
            computation = scoring(model, rows, {n: lengths[n] for n in kind.features}, predict_fn)
        case _:
            computation = logits(model, rows, {n: lengths[n] for n in kind.features})

    def build(mesh: Any, features: Tensors) -> Tensors:
        with rewrites.faster_attention(mesh.graph, forms):
            return computation.build(mesh, features)

    return dataclasses.replace(
        computation, build=build, inference_dtype=precision.integers or dtype
    )


def decoding(
    model: Model, rows: int, input_length: int, kind: ProgramKind, predict_fn: PredictFn
) -> Computation:
    """Builds the graph of Mesh-TF's own decoding loop."""
    search, decode_length = kind.search, kind.decode_length
    assert search is not None
    sampling = {"temperature": search.temperature, "sampling_keep_top_k": search.top_k}
    beams = {"beam_size": search.beam_size}
    if not search.is_limited_by_input:
        beams |= {"decode_length_multiplier": 0, "decode_length_constant": decode_length}

    def build(_mesh: Any, features: Tensors) -> Tensors:
        network, inputs, dtype = model.build(), features["inputs"], model.variable_dtype
        if predict_fn:
            return {"outputs": predict_fn(model=network, features=features, variable_dtype=dtype)}
        if model.model_type == "aligned":
            logits, _ = network.call_simple(inputs, None, False, "infer", dtype)
            best = mtf.argmax(logits, logits.shape.dims[-1])
            return {"outputs": best * mtf.to_int32(mtf.not_equal(inputs, 0))}
        if model.is_language_model:
            padded = mtf.pad(inputs, [0, decode_length], "length")
            outputs = network.sample_autoregressive(
                padded, variable_dtype=dtype, remove_partial_sequences=True, **sampling
            )
            return {"outputs": outputs}
        outputs = network.decode(
            inputs, variable_dtype=dtype, max_decode_length=decode_length, **sampling, **beams
        )
        if kind.all_beams:  # Mesh-TF's last op picks the first beam out of its second input.
            outputs = outputs.operation.inputs[1]
        return {"outputs": outputs}

    inputs = feature_specs(["inputs"], (("batch", rows),), {"inputs": input_length})
    return Computation("decode", inputs, build)


def scoring(
    model: Model, rows: int, lengths: Mapping[str, int], predict_fn: PredictFn = None
) -> Computation:
    """Builds the graph of the log-probability of each row's targets, and of each token."""

    def build(_mesh: Any, features: Tensors) -> Tensors:
        features = model.as_one_sequence(features)
        if predict_fn:
            network, dtype = model.build(), model.variable_dtype
            return {"scores": predict_fn(model=network, features=features, variable_dtype=dtype)}
        entropy, weights = _cross_entropy(model, _logits(model, features), features["targets"])
        each = -entropy * weights
        return {"scores": mtf.reduce_sum(each, reduced_dim=weights.shape.dims[-1]), "tokens": each}

    return Computation("score", feature_specs(lengths, (("batch", rows),), lengths), build)


def choices(
    model: Model, rows: int, names: Iterable[str], lengths: Mapping[str, int]
) -> Computation:
    """Builds the graph of each token's log-probability, for several targets in one row."""

    def build(_mesh: Any, features: Tensors) -> Tensors:
        targets = features["targets"]
        predicted = _scoring_logits(
            model,
            inputs=features["inputs"],
            # Shifted along, each EOS is then the start token of the next target.
            targets=targets * mtf.to_int32(mtf.not_equal(targets, EOS)),
            decoder_sequence_id=mtf.minimum(targets, 1),
            decoder_subsequence_id=features["targets_subsegmentation"],
            decoder_position=features["targets_position"],
        )
        entropy, weights = _cross_entropy(model, predicted, targets)
        return {"scores": -entropy * weights}

    return Computation("choices", feature_specs(names, (("batch", rows),), lengths), build)


def logits(model: Model, rows: int, lengths: Mapping[str, int]) -> Computation:
    def build(_mesh: Any, features: Tensors) -> Tensors:
        return {"logits": _logits(model, model.as_one_sequence(features))}

    return Computation("logits", feature_specs(lengths, (("batch", rows),), lengths), build)


def perplexity(
    model: Model, rows: int, names: Iterable[str], lengths: Mapping[str, int]
) -> Computation:
    """Builds the graph of the batch's loss, and of each row's sums over its scored tokens."""

    def build(_mesh: Any, features: Tensors) -> Tensors:
        features = model.as_one_sequence(features)
        targets = features["targets"]
        predicted, loss = model.logits_and_loss(features, "eval")
        entropy, weights = _cross_entropy(model, predicted, targets)
        correct = mtf.equal(mtf.argmax(predicted, predicted.shape.dims[-1]), targets)
        terms = {"entropy": entropy, "correct": correct, "labels": targets, "tokens": weights}
        return {"loss": loss} | {
            name: mtf.reduce_sum(mtf.to_float(term) * weights, reduced_dim=weights.shape.dims[-1])
            for name, term in terms.items()
        }

    inputs = feature_specs(names, (("outer_batch", 1), ("batch", rows)), lengths)
    return Computation("perplexity", inputs, build)


def _logits(model: Model, features: Tensors) -> Any:
    targets = features["targets"]
    is_lm = model.is_language_model
    inputs = transformer.autoregressive_inputs(targets) if is_lm else features["inputs"]
    return _scoring_logits(model, inputs=inputs, targets=targets)


def _scoring_logits(model: Model, **tensors: Any) -> Any:
    dtype, network = model.variable_dtype, model.build()
    result = network.call_simple(compute_loss=False, mode="score", variable_dtype=dtype, **tensors)
    # StudentTeacher returns logits alone, not (logits, loss).
    return mtf.to_float(result[0] if isinstance(result, tuple) else result)


def _cross_entropy(model: Model, predicted: Any, targets: Any) -> tuple[Any, Any]:
    """Returns each token's loss, and a weight: 0 for padding, inputs and negative ids."""
    predicted = mtf.to_float(predicted)
    entropy = mtf.layers.softmax_cross_entropy_with_logits(
        predicted, targets, predicted.shape.dims[-1]
    )
    is_scored = mtf.greater(targets, 0)
    if model.model_type == "delimited_lm":
        is_target = mtf.logical_not(transformer.delimited_lm_inputs_mask(targets))
        is_scored = mtf.logical_and(is_scored, is_target)
    return entropy, mtf.cast(is_scored, tf.float32)
