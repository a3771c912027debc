"""Activation functions."""

import jax
import jax.numpy as jnp

from ..ops import gpu
from ..ops.platform import get_target_platform


def gelu(x: jax.Array) -> jax.Array:
    """Apply GELU to a linear layer's output `x` [..., c]. It is exact, except in bfloat16 on a GPU."""
    has_several_rows = x.size > x.shape[-1]  # the product of one row does not use cuBLAS
    if get_target_platform() == "gpu" and x.dtype == jnp.bfloat16 and has_several_rows:
        return gpu.apply_fused_gelu(x)
    return _apply_exact_gelu(x)


@jax.checkpoint  # so that the backward pass stores only the input
def _apply_exact_gelu(x: jax.Array) -> jax.Array:
    """Use `erf`, which is faster than the `erfc` in `jax.nn.gelu`."""
    x_float32 = x.astype(jnp.float32)
    return (0.5 * x_float32 * (1 + jax.lax.erf(x_float32 * 0.5**0.5))).astype(x.dtype)
