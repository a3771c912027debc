"""One stack of pre-norm transformer blocks, with an image stem and a text stem."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from ...layers.activations import gelu
from ...layers.attention import Attention
from ...layers.linear import Conv, Linear
from ...layers.normalization import LayerNorm
from ...layers.transforms import apply_remat, call_traced_once
from ..base import PixelNormalization
from .config import TextTransformerConfig, TransformerConfig, VitConfig
from .interpolation import resize_bicubic

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": gelu,
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "gelu_pytorch_tanh": functools.partial(nn.gelu, approximate=True),
}
EMBEDDING_INIT = nn.initializers.normal(0.02)


class FeedForward(nn.Module):
    """The MLP of a block: [..., width] -> [..., width]."""

    config: TransformerConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = Linear(self.config.mlp_width, name="fc1")(x)
        return Linear(self.config.width, name="fc2")(ACTIVATIONS[self.config.activation](hidden))


class Block(nn.Module):
    """Self-attention and an MLP, each after a layer norm: [batch, length, width] -> the same shape."""

    config: TransformerConfig
    last_token_only: bool = False  # output [batch, 1, width]; `bias` must then be the same for every query

    @nn.compact
    def __call__(self, x: jax.Array, bias: jax.Array | float = 0.0) -> jax.Array:
        config = self.config
        attention = Attention(config.width, config.heads, name="attention")
        queries = LayerNorm(config.epsilon, name="norm1")(x)
        key_values = attention.project_key_values(queries)
        if self.last_token_only:
            x, queries = x[:, -1:], queries[:, -1:]
        x = x + self._scale_update(attention(queries, key_values, bias), "layer_scale1")
        update = FeedForward(config, name="mlp")(LayerNorm(config.epsilon, name="norm2")(x))
        return x + self._scale_update(update, "layer_scale2")

    @nn.nowrap
    def _scale_update(self, update: jax.Array, name: str) -> jax.Array:
        if not self.config.layer_scale:
            return update
        return update * self.param(name, nn.initializers.ones, (self.config.width,))


class Transformer(nn.Module):
    """The blocks and the final layer norm: [batch, length, width] -> float32 of the same shape."""

    config: TransformerConfig
    last_token_only: bool = False  # output [batch, 1, width], which spares most of the last block
    remat: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, bias: jax.Array | float = 0.0) -> jax.Array:
        block_type = apply_remat(Block, self.remat)
        for index in range(self.config.layers):
            block = block_type(self.config, self.last_token_only and index == self.config.layers - 1, parent=None)
            x = call_traced_once(self, block, f"layer{index}", x, bias)
        return LayerNorm(self.config.epsilon, name="norm")(x)


class Vit(nn.Module):
    """Encode uint8 images [batch, h, w, 3] as tokens [batch, tokens, width].

    The patches are in row-major order, after the class token if there is one.
    """

    config: VitConfig
    remat: bool = False

    def __call__(self, pixels: jax.Array) -> jax.Array:
        return self.encode_normalized(PixelNormalization(self.config.pixel_mean, self.config.pixel_std).apply(pixels))

    @nn.compact
    def encode_normalized(self, pixels: jax.Array) -> jax.Array:
        """Encode `pixels` [batch, h, w, 3] that are already normalized."""
        config, patch_size = self.config, self.config.patch_size
        embed = Conv(config.width, patch_size, patch_size, 0, use_bias=not config.clip_stem, name="patch_embedding")
        patches = embed(pixels)
        x = patches.reshape(len(pixels), -1, config.width).astype(jnp.float32)
        if config.prefix_length:
            class_token = self.param("class_token", EMBEDDING_INIT, (config.width,))
            x = jnp.concatenate([jnp.broadcast_to(class_token, (len(x), 1, config.width)), x], axis=1)
        x += self._embed_positions(*patches.shape[1:3])
        if config.clip_stem:
            x = LayerNorm(config.epsilon, name="stem_norm")(x)
        return Transformer(config, remat=self.remat, name="transformer")(x)

    @nn.nowrap
    def _embed_positions(self, row_count: int, column_count: int) -> jax.Array:
        """Return the position embeddings [tokens, width], which are interpolated for a grid of another size."""
        config, side = self.config, self.config.grid_size
        table = self.param("position_embedding", EMBEDDING_INIT, (config.prefix_length + side**2, config.width))
        if row_count == column_count == side:
            return table
        grid = resize_bicubic(table[config.prefix_length :].reshape(side, side, -1), row_count, column_count)
        return jnp.concatenate([table[: config.prefix_length], grid.reshape(-1, config.width)])


class TextTransformer(nn.Module):
    """Encode token embeddings [batch, length, width] at int32 `positions` [batch, length].

    The caller looks the embeddings up on the host, so the vocabulary's table never has to be loaded. `bias` is added
    to the attention logits, and broadcasts to [batch, heads, length, length].
    """

    config: TextTransformerConfig
    last_token_only: bool = False
    remat: bool = False

    @nn.compact
    def __call__(self, embeddings: jax.Array, positions: jax.Array, bias: jax.Array | float) -> jax.Array:
        table = self.param("position_embedding", EMBEDDING_INIT, (self.config.max_tokens, self.config.width))
        transformer = Transformer(self.config, self.last_token_only, self.remat, name="transformer")
        return transformer(embeddings + jnp.asarray(table)[positions], bias)
