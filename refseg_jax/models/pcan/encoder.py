"""PCAN's encoder, which fuses an image's feature pyramid with a text. Shapes count s features in all levels."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ...layers.attention import Attention
from ...layers.deformable import DeformableEncoderLayer, DeformableSpec, LevelShapes, join_levels
from ...layers.dropout import apply_dropout
from ...layers.linear import Linear
from ...layers.normalization import LayerNorm
from ...layers.transforms import apply_remat
from ...ops.attention import make_key_bias
from ..proposals.head import Proposals, Selection
from .config import PcanConfig
from .grids import make_grid_centers, make_valid_mask


class Memory(NamedTuple):
    """The encoder's output."""

    features: jax.Array  # [n, s, width]
    level_shapes: LevelShapes
    valid_mask: jax.Array  # bool [n, s], false at padding
    valid_ratio: jax.Array  # [n, 2]: the image's width and height, in fractions of the padded size
    sentence_embedding: jax.Array  # [n, width]
    proposals: Proposals | None = None  # if the model has a proposal head
    selection: Selection | None = None  # the match of those proposals with the text


def make_layer_spec(config: PcanConfig, level_shapes: LevelShapes) -> DeformableSpec:
    """Return the hyperparameters of the encoder's and the decoder's layers, for levels of `level_shapes`."""
    frame_shapes = tuple((config.padded_size // stride,) * 2 for stride in config.strides)
    dropout = config.recipe.dropout
    return DeformableSpec(config.heads, config.points, config.mlp_width, level_shapes, frame_shapes, dropout)


def compute_sine_embedding(coordinates: jax.Array, size: int) -> jax.Array:
    """Embed `coordinates` [..., k] in [0, 1] as [..., k · size]: alternating sines and cosines of falling frequency."""
    indices = np.arange(size)
    frequencies = (2 * np.pi / 10_000 ** (2 * (indices // 2) / size)).astype(np.float32)
    phases = (indices % 2 * np.pi / 2).astype(np.float32)
    return jnp.sin(coordinates[..., None] * frequencies + phases).reshape(*coordinates.shape[:-1], -1)


class Encoder(nn.Module):
    """Gates the image features with the text, and applies deformable self-attention layers."""

    config: PcanConfig
    remat: bool = False

    @nn.compact
    def __call__(
        self, levels: list[jax.Array], valid_ratio: jax.Array, text_states: jax.Array, text_mask: jax.Array
    ) -> Memory:
        """Encode n pairs of an image and a text.

        Args:
            levels: The feature pyramid, each level [n, h, w, width].
            valid_ratio: The image's width and height [n, 2], in fractions of the padded size.
            text_states: The text backbone's output [n, T, any width].
            text_mask: bool [n, T], false at padding.
        """
        config, features = self.config, join_levels(levels)
        spec = make_layer_spec(config, tuple((level.shape[1], level.shape[2]) for level in levels))
        words = LayerNorm(name="text_norm")(Linear(config.width, name="text_projection")(text_states))
        words = apply_dropout(self, words, spec.dropout)
        text_lengths = text_mask.sum(1, keepdims=True)
        sentence_embedding = jnp.where(text_mask[..., None], words, 0).sum(1) / text_lengths

        # The paper's language activation: each image feature is multiplied by its cross-attention to the words.
        word_positions = (jnp.arange(text_states.shape[1]) + 1) / text_lengths
        word_keys = words + compute_sine_embedding(word_positions[..., None], config.width)
        activation = Attention(config.width, config.heads, name="activation")
        features *= activation(features, activation.project_key_values(word_keys, words), make_key_bias(text_mask))

        grids = [(shape, side) for shape, (side, _) in zip(spec.level_shapes, spec.frame_shapes, strict=True)]
        centers = jnp.concatenate([make_grid_centers(*grid).reshape(-1, 2) for grid in grids])
        valid_mask = join_levels([make_valid_mask(*grid, valid_ratio)[..., None] for grid in grids])[..., 0]
        level_table = self.param("levels", nn.initializers.normal(1.0), (len(levels), config.width))
        level_embeddings = [
            jnp.broadcast_to(row, (height * width, config.width))
            for row, (height, width) in zip(level_table, spec.level_shapes, strict=True)
        ]
        position_embeddings = compute_sine_embedding(centers / valid_ratio[:, None], config.width // 2)
        position_embeddings += jnp.concatenate(level_embeddings)

        centers = jnp.broadcast_to(centers, (len(features), *centers.shape))
        layer_type = apply_remat(DeformableEncoderLayer, self.remat)
        for index in range(config.encoder_layers):
            features = layer_type(spec, name=f"layer{index}")(features, position_embeddings, centers, valid_mask)
        return Memory(features, spec.level_shapes, valid_mask, valid_ratio, sentence_embedding)
