"""Dropout and stochastic depth."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..ops.data_parallel import make_row_keys


def apply_dropout(module: nn.Module, x: jax.Array, rate: float, *, per_example: bool = False) -> jax.Array:
    """Zero a fraction `rate` of the elements of `x` [batch, ...], and scale the others to keep the mean.

    This does nothing unless `module` was applied with a "dropout" key, so no module needs a training flag.
    With `per_example`, each example is dropped or kept as a unit, which is stochastic depth.
    """
    if not rate or not module.has_rng("dropout"):
        return x
    # The barriers keep each layer's constants out of the kernels that read `x`, so that one kernel serves all layers.
    row_keys = make_row_keys(module.make_rng("dropout"), len(x))
    if per_example:
        factors = jax.lax.optimization_barrier(_sample_keep_mask(row_keys, rate, (1,) * (x.ndim - 1)) / (1 - rate))
        return (x * factors).astype(x.dtype)
    keep_mask = _sample_keep_mask(jax.lax.optimization_barrier(row_keys), rate, x.shape[1:])
    return jnp.where(keep_mask, x / (1 - rate), 0)


def _sample_keep_mask(row_keys: jax.Array, rate: float, row_shape: tuple[int, ...]) -> jax.Array:
    return jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, row_shape))(row_keys)
