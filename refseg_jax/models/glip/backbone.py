"""GLIP's image encoder: Swin and a feature pyramid."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ...backbones.swin.model import Swin
from ...layers.linear import Conv
from ...layers.normalization import LayerNorm
from ...ops.spatial import upsample_2x
from .config import GlipConfig

BGR_MEAN = np.array([103.53, 116.28, 123.675])
BGR_STD = np.array([57.375, 57.12, 58.395])


def normalize_pixels(pixels: jax.Array, size: jax.Array) -> jax.Array:
    """Convert RGB uint8 `pixels` [1, h, w, 3] to normalized BGR that is zero beyond `size`, as (height, width)."""
    valid_mask = (jnp.arange(pixels.shape[1])[:, None] < size[0]) & (jnp.arange(pixels.shape[2]) < size[1])
    return jnp.where(valid_mask[..., None], (pixels[..., ::-1] - BGR_MEAN) / BGR_STD, 0)


class Backbone(nn.Module):
    """Computes the pyramid levels P3 to P7."""

    config: GlipConfig

    @nn.compact
    def __call__(self, pixels: jax.Array, size: jax.Array) -> list[jax.Array]:
        """Map the inputs of `normalize_pixels` to a level [1, h / stride, w / stride, width] for each of `STRIDES`."""
        width = self.config.width
        feature_maps = Swin(self.config.vision, name="vision")(normalize_pixels(pixels, size))
        levels: list[jax.Array] = []
        x = None
        for stage in (3, 2, 1):
            lateral = Conv(width, 1, name=f"lateral{stage + 1}")(LayerNorm(name=f"norm{stage}")(feature_maps[stage]))
            x = lateral if x is None else lateral + upsample_2x(x, *lateral.shape[1:3])
            levels.insert(0, Conv(width, 3, name=f"smooth{stage + 1}")(x))
        levels.append(Conv(width, 3, stride=2, name="p6")(levels[-1]))
        levels.append(Conv(width, 3, stride=2, name="p7")(nn.relu(levels[-1])))
        return [level.astype(jnp.float32) for level in levels]
