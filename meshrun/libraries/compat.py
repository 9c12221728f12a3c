"""The only place that patches another library. Import TensorFlow, Mesh-TF and t5 from here."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import tensorflow.compat.v1 as tf1
from tensorflow.python.eager import context as eager_context
from tensorflow.python.framework import ops

from meshrun.libraries import versions
from meshrun.libraries.tensorflow_import import tf

HAS_ESTIMATOR = versions.has_estimator()

if not HAS_ESTIMATOR:
    # Estimator left TensorFlow in 2.16. Mesh-TF and gin name these parts of it at import.
    tf.estimator = tf1.estimator = types.SimpleNamespace(
        ModeKeys=types.SimpleNamespace(TRAIN="train", EVAL="eval", PREDICT="infer"),
        SessionRunHook=tf1.train.SessionRunHook,
        CheckpointSaverListener=tf1.train.CheckpointSaverListener,
    )
    for _name in ("tpu_config", "tpu_estimator"):
        sys.modules[f"tensorflow.python.tpu.{_name}"] = types.ModuleType(_name)

# Mesh-TF looks for this function where TensorFlow kept it until 2.13.
ops.register_tensor_conversion_function = tf.register_tensor_conversion_function

# t5.models imports its PyTorch model, and with it torch, which t5 does not require.
_no_torch: Any = types.ModuleType("t5.models.hf_model")
_no_torch.HfPyTorchModel = None
sys.modules.setdefault("t5.models.hf_model", _no_torch)

# Mesh-TF imports pkg_resources, which setuptools has dropped, for a function we never call.
_lend_pkg_resources = "pkg_resources" not in sys.modules
if _lend_pkg_resources:
    sys.modules["pkg_resources"] = types.ModuleType("pkg_resources")

import gin.tf
import mesh_tensorflow as mtf
import seqio
import t5.data
import t5.models
from mesh_tensorflow.transformer import attention as mtf_attention
from mesh_tensorflow.transformer import dataset as mtf_dataset
from mesh_tensorflow.transformer import learning_rate_schedules, transformer, transformer_layers
from mesh_tensorflow.transformer import utils as mtf_utils
from t5.models import mesh_transformer
from tensorflow_datasets.core.utils import gcs_utils

if _lend_pkg_resources:
    del sys.modules["pkg_resources"]

# Mesh-TF says this of every T5 each time its graph is built, and no setting is at fault.
tf.get_logger().addFilter(lambda record: "default tf glorot_uniform" not in str(record.msg))

if HAS_ESTIMATOR:  # Mesh-TF's TPU code reads the defaults of its own absl flags.
    tf1.flags.FLAGS.mark_as_parsed()

__all__ = [
    "learning_rate_schedules",
    "mesh_transformer",
    "mtf",
    "mtf_attention",
    "mtf_dataset",
    "mtf_utils",
    "seqio",
    "t5",
    "tf",
    "tf1",
    "transformer",
    "transformer_layers",
]
Patch = contextlib.AbstractContextManager[Any]  # A change that lasts for one `with` block.


def tfds_may_use_gcs(allowed: bool) -> Patch:
    """Allows or forbids TFDS's look-ups on GCS, which it makes even for data on disk."""
    return mock.patch.object(gcs_utils, "_is_gcs_disabled", not allowed)


def seqio_folders(tfds_data_dir: str | None, cache_dirs: Sequence[str]) -> Patch:
    """Sets seqio's data and cache folders for the block only. seqio keeps them for good."""
    return mock.patch.multiple(
        seqio.utils,
        _TFDS_DATA_DIR_OVERRIDE=tfds_data_dir or seqio.utils._TFDS_DATA_DIR_OVERRIDE,
        _GLOBAL_CACHE_DIRECTORIES=[*seqio.utils._GLOBAL_CACHE_DIRECTORIES, *cache_dirs],
    )


def default_vocabulary_from(replacement: Any) -> Patch:
    """Makes the gs:// vocabulary that t5's tasks have built in act as `replacement`."""
    load = seqio.SentencePieceVocabulary._model_context

    def load_instead(vocabulary: Any) -> Any:
        return load(replacement if is_default_vocabulary(vocabulary) else vocabulary)

    return mock.patch.object(seqio.SentencePieceVocabulary, "_model_context", load_instead)


def is_default_vocabulary(vocabulary: Any) -> bool:
    return getattr(vocabulary, "sentencepiece_model_file", None) == t5.data.DEFAULT_SPM_PATH


@contextlib.contextmanager
def recorded_checkpoint_loads() -> Iterator[list[tuple[str, dict[str, Any]]]]:
    """Yields a list of the loads that `model.initialize()` asks for, and performs none."""
    loads: list[tuple[str, dict[str, Any]]] = []
    with mock.patch.object(tf1.train, "init_from_checkpoint", lambda *call: loads.append(call)):
        yield loads


def counted_while_loops(iterations: list[Any]) -> Patch:
    """Keeps the counters of the enclosing loops in `iterations` while a loop body is traced.

    Mesh-TF's loops have no counter, and a stateless random draw without one repeats itself.
    """
    while_loop = tf1.while_loop

    def counted(cond: Callable[..., Any], body: Callable[..., Any], start: Any, **_: Any) -> Any:
        def counted_body(iteration: Any, state: Any) -> Any:
            iterations.append(iteration)
            try:
                return iteration + 1, tf.nest.pack_sequence_as(state, tf.nest.flatten(body(*state)))
            finally:
                iterations.pop()

        return while_loop(lambda _, state: cond(*state), counted_body, (0, start))[1]

    return mock.patch.object(tf1, "while_loop", counted)


# Mesh-TF's default schedule calls float() on the run's length, which is an input of our step.
learning_rate_schedules.float = lambda value: value if tf.is_tensor(value) else float(value)


# Mesh-TF never passes this function's `max_distance`, so gin can.
transformer_layers._relative_position_bucket = gin.external_configurable(
    transformer_layers._relative_position_bucket,
    "relative_position_bucket",
    module="meshrun",
    allowlist=["max_distance"],
)
_ids_to_embedding = transformer.VocabEmbedding.ids_to_embedding


@gin.configurable("decoder_start", module="meshrun", allowlist=["token_id"])
def _embed_with_start(table: Any, ids: Any, context: Any, token_id: int = 0) -> Any:
    """Looks `token_id` up in place of id 0, with which Mesh-TF begins every target.

    Elsewhere, id 0 is padding, which nothing reads.
    """
    if token_id:
        ids += token_id * mtf.to_int32(mtf.equal(ids, 0))
    return _ids_to_embedding(table, ids, context)


transformer.VocabEmbedding.ids_to_embedding = _embed_with_start


def shared_constants() -> Patch:
    """Makes each small constant once in a graph. They would be a third of its ops."""
    create, made = ops._create_graph_constant, {}

    def create_once(value: Any, dtype: Any, shape: Any, *rest: Any, **named: Any) -> Any:
        items = value if type(value) in (list, tuple) else [value]
        if shape is not None or not all(type(item) in (int, float) for item in items):
            return create(value, dtype, shape, *rest, **named)
        key = (tf1.get_default_graph(), repr(value), dtype)
        if key not in made:
            made[key] = create(value, dtype, shape, *rest, **named)
        return made[key]

    return mock.patch.object(ops, "_create_graph_constant", create_once)


BY_HEAD = ["heads", "memory_length", "d_kv"]


@contextlib.contextmanager
def attention_caches_by_head() -> Iterator[None]:
    """Orders the dimensions of decoding's KV caches so that each head's part is one matrix.

    Only for Mesh-TF's own attention, which goes by the dimensions' names and not by their order.
    """

    def by_head(state: Any) -> Any:
        if isinstance(state, tuple):
            return tuple(map(by_head, state))
        dims = {dim.name: dim for dim in state.shape.dims} if isinstance(state, mtf.Tensor) else {}
        if set(list(dims)[-3:]) != set(BY_HEAD):
            return state
        return mtf.transpose(state, state.shape.dims[:-3] + [dims[name] for name in BY_HEAD])

    def patch(kind: Any) -> Any:
        plain = kind.call

        def call(layer: Any, context: Any, *arguments: Any, **named: Any) -> Any:
            is_plain = type(layer).__module__ == kind.__module__ and context.mode == "first_part"
            lists = (context.new_states, context.constant_states) if is_plain else ()
            counts = list(map(len, lists))
            result = plain(layer, context, *arguments, **named)
            for states, count in zip(lists, counts, strict=True):
                states[count:] = map(by_head, states[count:])
            return result

        return mock.patch.object(kind, "call", call)

    with patch(transformer_layers.SelfAttention), patch(transformer_layers.EncDecAttention):
        yield


@contextlib.contextmanager
def attention_replaced(attention: Any) -> Iterator[None]:
    """Replaces the functions of attention that layers call by name."""

    def compute_bias(layer: Any, *arguments: Any, **named: Any) -> Any:
        return attention.self_attention_bias(layer, *arguments, **named)

    cross_bias = attention.cross_attention_bias
    with (
        mock.patch.object(mtf_attention, "attention", attention.attention),
        mock.patch.object(transformer_layers.SelfAttention, "compute_bias", compute_bias),
        mock.patch.object(transformer_layers, "enc_dec_attention_bias", cross_bias),
    ):
        yield


@contextlib.contextmanager
def arithmetic_replaced(
    compute_loss: Callable[..., Any],
    call_sublayers: Callable[..., Any],
    dense_product: Callable[..., Any],
) -> Iterator[None]:
    """Replaces other functions that layers call by name, for which gin has no settings."""
    with (
        mock.patch.object(transformer.Unitransformer, "_compute_loss", compute_loss),
        mock.patch.object(transformer.LayerStack, "_call_sublayers", call_sublayers),
        mock.patch.object(mtf.layers, "dense_product", dense_product),
    ):
        yield


@contextlib.contextmanager
def attention_layers_replaced(cached: Any) -> Iterator[None]:
    """Replaces attention in decoding. Mesh-TF's rewrites a whole KV cache for each beam."""

    def patch(kind: Any, call: Callable[..., Any]) -> Any:
        return mock.patch.object(kind, "call", lambda layer, context, x: call(layer, context, x))

    with (
        patch(transformer_layers.SelfAttention, cached.self_attention),
        patch(transformer_layers.EncDecAttention, cached.cross_attention),
    ):
        yield


def weight_products_followed_by(follow: Callable[[Any, Any, Any], Any]) -> Patch:
    """Replaces each weight product of a layer with `follow(result, activations, weights)`."""
    plain = mtf.layers.us_einsum

    def product(operands: list[Any], *arguments: Any, **named: Any) -> Any:
        result = plain(operands, *arguments, **named)
        is_plain = len(operands) == 2 and not mtf.layers.unit_scaling_convention()
        return follow(result, *operands) if is_plain else result

    return mock.patch.object(mtf.layers, "us_einsum", product)


def layer_weights_followed_by(follow: Callable[[Any], Any]) -> Patch:
    """Replaces the weights of each embedding and dense layer with `follow(weights)`."""
    plain = mtf.layers.mtf.get_variable
    return mock.patch.object(
        mtf.layers.mtf, "get_variable", lambda *given, **named: follow(plain(*given, **named))
    )


def recompute_layers(network: Any) -> None:
    """Sets `LayerStack.recompute_grads` for one model. A gin binding would be saved for good."""
    if hasattr(network, "layer_stack"):
        network.layer_stack._recompute_grads = True
    for part in ("student", "encoder", "decoder"):
        if hasattr(network, part):
            recompute_layers(getattr(network, part))


def estimators_with(hooks: list[Any], session: Any) -> Patch:
    """Adds hooks and a session config to the TPUEstimator that `utils.run` builds itself."""
    plain = mtf_utils.tpu_estimator.TPUEstimator

    def build(config: Any, **arguments: Any) -> Any:
        if session is not None:
            config = config.replace(session_config=session)
        estimator = plain(config=config, **arguments)
        for name in ("train", "predict", "evaluate"):
            setattr(estimator, name, with_hooks(getattr(estimator, name)))
        return estimator

    def with_hooks(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: method(
            *args, **kwargs | {"hooks": [*kwargs.get("hooks", []), *hooks]}
        )

    return mock.patch.object(mtf_utils.tpu_estimator, "TPUEstimator", build)


def gin_config_not_saved() -> Patch:
    """Stops Mesh-TF from writing its operative config over meshrun's, which holds more."""
    return mock.patch.object(
        gin.tf, "GinConfigSaverHook", lambda *_, **__: tf1.train.SessionRunHook()
    )


def estimator_saves_nothing(listeners: list[Any]) -> Patch:
    """Disables TensorFlow's saver, which cannot spare a checkpoint and rewrites the resumed one.

    `listeners` gets Mesh-TF's listeners, whose `before_save` gathers each variable's slices.
    """

    # A class, since Estimator adds a saver of its own unless it finds an instance of this name.
    class Idle(tf1.train.SessionRunHook):
        def __init__(self, *_: Any, **named: Any) -> None:
            listeners.extend(named["listeners"])

    return mock.patch.object(tf1.train, "CheckpointSaverHook", Idle)


@contextlib.contextmanager
def reads_before_writes() -> Iterator[None]:
    """Orders a step so that TensorFlow cannot update a variable before all ops have read it.

    Each variable is read once, so its update depends on that read. The step is counted after all
    updates, which have then read it for their rates.
    """
    lower, lowered, assign_add = mtf.Variable.lower, mtf.Lowering.lowered_operation, tf1.assign_add
    updates: list[Any] = []

    def read_once(variable: Any, lowering: Any) -> None:
        lower(variable, lowering)
        slices, mesh = lowering.tensors[variable.value], lowering.mesh_impl(variable)
        lowering.tensors[variable.value] = mesh.slicewise(tf.identity, slices)

    def note_update(lowering: Any, operation: Any) -> Any:
        updates.append(lowered(lowering, operation))
        return updates[-1]

    def add_after_updates(*arguments: Any, **named: Any) -> Any:
        with tf.control_dependencies(updates):
            updates.clear()
            return assign_add(*arguments, **named)

    with (
        mock.patch.object(mtf.Variable, "lower", read_once),
        mock.patch.object(mtf.Lowering, "lowered_operation", note_update),
        mock.patch.object(tf1, "assign_add", add_after_updates),
    ):
        yield


def eagerly() -> Patch:
    """Leaves the graph mode that Estimator's hooks run in. No public function does so."""
    return eager_context.eager_mode()
