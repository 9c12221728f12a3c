"""Takes one training step, with the bindings that several tests share."""

import jax
from support import bind

SGD = ("run.optimizer = @SgdOptimizer", "run.learning_rate_schedule = 1.0")


def one_step(run, features=None, number=0, seed=0):
    features = features or next(run.data.batches(run.job.plan.batch_size, None)).features
    return jax.device_get(run.step(run.first_state(), run.step.put_batch(features), number, seed))


LANGUAGE_MODEL = bind(
    "run.model_type = 'delimited_lm'",
    "transformer.make_layer_stack.layers = [@SelfAttention, @DenseReluDense]",
    "transformer.make_layer_stack.num_layers = 1",
    "d_kv = 16",
)
