"""A computation as a SavedModel with text in and out, in plain TensorFlow ops on one device."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import tensorflow_text

from meshrun.data.tokenizers import EOS
from meshrun.data.tokenizers.verbatim import BREAKS
from meshrun.graph.lowering.functional_mesh import run_computation
from meshrun.graph.summary import GraphSummary
from meshrun.graph.tasks.seqio_vocabulary import Served
from meshrun.libraries.compat import mtf_utils, seqio, tf


class _Verbatim:
    """The steps of `verbatim.py` in TensorFlow's ops, before and after SentencePiece."""

    def __init__(self, stand_ins: Mapping[str, str]) -> None:
        self._stand_ins = stand_ins
        self._breaks = "".join(stand_ins[one] for one in BREAKS if one in stand_ins)

    def hide(self, texts: Any) -> Any:
        for character, stand_in in self._stand_ins.items():
            texts = tf.strings.regex_replace(texts, rf"\x{{{ord(character):x}}}", stand_in)
        if self._breaks:
            texts = tf.strings.regex_replace(texts, f"([{self._breaks}]+)", r"\1 ")
        return tf.strings.regex_replace(texts, r"^[\s\pZ]+|[\s\pZ]+$", "")

    def restore(self, texts: Any) -> Any:
        if self._breaks:
            texts = tf.strings.regex_replace(texts, f"([{self._breaks}]) ", r"\1")
        for character, stand_in in self._stand_ins.items():
            texts = tf.strings.regex_replace(texts, stand_in, character.replace("\\", "\\\\"))
        return texts


class _Tokenizer(tf.Module):
    """Holds a SentencePiece model as a resource, which a SavedModel must own."""

    def __init__(self, served: Served) -> None:
        super().__init__()
        self._vocabulary = vocabulary = served.vocabulary
        self._verbatim = None if served.stand_ins is None else _Verbatim(served.stand_ins)
        self.pieces = None
        if isinstance(vocabulary, seqio.SentencePieceVocabulary):
            self.pieces = tensorflow_text.SentencepieceTokenizer(vocabulary.sp_model)

    def encode(self, texts: Any, length: int, add_eos: bool) -> Any:
        texts = self._verbatim.hide(texts) if self._verbatim else tf.strings.strip(texts)
        if self.pieces:
            ids = self.pieces.tokenize(texts)
        else:
            ragged = tf.RaggedTensorSpec([None], tf.int32, ragged_rank=0)
            encode = self._vocabulary.encode_tf
            ids = tf.map_fn(
                lambda text: tf.cast(encode(text), tf.int32), texts, fn_output_signature=ragged
            )
        eos = tf.ones([tf.size(texts), int(add_eos)], tf.int32)
        return tf.concat([ids[:, : length - add_eos], eos], axis=1).to_tensor(shape=[None, length])

    def decode(self, ids: Any) -> Any:
        ids = mtf_utils.clean_decodes(ids, eos_id=1, pad_id=0, length_axis=-1)
        if not self.pieces:
            return tf.map_fn(self._vocabulary.decode_tf, ids, fn_output_signature=tf.string)
        known = tf.where(ids < self._vocabulary.vocab_size, ids, self._vocabulary.unk_id)
        texts = self.pieces.detokenize(known)
        return self._verbatim.restore(texts) if self._verbatim else texts


def save(
    path: str,
    summary: GraphSummary,
    weights: Mapping[str, np.ndarray],
    vocabularies: Mapping[str, Served],
    add_eos: bool,
    cuts: Collection[str],
) -> None:
    """Writes the SavedModel. Its signature takes any number of texts, and runs them in batches."""
    specs = summary.computation.inputs
    rows = next(iter(specs.values())).shape[0]
    output, output_spec = next(iter(summary.outputs.items()))
    root = tf.Module()
    root.weights = {name: tf.Variable(value, trainable=False) for name, value in weights.items()}
    root.tokenizers = {name: _Tokenizer(vocabulary) for name, vocabulary in vocabularies.items()}

    def one_batch(features: dict[str, Any]) -> Any:
        values = {name: variable.read_value() for name, variable in root.weights.items()}
        # Random counters give new samples at each call.
        counters = tf.random.uniform([3], maxval=2**31 - 1, dtype=tf.int32)
        outputs, _ = run_computation(
            summary.computation,
            values,
            features,
            counters,
            gather_embeddings=True,
            mark_layouts=False,
            for_cpu=False,  # Those forms have ops that only XLA runs.
        )
        return outputs[output]

    def encode(feature: str, texts: Any) -> Any:
        """Returns rows of ids. Too long a text fails the call, unless the feature may be cut."""
        length = specs[feature].shape[1]
        if feature in cuts:
            return root.tokenizers[feature].encode(texts, length, add_eos)
        ids = root.tokenizers[feature].encode(texts, length + 1, add_eos)
        message = (
            f"One of the {feature} has more than {length} tokens. Export again with "
            f"--{feature[:-1]}_sequence_length, to which longer ones are then cut."
        )
        with tf.control_dependencies([tf.Assert(tf.reduce_all(ids[:, -1] == 0), [message])]):
            return tf.identity(ids[:, :length])

    def serve(**texts: Any) -> dict[str, Any]:
        ids = {name: encode(name, texts[name]) for name in specs}
        count = tf.size(next(iter(texts.values())))
        # The last batch is filled up with the last text.
        filled = tf.minimum(tf.range(count + -count % rows), count - 1)
        batches = {
            n: tf.reshape(tf.gather(ids[n], filled), [-1, *s.shape]) for n, s in specs.items()
        }
        signature = tf.TensorSpec(output_spec.shape, output_spec.dtype)
        results = tf.map_fn(
            one_batch, batches, fn_output_signature=signature, parallel_iterations=1
        )
        results = tf.reshape(results, [-1, *output_spec.shape[1:]])[:count]
        if output == "scores":
            return {"scores": results, "targets": root.tokenizers["targets"].decode(ids["targets"])}
        return {
            "inputs": root.tokenizers["inputs"].decode(ids["inputs"]),
            "outputs": root.tokenizers["targets"].decode(results),
            # It is false where a limit that nobody chose was reached.
            **({} if "outputs" in cuts else {"ended": tf.reduce_any(results == EOS, axis=-1)}),
        }

    arguments = {name: tf.TensorSpec([None], tf.string, name) for name in specs}
    signature = tf.function(serve, autograph=False).get_concrete_function(**arguments)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, path, {"serving_default": signature}, options)
