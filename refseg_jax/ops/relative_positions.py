"""Attention biases that depend on the offset from the key to the query.

Indexing a table with every pair's offset would make the gradient a scatter, which is a serial loop on a TPU or a CPU.
"""

import jax
import jax.numpy as jnp


def expand_offsets(table: jax.Array) -> jax.Array:
    """Expand `table` [..., 2n − 1] to [..., n, n], whose element (q, k) is `table[..., n − 1 + q − k]`."""
    *leading_shape, offset_count = table.shape
    length = (offset_count + 1) // 2
    # Rows of length 2n that are read back in rows of length 2n − 1 are each displaced by one more element.
    padded = jnp.pad(table[..., ::-1], [(0, 0)] * len(leading_shape) + [(0, 1)])
    repeated = jnp.broadcast_to(padded[..., None, :], (*leading_shape, length, 2 * length))
    displaced = repeated.reshape(*leading_shape, -1)[..., : length * offset_count]
    return displaced.reshape(*leading_shape, length, offset_count)[..., length - 1 :]


def expand_grid_offsets(table: jax.Array, row_count: int, column_count: int) -> jax.Array:
    """Return the bias [heads, tokens, tokens] between the tokens of a grid of `row_count` × `column_count`.

    `table` is [(2s − 1)², heads], in row-major order of the 2D offsets, for grids of up to s tokens on each side.
    """
    offset_count = round(len(table) ** 0.5)
    center = offset_count // 2
    table = table.T.reshape(-1, offset_count, offset_count)
    table = table[:, center - row_count + 1 : center + row_count, center - column_count + 1 : center + column_count]
    by_columns = expand_offsets(table).transpose(0, 2, 3, 1)  # [heads, query column, key column, row offset]
    bias = expand_offsets(by_columns).transpose(0, 3, 1, 4, 2)
    return bias.reshape(-1, row_count * column_count, row_count * column_count)
