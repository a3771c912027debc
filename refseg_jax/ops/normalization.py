"""Layer normalization, whose backward pass stores its input instead of its float32 intermediates."""

import jax
import jax.numpy as jnp

from .platform import is_accelerator_target


def apply_layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float) -> jax.Array:
    """Normalize the last axis of `x` [..., c], apply `scale` [c] and `bias` [c], and return float32 [..., c]."""
    normalize = _normalize_with_stored_statistics if is_accelerator_target() else _normalize_with_remat
    return normalize(x, scale, bias, epsilon)


def _normalize_rows(x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float) -> jax.Array:
    deviation = x - x.mean(-1, jnp.float32, keepdims=True)
    return deviation * (jax.lax.rsqrt((deviation**2).mean(-1, keepdims=True) + epsilon) * scale) + bias


def _run_forward_pass(
    x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    mean = x.mean(-1, jnp.float32, keepdims=True)
    if x.dtype == jnp.bfloat16:  # one pass over `x`, whose own rounding error exceeds that of the cancellation
        variance = ((x.astype(jnp.float32) ** 2).mean(-1, keepdims=True) - mean**2).clip(0)
    else:
        variance = ((x - mean) ** 2).mean(-1, keepdims=True)
    inverse_std = jax.lax.rsqrt(variance + epsilon)
    return (x - mean) * (inverse_std * scale) + bias, (x, mean, inverse_std, scale)


def _run_backward_pass(_: float, residuals: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[jax.Array, ...]:
    # Without the barrier, XLA stores the forward pass's float32 intermediates. That of `jax.checkpoint` includes the
    # cotangent, which is then stored in float32.
    x, mean, inverse_std, scale = jax.lax.optimization_barrier(residuals)
    normalized, scaled = (x - mean) * inverse_std, cotangent * scale
    x_gradient = scaled - scaled.mean(-1, keepdims=True) - normalized * (scaled * normalized).mean(-1, keepdims=True)
    row_axes = tuple(range(x.ndim - 1))
    return (x_gradient * inverse_std).astype(x.dtype), (cotangent * normalized).sum(row_axes), cotangent.sum(row_axes)


_normalize_with_remat = jax.checkpoint(_normalize_rows, static_argnums=3)
_normalize_with_stored_statistics = jax.custom_vjp(_normalize_rows, nondiff_argnums=(3,))
_normalize_with_stored_statistics.defvjp(_run_forward_pass, _run_backward_pass)
