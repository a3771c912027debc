"""Padding, patches, windows and upsampling of feature maps."""

import jax
import jax.numpy as jnp


def pad_to_multiple(x: jax.Array, multiple: int, value: jax.Array | None = None) -> jax.Array:
    """Pad `x` [batch, h, w, c] at the bottom and the right to multiples of `multiple`, with `value` [c] or zeros."""
    _, height, width, _ = x.shape
    padding = [(0, 0), (0, -height % multiple), (0, -width % multiple), (0, 0)]
    if value is None or not (height % multiple or width % multiple):
        return jnp.pad(x, padding)
    is_valid = jnp.pad(jnp.ones((1, height, width, 1), bool), padding)
    return jnp.where(is_valid, jnp.pad(x, padding), value.astype(x.dtype))


def split_patches(x: jax.Array, size: int) -> jax.Array:
    """Split `x` [batch, h, w, c] into [batch, h / size, w / size, size, size, c], after padding it with zeros."""
    x = pad_to_multiple(x, size)
    batch_size, height, width, channel_count = x.shape
    return x.reshape(batch_size, height // size, size, width // size, size, channel_count).swapaxes(2, 3)


def partition_windows(x: jax.Array, window: int, padding_value: jax.Array | None = None) -> jax.Array:
    """Split `x` [batch, h, w, c] into [batch, windows, window², c], padding with `padding_value` [c] or with zeros."""
    patches = split_patches(pad_to_multiple(x, window, padding_value), window)
    return patches.reshape(len(x), -1, window**2, x.shape[-1])


def merge_windows(windows: jax.Array, window: int, height: int, width: int) -> jax.Array:
    """Merge `windows` [batch, windows, window², c] into [batch, height, width, c], removing the padding."""
    batch_size, channel_count = len(windows), windows.shape[-1]
    row_count, column_count = -(-height // window), -(-width // window)
    x = windows.reshape(batch_size, row_count, column_count, window, window, channel_count).swapaxes(2, 3)
    return x.reshape(batch_size, row_count * window, column_count * window, channel_count)[:, :height, :width]


def upsample_2x(x: jax.Array, height: int, width: int) -> jax.Array:
    """Double the resolution of `x` [batch, h, w, c] by repetition, and crop the result to [batch, height, width, c]."""
    return x.repeat(2, axis=1).repeat(2, axis=2)[:, :height, :width]
