"""Hiera with absolute window position embeddings (Ryali et al., 2023; Bolya et al., 2023)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ...layers.activations import gelu
from ...layers.linear import KERNEL_INIT, Linear
from ...layers.normalization import LayerNorm
from ...ops.attention import KeyValues, compute_attention, merge_heads, split_heads
from ...ops.linear import apply_linear
from ...ops.precision import einsum_float32
from ...ops.spatial import merge_windows, partition_windows, split_patches
from .config import PATCH_SIZE, PATCH_STRIDE, BlockSpec, HieraConfig


def make_bicubic_matrix(input_size: int, output_size: int) -> np.ndarray:
    """Return the matrix [output_size, input_size] of PyTorch's bicubic resize. JAX's uses another kernel."""
    coordinates = (np.arange(output_size)[:, None] + 0.5) * input_size / output_size - 0.5
    taps = np.floor(coordinates).astype(int) + np.arange(-1, 3)
    distance, a = np.abs(coordinates - taps), -0.75
    inner = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    outer = (((distance - 5) * distance + 8) * distance - 4) * a
    one_hot_taps = np.eye(input_size)[taps.clip(0, input_size - 1)]
    return np.einsum("ot,oti->oi", np.where(distance <= 1, inner, outer), one_hot_taps).astype(np.float32)


def max_pool_2x2(x: jax.Array) -> jax.Array:
    """Pool [batch, h, w, c] to [batch, h / 2, w / 2, c]."""
    top, bottom = x[:, ::2], x[:, 1::2]
    return jnp.maximum(jnp.maximum(top[:, :, ::2], top[:, :, 1::2]), jnp.maximum(bottom[:, :, ::2], bottom[:, :, 1::2]))


class PatchEmbedding(nn.Module):
    """A 7×7 convolution with stride 4, which maps [batch, h, w, 3] to [batch, h / 4, w / 4, width]."""

    width: int

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        kernel = self.param("kernel", KERNEL_INIT, (self.width, pixels.shape[-1], PATCH_SIZE, PATCH_SIZE))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        # Padded to 8×8, the kernel covers 2×2 non-overlapping patches, so the convolution is one matrix product.
        kernel = split_patches(jnp.pad(kernel.transpose(0, 2, 3, 1), [(0, 0), (1, 0), (1, 0), (0, 0)]), PATCH_STRIDE)
        padded = jnp.pad(pixels.astype(kernel.dtype), [(0, 0), (PATCH_STRIDE, 0), (PATCH_STRIDE, 0), (0, 0)])
        x = split_patches(padded, PATCH_STRIDE)
        x = x.reshape(*x.shape[:3], -1)
        x = jnp.concatenate([x[:, :-1, :-1], x[:, :-1, 1:], x[:, 1:, :-1], x[:, 1:, 1:]], -1)
        return apply_linear(x.reshape(-1, x.shape[-1]), kernel.reshape(self.width, -1)).reshape(*x.shape[:3], -1) + bias


class PositionEmbedding(nn.Module):
    """The sum [height, width, c] of an embedding resized to the feature map and one repeated in every window."""

    config: HieraConfig

    @nn.compact
    def __call__(self, height: int, width: int) -> jax.Array:
        channels, window, grid = self.config.widths[0], self.config.windows[0], self.config.position_grid
        resized = self.param("global_embedding", nn.initializers.normal(0.02), (*grid, channels))
        tiled = self.param("window_embedding", nn.initializers.normal(0.02), (window, window, channels))
        resized = einsum_float32("xj,ijc->ixc", jnp.asarray(make_bicubic_matrix(grid[1], width)), resized)
        resized = einsum_float32("yi,ixc->yxc", jnp.asarray(make_bicubic_matrix(grid[0], height)), resized)
        return resized + jnp.tile(tiled, (height // window, width // window, 1))


class MultiScaleAttention(nn.Module):
    """Window or global attention over [batch, h, w, c]. With `spec.downsample`, the output has half the resolution."""

    spec: BlockSpec

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        spec = self.spec
        queries = Linear(spec.width, name="query")(x)
        queries = max_pool_2x2(queries) if spec.downsample else queries
        batch, height, width, _ = queries.shape
        query_window = spec.window // 2 if spec.downsample else spec.window

        def to_sequences(y: jax.Array, window: int, padding_value: jax.Array | None = None) -> jax.Array:
            y = partition_windows(y, window, padding_value) if window else y.reshape(batch, -1, spec.width)
            return split_heads(y, spec.heads)

        def project_to_sequences(name: str) -> jax.Array:
            # The official model pads `x` with zeros and attends to them. Their projection equals the bias.
            layer = Linear(spec.width, name=name)
            return to_sequences(layer(x), spec.window, layer.get_variable("params", "bias"))

        key_values = KeyValues(project_to_sequences("key"), project_to_sequences("value"))
        y = merge_heads(compute_attention(to_sequences(queries, query_window), key_values, 0.0))
        y = merge_windows(y, query_window, height, width) if spec.window else y.reshape(queries.shape)
        return Linear(spec.width, name="out")(y)


class HieraBlock(nn.Module):
    """A pre-norm transformer block that maps [batch, h, w, spec.input_width] to float32 [batch, h', w', spec.width]."""

    spec: BlockSpec
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        spec = self.spec
        y = LayerNorm(self.epsilon, name="attention_norm")(x)
        if spec.downsample:
            x = max_pool_2x2(Linear(spec.width, name="shortcut")(y)).astype(jnp.float32)
        x = x + MultiScaleAttention(spec, name="attention")(y)
        y = Linear(spec.mlp_width, name="fc1")(LayerNorm(self.epsilon, name="mlp_norm")(x))
        return x + Linear(spec.width, name="fc2")(gelu(y))


class Hiera(nn.Module):
    """Map normalised pixels [batch, h, w, 3] to one float32 feature map per stage, highest resolution first.

    `h` and `w` must be multiples of the last stride and of the first window's size in pixels.
    """

    config: HieraConfig

    @nn.compact
    def __call__(self, pixels: jax.Array) -> list[jax.Array]:
        config = self.config
        x = PatchEmbedding(config.widths[0], name="patch_embedding")(pixels)
        x = x + PositionEmbedding(config, name="position_embedding")(*x.shape[1:3])
        stage_outputs = {}
        for index, spec in enumerate(config.blocks):
            x = stage_outputs[spec.stage] = HieraBlock(spec, config.epsilon, name=f"block{index}")(x)
        return list(stage_outputs.values())
