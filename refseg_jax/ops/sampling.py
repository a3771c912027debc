"""Bilinear sampling, for deformable attention, deformable convolution and vertex refinement."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from . import cpu
from .platform import get_target_platform


def sample_bilinear(values: jax.Array, x: jax.Array, y: jax.Array, weights: jax.Array) -> jax.Array:
    """Return float32 weighted sums [batch, n, c] of bilinear samples of a feature map, which is zero outside.

    Args:
        values: The feature map [batch, h, w, c].
        x: Column coordinates [batch, n, points]. Integers are the centers of the features.
        y: Row coordinates [batch, n, points].
        weights: Float32 [batch, n, points].
    """
    batch_size, height, width, channel_count = values.shape
    flat_values = values.reshape(batch_size, -1, 1, channel_count)
    return sample_levels(flat_values, [(height, width)], x[:, :, None], y[:, :, None], weights[:, :, None])[:, :, 0]


def sample_levels(
    values: jax.Array, level_shapes: Sequence[tuple[int, int]], x: jax.Array, y: jax.Array, weights: jax.Array
) -> jax.Array:
    """Return float32 weighted sums [batch, n, heads, c] of bilinear samples of several maps, which are zero outside.

    Args:
        values: The maps, flattened and concatenated to [batch, s, heads, c]. Each head samples its own channels.
        level_shapes: The height and the width of each map.
        x: Column coordinates [batch, n, heads, levels · points], each in units of its level's features.
        y: Row coordinates of the same shape.
        weights: Float32, of the same shape.
    """
    batch_size, feature_count, head_count, channel_count = values.shape
    heights, widths = np.repeat(level_shapes, x.shape[-1] // len(level_shapes), axis=0).T
    level_starts = np.cumsum([0, *np.prod(level_shapes, 1)[:-1]]).repeat(x.shape[-1] // len(level_shapes))
    row, row_weights = _find_neighbors(y, heights)
    column, column_weights = _find_neighbors(x, widths)
    top_left = (level_starts + row * widths + column) * head_count + np.arange(head_count)[:, None]
    corner_weights = [
        weights * row_weight * column_weight for row_weight in row_weights for column_weight in column_weights
    ]

    rows = values.reshape(batch_size, feature_count * head_count, channel_count)
    offsets = 0, 1, widths, widths + 1
    corner_indices = [(top_left + offset * head_count).clip(max=rows.shape[1] - 1) for offset in offsets]

    # The sums are mapped over the batch: with its index in the indices, data parallelism would all-gather `values`.
    if get_target_platform() in ("cpu", "onnx"):  # onnxruntime would store all the gathered rows
        terms = (jnp.concatenate(corners, -1) for corners in (corner_indices, corner_weights))
        return jax.vmap(cpu.sum_weighted_rows)(rows, *terms)
    if top_left[0].size <= rows.shape[1]:  # there are too few samples to justify copying every row four times
        return jax.vmap(_sum_corners)(rows, jnp.stack(corner_indices, -1), jnp.stack(corner_weights, -1))
    corner_rows = _stack_corners(values, level_shapes).reshape(batch_size, -1, 4, channel_count)
    corner_rows = jax.lax.optimization_barrier(corner_rows)  # stores them in the dtype of `values`, not in float32
    return jax.vmap(_sum_corners)(corner_rows, top_left, jnp.stack(corner_weights, -1))


def _find_neighbors(position: jax.Array, size: np.ndarray) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Return an index in [0, `size`) and the interpolation weights of it and of the next, which are 0 outside."""
    low = jnp.floor(position)
    fraction, is_inside = position - low, (low >= 0) & (low < size)
    first_weight = jnp.where(is_inside, 1 - fraction, jnp.where(low == -1, fraction, 0))
    second_weight = jnp.where(is_inside & (low < size - 1), fraction, 0)
    return low.astype(jnp.int32).clip(0, size - 1), (first_weight, second_weight)


def _stack_corners(values: jax.Array, level_shapes: Sequence[tuple[int, int]]) -> jax.Array:
    """Return [batch, s, heads, 4, c]: each of `values` with its neighbors to the right, below, and below right.

    One gathered row then holds all four corners of a sample. A neighbor outside its map is an arbitrary feature.
    """
    levels = jnp.split(values, np.cumsum(np.prod(level_shapes, 1))[:-1], axis=1)
    corners = [
        jnp.stack([jnp.roll(level, -offset, axis=1) for offset in (0, 1, width, width + 1)], -2)
        for level, (_, width) in zip(levels, level_shapes, strict=True)
    ]
    return jnp.concatenate(corners, axis=1)


@jax.checkpoint  # the gathered rows are many times as large as the result, so the backward pass gathers them again
def _sum_corners(rows: jax.Array, indices: jax.Array, weights: jax.Array) -> jax.Array:
    """Return the sums [n, heads, c] of `rows[indices]` [n, heads, k, 4, c], weighted by `weights` [n, heads, k, 4]."""
    terms = rows.astype(jnp.float32).at[indices].get(**cpu.IN_BOUNDS) * weights[..., None]
    # With one reduction over both axes, XLA's GPU compiler may store all the terms instead of fusing the gather.
    return functools.reduce(jnp.add, jnp.unstack(terms, axis=-2)).sum(-2)
