"""The geometry of feature maps.

Every canvas is the top-left part of the square of `padded_size`, and locations are fractions of that square. They are
therefore the same on every canvas and at every level, even where a stride does not divide the canvas.
"""

import jax
import jax.numpy as jnp
import numpy as np


def make_grid_centers(shape: tuple[int, ...], side: int) -> np.ndarray:
    """Return the (x, y) centers [h, w, 2] of a map of `shape` (h, w), whose square has `side` features per axis."""
    rows, columns = np.indices(shape)
    return ((np.stack([columns, rows], -1) + 0.5) / side).astype(np.float32)


def make_valid_mask(shape: tuple[int, ...], side: int, valid_ratio: jax.Array) -> jax.Array:
    """Return bool [n, h, w], true where a map of `shape` overlaps an image of `valid_ratio` [n, 2]."""
    # The edges are slightly inside the features, so that rounding cannot add a row or a column.
    top_edges, left_edges = ((jnp.arange(length) + 1e-4) / side for length in shape)
    return (top_edges < valid_ratio[:, 1:])[:, :, None] & (left_edges < valid_ratio[:, :1])[:, None]
