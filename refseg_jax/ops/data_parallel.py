"""Operations whose result must not depend on how a batch is split across devices.

The training step runs a model once for each device, on that device's rows, inside `jax.shard_map`. Outside of it,
these functions treat their argument as the whole batch.
"""

import jax
import jax.numpy as jnp


def average_over_devices(x: jax.Array) -> jax.Array:
    """Return the elementwise mean of all devices' `x`."""
    axis_names = jax.sharding.get_abstract_mesh().manual_axes
    return jax.lax.pmean(x, axis_names) if axis_names else x


def make_row_keys(key: jax.Array, row_count: int) -> jax.Array:
    """Return a random key for each of this device's `row_count` rows, from `key` and the row's index in the batch."""
    axis_names = jax.sharding.get_abstract_mesh().manual_axes
    first_row = row_count * jax.lax.axis_index(axis_names) if axis_names else 0
    return jax.vmap(jax.random.fold_in, (None, 0))(key, first_row + jnp.arange(row_count))
