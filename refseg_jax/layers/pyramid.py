"""The simple feature pyramid of ViTDet (Li et al., 2022), which derives every scale from one feature map."""

from collections.abc import Sequence

import flax.linen as nn
import jax

from .linear import Conv, Linear
from .normalization import LayerNorm


class SimplePyramid(nn.Module):
    """Each level is one transposed or strided convolution whose windows do not overlap, followed by a layer norm."""

    input_stride: int
    strides: Sequence[int]  # powers of two, as `input_stride` is
    widths: Sequence[int]

    @nn.compact
    def __call__(self, x: jax.Array) -> list[jax.Array]:
        """Map `x` [batch, h, w, c] to a map [batch, h', w', width] for each stride. A coarser size is rounded up."""
        batch_size, row_count, column_count, _ = x.shape
        levels = []
        for stride, width in zip(self.strides, self.widths, strict=True):
            if stride >= self.input_stride:
                factor = stride // self.input_stride
                level = Conv(width, factor, factor, padding=0, name=f"projection{stride}")(x)
            else:
                factor = self.input_stride // stride
                blocks = Linear(factor**2 * width, name=f"projection{stride}")(x)
                blocks = blocks.reshape(batch_size, row_count, column_count, factor, factor, width)
                level = blocks.swapaxes(2, 3).reshape(batch_size, row_count * factor, column_count * factor, width)
            levels.append(LayerNorm(name=f"norm{stride}")(level))
        return levels
