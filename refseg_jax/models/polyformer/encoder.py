"""PolyFormer's multimodal encoder."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ...layers.dropout import apply_dropout
from ...layers.linear import Linear
from ...layers.normalization import LayerNorm
from ...layers.transforms import apply_remat
from ...ops.attention import make_key_bias
from ...ops.relative_positions import expand_grid_offsets
from .blocks import (
    TABLE_INIT,
    AttentionBlock,
    Memory,
    MlpBlock,
    PositionBias,
    make_drop_path_rates,
    make_embedding_init,
    make_sequence_bias,
)
from .config import MAX_POSITIONS, PolyFormerConfig

UNUSED_IMAGE_OFFSETS = 3  # the official tables end with rows for a class token


class EncoderLayer(nn.Module):
    """Self-attention and an MLP. Relative position biases apply within the image and within the text."""

    config: PolyFormerConfig
    drop_path: float
    grid_shape: tuple[int, int]

    @nn.compact
    def __call__(self, x: jax.Array, shared_bias: jax.Array, key_mask: jax.Array) -> jax.Array:
        """Update `x` [batch, n, width], given all layers' `shared_bias` [heads, n, n] and `key_mask` [batch, n]."""
        config = self.config
        image_length = math.prod(self.grid_shape)
        text_length = x.shape[1] - image_length
        offset_count = (2 * config.image_buckets - 1) ** 2 + UNUSED_IMAGE_OFFSETS
        image_table = self.param("image_offsets", TABLE_INIT, (offset_count, config.heads))
        text_table = self.param("text_offsets", TABLE_INIT, (2 * config.token_buckets - 1, config.heads))
        image_bias = expand_grid_offsets(image_table[:-UNUSED_IMAGE_OFFSETS], *self.grid_shape)
        text_bias = make_sequence_bias(text_table, text_length)
        relative_bias = jnp.pad(image_bias, [(0, 0), (0, text_length), (0, text_length)])
        relative_bias += jnp.pad(text_bias, [(0, 0), (image_length, 0), (image_length, 0)])
        # The mask is added last, so that the biases' gradients are summed over the batch before they are stored.
        bias = shared_bias + relative_bias + make_key_bias(key_mask)
        x = AttentionBlock(config, self.drop_path, name="attention")(x, None, bias)
        return MlpBlock(config, self.drop_path, name="mlp")(x)


class Encoder(nn.Module):
    """A transformer over the concatenated image and text tokens."""

    config: PolyFormerConfig
    remat: bool = False

    @nn.compact
    def __call__(self, image_tokens: jax.Array, text_tokens: jax.Array, text_mask: jax.Array) -> Memory:
        """Encode `image_tokens` [batch, h, w, width] and `text_tokens` [batch, T, any], masked by bool [batch, T]."""
        config = self.config
        batch_size, row_count, column_count, _ = image_tokens.shape
        grid_shape = row_count, column_count
        image_positions = self._embed_image_positions(row_count, column_count)
        text_table = self.param("text_positions", make_embedding_init(config), (MAX_POSITIONS + 2, config.width))
        text_positions = text_table[: text_tokens.shape[1]]

        image_tokens = image_tokens.reshape(batch_size, -1, config.width)
        residual_dtype = image_tokens.dtype  # bfloat16 on an accelerator
        if text_tokens.shape[-1] != config.width:
            text_tokens = Linear(config.width, name="text_projection")(text_tokens)
        if config.add_positions:
            image_tokens, text_tokens = image_tokens + image_positions, text_tokens + text_positions
        text_type, image_type = self.param("types", TABLE_INIT, (2, config.width))
        image_tokens = LayerNorm(name="image_norm")(image_tokens + image_type)
        text_tokens = LayerNorm(name="text_norm")(text_tokens + text_type) * text_mask[..., None]
        x = apply_dropout(self, jnp.concatenate([image_tokens, text_tokens], 1), config.recipe.dropout)
        x = x.astype(residual_dtype)
        self.sow("intermediates", "inputs", x)

        mask = jnp.pad(text_mask, [(0, 0), (row_count * column_count, 0)], constant_values=True)
        image_positions = LayerNorm(name="image_position_norm")(image_positions)
        text_positions = LayerNorm(name="text_position_norm")(text_positions)
        positions = jnp.concatenate([image_positions, text_positions])
        bias = PositionBias(config.heads, name="position_bias")(positions, positions)
        layer_type = apply_remat(EncoderLayer, self.remat)
        for index, drop_path in enumerate(make_drop_path_rates(config, config.encoder_layers)):
            x = layer_type(config, drop_path, grid_shape, name=f"layer{index}")(x, bias, mask)
        return Memory(LayerNorm(name="norm")(x), mask, positions, grid_shape)

    @nn.nowrap
    def _embed_image_positions(self, row_count: int, column_count: int) -> jax.Array:
        """Return the embeddings [row_count · column_count, width], from a square grid after one unused table row."""
        side = self.config.image_buckets
        rows, columns = np.divmod(np.arange(side**2), side)
        centers = (np.stack([columns, rows], -1) + 0.5) / (column_count, row_count)
        init = make_embedding_init(self.config, centers)
        table = self.param("image_positions", init, (1 + side**2, self.config.width))
        return table[1 + np.flatnonzero((rows < row_count) & (columns < column_count))]
