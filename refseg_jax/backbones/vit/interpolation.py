"""PyTorch's bicubic interpolation, with which the pretrained position embeddings are adapted to another input size."""

import jax
import jax.numpy as jnp
import numpy as np

CUBIC_COEFFICIENT = -0.75  # `jax.image.resize` uses -0.5


def resize_bicubic(grid: jax.Array, row_count: int, column_count: int) -> jax.Array:
    """Resize `grid` [rows, columns, c] to [row_count, column_count, c], without antialiasing."""
    row_weights = _make_weights(grid.shape[0], row_count)
    column_weights = _make_weights(grid.shape[1], column_count)
    return jnp.einsum("ri,cj,ijd->rcd", row_weights, column_weights, grid, precision="highest")


def _make_weights(input_size: int, output_size: int) -> np.ndarray:
    """Return the interpolation matrix [output_size, input_size]. Taps beyond an edge read the edge."""
    centers = (np.arange(output_size)[:, None] + 0.5) * input_size / output_size - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    distances, a = np.abs(taps - centers), CUBIC_COEFFICIENT
    inner_weights = np.polyval([a + 2, -a - 3, 0, 1], distances)
    outer_weights = np.polyval([a, -5 * a, 8 * a, -4 * a], distances)
    tap_weights = np.where(distances <= 1, inner_weights, outer_weights)
    return np.einsum("ot,oti->oi", tap_weights, np.eye(input_size)[taps.clip(0, input_size - 1)]).astype(np.float32)
