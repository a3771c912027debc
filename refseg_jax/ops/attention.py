"""Scaled dot-product attention with an additive bias."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from . import gpu
from .platform import get_target_platform
from .precision import einsum_float32

MASKED_LOGIT = -1e9  # finite, so that a query with no visible key gives no NaN
MAX_STORED_KEYS = 64  # with more keys, the backward pass recomputes the attention weights instead of storing them


class KeyValues(NamedTuple):
    """The projected keys and values of an attention layer, split into heads."""

    keys: jax.Array  # [batch, heads, length, head size]
    values: jax.Array  # [batch, heads, length, head size]


def split_heads(x: jax.Array, head_count: int) -> jax.Array:
    """Reshape `x` [..., length, width] to [..., head_count, length, width / head_count]."""
    return x.reshape(*x.shape[:-1], head_count, -1).swapaxes(-2, -3)


def merge_heads(x: jax.Array) -> jax.Array:
    """Reshape `x` [..., heads, length, head size] to [..., length, heads · head size]."""
    x = x.swapaxes(-2, -3)
    return x.reshape(*x.shape[:-2], -1)


def make_mask_bias(visible: jax.Array) -> jax.Array:
    """Return a bias, in the shape of the bool mask `visible`, that hides the positions where the mask is false."""
    return jnp.where(visible, 0.0, MASKED_LOGIT)


def make_key_bias(key_mask: jax.Array) -> jax.Array:
    """Return a bias [batch, 1, 1, keys] that hides the keys where bool `key_mask` [batch, keys] is false."""
    return make_mask_bias(key_mask)[:, None, None]


def compute_attention_weights(
    queries: jax.Array, keys: jax.Array, bias: jax.Array | float, scale: float = 1.0
) -> jax.Array:
    """Return float32 softmax(scale · queries·keys / √size + bias), of shape [..., q, k].

    `queries` is [..., q, size], `keys` is [..., k, size], and `bias` broadcasts to [..., q, k].
    """
    logits = einsum_float32("...qd,...kd->...qk", queries * (scale * queries.shape[-1] ** -0.5), keys)
    return jax.nn.softmax(logits + bias)


def apply_attention_weights(weights: jax.Array, values: jax.Array) -> jax.Array:
    """Return the sums [..., q, size] of `values` [..., k, size] under `weights` [..., q, k], in the values' dtype."""
    return einsum_float32("...qk,...kd->...qd", weights, values).astype(values.dtype)


def compute_attention(queries: jax.Array, source: KeyValues, bias: jax.Array | float, scale: float = 1.0) -> jax.Array:
    """Attend from `queries` [batch, ..., heads, q, size] to `source`, and return an array of the queries' shape.

    `bias` broadcasts to [batch, ..., heads, q, k].
    """

    def attend_plain(queries: jax.Array, keys: jax.Array, values: jax.Array, bias: jax.Array) -> jax.Array:
        return apply_attention_weights(compute_attention_weights(queries, keys, bias, scale), values)

    bias = jnp.asarray(bias, jnp.float32)
    if get_target_platform() == "gpu" and gpu.supports_fused_attention(queries, source.keys):
        return gpu.compute_fused_attention(queries, *source, bias, scale * queries.shape[-1] ** -0.5)
    attend = jax.checkpoint(attend_plain) if source.keys.shape[-2] > MAX_STORED_KEYS else attend_plain
    return attend(queries, *source, bias)
