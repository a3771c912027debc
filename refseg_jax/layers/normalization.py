"""Normalization layers, which compute in float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..ops.normalization import apply_layer_norm
from .base import Layer


class LayerNorm(Layer):
    """Normalizes the last axis of [..., c], and returns float32 of the same shape."""

    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return apply_layer_norm(x, scale, bias, self.epsilon)


class GroupNorm(nn.Module):
    """Normalizes each group of channels of [batch, h, w, c], and returns float32 of the same shape."""

    group_count: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch_size, channel_count = len(x), x.shape[-1]

        def compute_group_mean(y: jax.Array) -> jax.Array:  # over space first, where the channels stay contiguous
            means = y.mean((1, 2)).reshape(batch_size, self.group_count, -1).mean(-1)
            return jnp.repeat(means, channel_count // self.group_count, axis=1)[:, None, None]

        scale = self.param("scale", nn.initializers.ones, (channel_count,))
        bias = self.param("bias", nn.initializers.zeros, (channel_count,))
        x = x.astype(jnp.float32)
        deviation = x - compute_group_mean(x)
        return deviation * (scale * jax.lax.rsqrt(compute_group_mean(deviation**2) + 1e-5)) + bias


def l2_normalize(vectors: jax.Array) -> jax.Array:
    """Scale `vectors` [..., c] to unit length. A zero vector stays zero, and has a finite gradient."""
    return vectors * jax.lax.rsqrt((vectors**2).sum(-1, keepdims=True) + 1e-12)
