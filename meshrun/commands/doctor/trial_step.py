"""For `meshrun doctor --run`: a training step of a tiny Transformer block, in jax alone.

Each device takes its own rows, and their gradients are summed over all devices of all hosts. The
result on every device must be what one CPU gets from the whole batch.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Weights = dict[str, Any]
_AXIS = "batch"
_VOCABULARY, _WIDTH, _LENGTH, _ROWS_PER_DEVICE = 64, 32, 16, 4
_LEARNING_RATE = 0.5
_TOLERANCE = 0.01  # As a share of the largest value. Rounding stays far below it.


@dataclasses.dataclass(frozen=True)
class Outcome:
    device: Any
    loss: float  # On the device's own rows.
    error: float  # Of its loss or its new weights, whichever is further from the CPU's.

    @property
    def is_right(self) -> bool:
        return self.error <= _TOLERANCE  # False for NaN.


def take(devices: Sequence[Any]) -> list[Outcome]:
    """Takes the step on all hosts together, and returns the outcomes of this host's devices."""
    random = np.random.default_rng(0)
    weights = _initial_weights(random)
    tokens = random.integers(_VOCABULARY, size=(len(devices), _ROWS_PER_DEVICE, _LENGTH), dtype="i")
    mesh = jax.sharding.Mesh(np.array(devices), (_AXIS,))

    def put(array: np.ndarray, *axes: str) -> jax.Array:
        sharding = jax.sharding.NamedSharding(mesh, jax.P(*axes))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    specs: dict[str, Any] = {"in_specs": (jax.P(), jax.P(_AXIS)), "out_specs": jax.P(_AXIS)}
    step = jax.jit(jax.shard_map(_step_on_device, mesh=mesh, check_vma=False, **specs))
    with jax.default_matmul_precision("highest"):  # Accelerators would round the operands.
        losses, changes = step(jax.tree.map(put, weights), put(tokens, _AXIS))
        on_cpu = jax.device_put((weights, tokens), jax.local_devices(backend="cpu")[0])
        right_losses, right_change = jax.device_get(jax.jit(_step_on_whole_batch)(*on_cpu))
    change_on = {shard.device: np.asarray(shard.data) for shard in changes.addressable_shards}
    outcomes = []
    for shard in losses.addressable_shards:
        loss = np.asarray(shard.data)
        loss_error = _error(loss, right_losses[shard.index])
        error = np.maximum(loss_error, _error(change_on[shard.device], right_change))
        outcomes.append(Outcome(shard.device, loss.item(), float(error)))
    return outcomes


def _error(found: np.ndarray, right: np.ndarray) -> float:
    return float(np.abs(found - right).max() / np.abs(right).max())


def _initial_weights(random: np.random.Generator) -> Weights:
    names = ("query", "key", "value", "wi", "wo")
    shapes = {"embedding": (_VOCABULARY, _WIDTH)} | dict.fromkeys(names, (_WIDTH, _WIDTH))
    return {
        name: random.standard_normal(shape, "f") / _WIDTH**0.5 for name, shape in shapes.items()
    }


def _loss(weights: Weights, tokens: jax.Array) -> jax.Array:
    """Returns the loss of predicting each row backwards."""
    x = weights["embedding"][tokens]
    scores = (x @ weights["query"]) @ (x @ weights["key"]).mT
    x += jax.nn.softmax(scores) @ (x @ weights["value"])
    x += jax.nn.gelu(x @ weights["wi"]) @ weights["wo"]
    log_probabilities = jax.nn.log_softmax(x @ weights["embedding"].T)
    return -jnp.take_along_axis(log_probabilities, tokens[..., ::-1, None], -1).mean()


def _change(weights: Weights, gradients: Weights) -> jax.Array:
    """Returns what a step of gradient descent does to the weights, as one vector."""
    updated = {name: weights[name] - _LEARNING_RATE * gradients[name] for name in weights}
    return jnp.concatenate([(updated[name] - weights[name]).ravel() for name in sorted(weights)])


def _step_on_device(weights: Weights, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    loss, gradients = jax.value_and_grad(_loss)(weights, tokens)
    return loss[None], _change(weights, jax.lax.pmean(gradients, _AXIS))[None]


def _step_on_whole_batch(weights: Weights, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    losses = jax.vmap(_loss, (None, 0))(weights, tokens)
    return losses, _change(weights, jax.grad(_loss)(weights, tokens))
