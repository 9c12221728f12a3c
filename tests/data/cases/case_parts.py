"""What a user might bring: a task without inputs, and a layer of their own."""

import gin
import mesh_tensorflow as mtf
import seqio
import tensorflow.compat.v1 as tf
import toy_task
from mesh_tensorflow.transformer import transformer

seqio.TaskRegistry.add(
    "toy_lm",
    source=seqio.TextLineDataSource(
        {split: str(toy_task.HERE / f"{split}.tsv") for split in ("train", "validation")}
    ),
    preprocessors=[
        seqio.map_over_dataset(lambda line: {"targets": line}),
        seqio.preprocessors.tokenize,
        seqio.preprocessors.append_eos_after_trim,
    ],
    output_features={"targets": seqio.Feature(toy_task.VOCABULARY)},
)


@gin.configurable
class GatedShift(transformer.TransformerLayer):
    """Mixes in the previous position, through a raw TensorFlow function with no mtf gradient."""

    def __init__(self, gain=1.0):
        self.gain = gain

    def call(self, context, x):
        gate = mtf.get_variable(
            context.mesh,
            "gate",
            mtf.Shape([context.model.model_dim]),
            initializer=tf.random_normal_initializer(),
            dtype=context.variable_dtype,
        )
        previous = mtf.shift(x, offset=1, dim=context.length_dim, wrap=False)
        return mtf.cwise(tf.math.softsign, [previous * gate]) * self.gain
