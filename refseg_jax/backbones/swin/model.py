"""Swin Transformer, in the variant made for detection: any image size, and shifted windows in every stage."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ...layers.activations import gelu
from ...layers.dropout import apply_dropout
from ...layers.linear import Conv, Linear
from ...layers.normalization import LayerNorm
from ...layers.transforms import apply_remat
from ...ops.attention import KeyValues, compute_attention, merge_heads, split_heads
from ...ops.relative_positions import expand_grid_offsets
from ...ops.spatial import split_patches
from ...ops.windows import ShiftedWindows
from ..vision import VisionBackbone
from .config import SwinConfig


class WindowAttention(nn.Module):
    """Self-attention within windows that are displaced by `shift` tokens: [batch, h, w, c] -> the same shape."""

    heads: int
    window: int
    shift: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        _, height, width, channel_count = x.shape
        windows = ShiftedWindows(height, width, self.window, self.shift)
        window_count = math.prod(windows.grid_shape)
        table = self.param("offsets", nn.initializers.normal(0.02), ((2 * self.window - 1) ** 2, self.heads))
        bias = expand_grid_offsets(table, self.window, self.window)
        bias = jnp.broadcast_to(bias, (window_count, *bias.shape))
        if self.shift:
            bias += windows.make_mask_bias()[:, None]

        # The keys' bias does not change the softmax, and the values' bias passes through it unchanged. Leaving both
        # out saves two passes over the activations for their gradients.
        qkv_kernel, qkv_bias = Linear(3 * channel_count, name="qkv").get_parameters(channel_count)
        out_kernel, out_bias = Linear(channel_count, name="out").get_parameters(channel_count)
        query_bias, _, value_bias = jnp.split(qkv_bias, 3)
        out_bias = out_bias + (out_kernel * value_bias).sum(-1)

        # As in the official model, the padding is not masked.
        parts = windows.project_and_partition(x, qkv_kernel, query_bias)
        queries, keys, values = (split_heads(part, window_count * self.heads) for part in parts)
        y = merge_heads(compute_attention(queries, KeyValues(keys, values), bias.reshape(-1, *bias.shape[2:])))
        return windows.project_and_merge(y, out_kernel, out_bias)


class SwinBlock(nn.Module):
    """Window attention and an MLP, each after a layer norm: [batch, h, w, c] -> the same shape."""

    config: SwinConfig
    heads: int
    is_shifted: bool
    drop_path: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        window, channel_count = self.config.window, x.shape[-1]
        attention = WindowAttention(self.heads, window, window // 2 if self.is_shifted else 0, name="attention")
        update = attention(LayerNorm(name="attention_norm")(x))
        x += apply_dropout(self, update, self.drop_path, per_example=True)

        hidden = Linear(int(self.config.mlp_ratio * channel_count), name="fc1")(LayerNorm(name="mlp_norm")(x))
        update = Linear(channel_count, name="fc2")(gelu(hidden))
        return x + apply_dropout(self, update, self.drop_path, per_example=True)


class PatchMerging(nn.Module):
    """Merges each 2×2 patch of tokens: [batch, h, w, c] -> [batch, h / 2, w / 2, 2c]."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        patches = split_patches(x, 2).swapaxes(3, 4)  # the official weights expect each patch in column-major order
        merged = LayerNorm(name="norm")(patches.reshape(*patches.shape[:3], -1))
        return Linear(2 * x.shape[-1], use_bias=False, name="reduction")(merged)


class Swin(VisionBackbone):
    """The feature maps are not normalized, so each caller adds its own output norms."""

    config: SwinConfig

    @nn.compact
    def __call__(self, pixels: jax.Array) -> list[jax.Array]:
        config, patch_size = self.config, self.config.patch_size
        # With a zero bias, padding would stay exactly zero, where each norm multiplies the gradient by 1 / √ε.
        bias_init = nn.initializers.normal(0.1) if self.has_zero_padding else nn.initializers.zeros
        x = Conv(config.width, patch_size, patch_size, padding=0, bias_init=bias_init, name="patch_embedding")(pixels)
        x = LayerNorm(name="patch_norm")(x).astype(x.dtype)  # on an accelerator, the residual sums are rounded too

        drop_path_rates = iter(np.linspace(0, self.drop_path, sum(config.depths)).tolist())
        block_type = apply_remat(SwinBlock, self.remat)
        feature_maps = []
        for stage, (depth, head_count) in enumerate(zip(config.depths, config.heads, strict=True)):
            if stage > 0:
                x = PatchMerging(name=f"merge{stage - 1}")(x)
            for index in range(depth):
                is_shifted, drop_path = index % 2 == 1, next(drop_path_rates)
                x = block_type(config, head_count, is_shifted, drop_path, name=f"stage{stage}_block{index}")(x)
            feature_maps.append(x)
        return feature_maps
