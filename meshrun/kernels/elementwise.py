"""RMS norm and GELU, with gradients that need only their inputs. They compute in float32."""

import math
from typing import Any

import jax
import jax.numpy as jnp

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def rms_norm(x: Any, scale: Any, epsilon: float) -> Any:
    wide = x.astype(jnp.float32)
    return (wide * _inverse_rms(wide, epsilon) * scale).astype(x.dtype)


def rms_norm_gradients(x: Any, scale: Any, d_out: Any, epsilon: float) -> tuple[Any, Any]:
    # On a CPU, a sum of products is 20 times as slow with a leading dimension of 1.
    shape = [size for size in x.shape[:-1] if size > 1] + [x.shape[-1]]
    wide, d_wide = (each.reshape(shape).astype(jnp.float32) for each in (x, d_out))
    inverse, d_unit = _inverse_rms(wide, epsilon), d_wide * scale
    along_x = jnp.mean(d_unit * wide, axis=-1, keepdims=True) * inverse**2
    d_x = inverse * (d_unit - wide * along_x)
    d_scale = jnp.sum(d_wide * wide * inverse, axis=tuple(range(wide.ndim - 1)))
    return d_x.reshape(x.shape).astype(x.dtype), d_scale.astype(scale.dtype)


def _inverse_rms(x: Any, epsilon: float) -> Any:
    return jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)


def gated_gelu(x: Any, gate: Any) -> Any:
    """Computes `gelu(x) * gate`, with Mesh-TF's approximation by tanh."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + _gelus_tanh(wide)) * gate).astype(x.dtype)


def gated_gelu_gradients(x: Any, gate: Any, d_out: Any) -> tuple[Any, Any]:
    wide, d_half = x.astype(jnp.float32), 0.5 * d_out.astype(jnp.float32)
    tanh = _gelus_tanh(wide)
    inner_slope = _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * wide * wide)
    d_x = d_half * gate * (1 + tanh + wide * (1 - tanh * tanh) * inner_slope)
    return d_x.astype(x.dtype), (d_half * wide * (1 + tanh)).astype(x.dtype)


def _gelus_tanh(x: Any) -> Any:
    return jnp.tanh(_GELU_SLOPE * x * (1 + _GELU_CUBIC * x * x))
