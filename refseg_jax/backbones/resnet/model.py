"""ResNet, with its batch norms frozen."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ...layers.linear import Conv
from ...layers.transforms import apply_remat
from ..vision import VisionBackbone
from .config import ResNetConfig

_HE_INIT = nn.initializers.he_normal(in_axis=1, out_axis=0)


def apply_max_pool(x: jax.Array) -> jax.Array:
    """Return the maxima of the non-negative `x` [batch, h, w, c] in 3×3 windows, with a stride of 2 and a padding of 1.

    Unlike that of `nn.max_pool`, the gradient is elementwise and needs no scatter.
    """
    x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    x = jnp.maximum(jnp.maximum(x[:, :-2:2], x[:, 1:-1:2]), x[:, 2::2])
    return jnp.maximum(jnp.maximum(x[:, :, :-2:2], x[:, :, 1:-1:2]), x[:, :, 2::2])


class ConvNorm(nn.Module):
    """A convolution and a frozen batch norm: [batch, h, w, c] -> [batch, h / stride, w / stride, features]."""

    features: int
    size: int
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = Conv(self.features, self.size, self.stride, use_bias=False, kernel_init=_HE_INIT, name="conv")(x)
        scale = self.param("fixed_scale", nn.initializers.ones, (self.features,))
        variance = self.param("fixed_var", nn.initializers.ones, (self.features,))
        bias = self.param("fixed_bias", nn.initializers.zeros, (self.features,))
        mean = self.param("fixed_mean", nn.initializers.zeros, (self.features,))
        return ((x - mean) * (scale * jax.lax.rsqrt(variance + 1e-5)) + bias).astype(x.dtype)


class Bottleneck(nn.Module):
    """A residual block: [batch, h, w, c] -> [batch, h / stride, w / stride, features]."""

    features: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = nn.relu(ConvNorm(self.features // 4, 1, name="unit0")(x))
        y = nn.relu(ConvNorm(self.features // 4, 3, self.stride, name="unit1")(y))
        y = ConvNorm(self.features, 1, name="unit2")(y)
        if self.stride > 1 or x.shape[-1] != self.features:
            x = ConvNorm(self.features, 1, name="shortcut")(x[:, :: self.stride, :: self.stride])
        return nn.relu(x + y)


class ResNet(VisionBackbone):
    """A stem of stride 4, followed by stages of bottleneck blocks."""

    config: ResNetConfig

    @nn.compact
    def __call__(self, pixels: jax.Array) -> list[jax.Array]:
        x = nn.relu(ConvNorm(self.config.stem_width, 7, 2, name="stem")(pixels))
        x = apply_max_pool(x)
        block_type = apply_remat(Bottleneck, self.remat)
        feature_maps = []
        for stage, (width, depth) in enumerate(zip(self.config.channels, self.config.depths, strict=True)):
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                x = block_type(width, stride, name=f"stage{stage}_block{index}")(x)
            feature_maps.append(x)
        return feature_maps
