"""Swin's shifted windows, made of pads, rolls and reshapes, since gathers are slow on a TPU."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .linear import apply_linear
from .platform import get_target_platform
from .spatial import pad_to_multiple

SHIFT_MASK_LOGIT = -100.0  # the official model's value


class ShiftedWindows(NamedTuple):
    """The windows of a feature map that is padded with zeros to a multiple of `window`, and rolled by `shift`.

    Windowed arrays are [batch, window², windows · c]. The windows are thus additional heads of one attention over
    window² tokens, and a fused attention kernel reads them without a transpose.

    The projections commute with the partitioning. A CPU is limited by arithmetic, so it does not project the padding.
    An accelerator is limited by memory traffic, so it partitions the narrowest arrays, inside neighboring kernels.
    """

    height: int
    width: int
    window: int
    shift: int

    @property
    def grid_shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns of windows."""
        return -(-self.height // self.window), -(-self.width // self.window)

    def project_and_partition(self, x: jax.Array, kernel: jax.Array, query_bias: jax.Array) -> list[jax.Array]:
        """Map `x` [batch, h, w, c] with `kernel` [3c, c] and `query_bias` [c] to windowed queries, keys and values."""
        if get_target_platform() == "cpu":
            bias = jnp.pad(query_bias, (0, 2 * len(query_bias)))
            parts = jnp.split(self._partition_feature_map(apply_linear(x, kernel, bias)), 3, axis=-1)
        else:
            windows = self._partition_feature_map(x.astype(kernel.dtype))
            parameters = zip(jnp.split(kernel, 3), (query_bias, None, None), strict=True)
            parts = [apply_linear(windows, part_kernel, bias) for part_kernel, bias in parameters]
        return [part.reshape(len(x), self.window**2, -1) for part in parts]

    def project_and_merge(self, windows: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
        """Map a windowed array with `kernel` [c, c] and `bias` [c] to a feature map [batch, h, w, c]."""
        windows = windows.reshape(*windows.shape[:2], -1, kernel.shape[1])
        if get_target_platform() == "cpu":
            return apply_linear(self._merge_windows(windows), kernel, bias)
        return self._merge_windows(apply_linear(windows, kernel, bias))

    def make_mask_bias(self) -> jax.Array:
        """Return a bias [windows, window², window²] that separates the tokens that only the roll made neighbors."""
        rows, columns = np.indices([self.window * count for count in self.grid_shape])
        region_map = 2 * (rows < self.shift) + (columns < self.shift)
        # The regions are compared on the device, because the result would be a large constant.
        regions = self._partition_feature_map(jnp.asarray(region_map, jnp.int8)[None, ..., None])[0, ..., 0].T
        return jnp.where(regions[:, :, None] == regions[:, None], 0.0, SHIFT_MASK_LOGIT)

    def _partition_feature_map(self, x: jax.Array) -> jax.Array:
        """Convert `x` [batch, h, w, c] to [batch, window², windows, c]."""
        (row_count, column_count), window = self.grid_shape, self.window
        x = jnp.roll(pad_to_multiple(x, window), (-self.shift, -self.shift), (1, 2))
        x = x.reshape(len(x), row_count, window, column_count, window, -1).transpose(0, 2, 4, 1, 3, 5)
        return x.reshape(len(x), window**2, row_count * column_count, -1)

    def _merge_windows(self, windows: jax.Array) -> jax.Array:
        """Convert `windows` [batch, window², windows, c] to [batch, h, w, c]."""
        (row_count, column_count), window = self.grid_shape, self.window
        x = windows.reshape(len(windows), window, window, row_count, column_count, -1).transpose(0, 3, 1, 4, 2, 5)
        x = x.reshape(len(x), row_count * window, column_count * window, -1)
        return jnp.roll(x, (self.shift, self.shift), (1, 2))[:, : self.height, : self.width]
