"""Multi-scale deformable attention, and the post-norm layers of Deformable DETR (Zhu et al., 2021).

The features of all pyramid levels are flattened and concatenated to one sequence of length s.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ..ops.sampling import sample_levels
from .attention import Attention
from .dropout import apply_dropout
from .linear import Linear
from .normalization import LayerNorm

LevelShapes = tuple[tuple[int, int], ...]  # the height and the width of each level
XAVIER_INIT = nn.initializers.xavier_uniform(in_axis=1, out_axis=0)


class DeformableSpec(NamedTuple):
    """The hyperparameters of a deformable layer."""

    heads: int
    points: int  # the number of sampling points for each head and level
    mlp_width: int
    level_shapes: LevelShapes
    # The shape, at each level's stride, of the frame that locations are fractions of. The maps are its top-left part.
    frame_shapes: LevelShapes
    dropout: float = 0.0


def split_levels(features: jax.Array, level_shapes: LevelShapes) -> list[jax.Array]:
    """Split `features` [batch, s, c] into one map [batch, h, w, c] for each of `level_shapes`."""
    level_ends = np.cumsum([height * width for height, width in level_shapes])
    levels = jnp.split(features, level_ends[:-1], axis=1)
    return [level.reshape(len(features), *shape, -1) for level, shape in zip(levels, level_shapes, strict=True)]


def join_levels(levels: list[jax.Array]) -> jax.Array:
    """Flatten the `levels`, each [batch, h, w, c], and concatenate them to [batch, s, c]."""
    return jnp.concatenate([level.reshape(len(level), -1, level.shape[-1]) for level in levels], axis=1)


class DeformableAttention(nn.Module):
    """Each query reads a few bilinear samples of every level, at offsets and with weights that it predicts."""

    spec: DeformableSpec

    @nn.compact
    def __call__(
        self, queries: jax.Array, references: jax.Array, features: jax.Array, valid_mask: jax.Array
    ) -> jax.Array:
        """Return what each query reads, as [batch, n, width].

        Args:
            queries: [batch, n, width].
            references: In fractions of the frame. Either points [batch, n, 2], for which the offsets are in units of
                a level's stride, or cxcywh boxes [batch, n, 4], to whose size the offsets are scaled.
            features: [batch, s, width].
            valid_mask: bool [batch, s], false at padding.
        """
        spec, width, zeros = self.spec, queries.shape[-1], nn.initializers.zeros
        sample_count = spec.heads * len(spec.level_shapes) * spec.points

        def split_heads(x: jax.Array) -> jax.Array:
            return x.reshape(*x.shape[:2], spec.heads, -1)

        offset_head = Linear(2 * sample_count, kernel_init=zeros, bias_init=self._init_offset_bias, name="offset_head")
        offsets = split_heads(offset_head(queries))  # x and y alternate
        logits = Linear(sample_count, kernel_init=zeros, name="weights")(queries).astype(jnp.float32)
        values = jnp.where(valid_mask[..., None], Linear(width, kernel_init=XAVIER_INIT, name="value")(features), 0)

        references, coordinates = references[:, :, None, None], []
        for axis, frame_size in enumerate(np.repeat(np.float32(spec.frame_shapes), spec.points, axis=0).T[::-1]):
            scale = 1 if references.shape[-1] == 2 else references[..., 2 + axis] * frame_size / (2 * spec.points)
            coordinates.append(references[..., axis] * frame_size - 0.5 + offsets[..., axis::2] * scale)
        x, y = coordinates
        attended = sample_levels(split_heads(values), spec.level_shapes, x, y, nn.softmax(split_heads(logits)))
        return Linear(width, kernel_init=XAVIER_INIT, name="out")(attended.reshape(queries.shape))

    @nn.nowrap
    def _init_offset_bias(self, *_: Any, **__: Any) -> jax.Array:
        """Give each head its own direction, with its points at distances 1, 2, 3, ... along it."""
        angles = 2 * np.pi * np.arange(self.spec.heads) / self.spec.heads
        directions = np.stack([np.cos(angles), np.sin(angles)], -1)
        directions /= np.abs(directions).max(-1, keepdims=True)
        offsets = directions[:, None, None] * np.arange(1, self.spec.points + 1)[:, None]
        return jnp.asarray(offsets.repeat(len(self.spec.level_shapes), axis=1).ravel(), jnp.float32)


class _PostNormLayer(nn.Module):
    spec: DeformableSpec

    @nn.nowrap
    def _add_and_normalize(self, x: jax.Array, update: jax.Array, name: str) -> jax.Array:
        return LayerNorm(name=f"{name}_norm")(x + apply_dropout(self, update, self.spec.dropout))

    @nn.nowrap
    def _apply_mlp(self, x: jax.Array) -> jax.Array:
        hidden = apply_dropout(self, Linear(self.spec.mlp_width, name="fc1")(x), self.spec.dropout)
        return self._add_and_normalize(x, Linear(x.shape[-1], name="fc2")(nn.relu(hidden)), "mlp")


class DeformableEncoderLayer(_PostNormLayer):
    """Deformable self-attention and an MLP."""

    @nn.compact
    def __call__(
        self, features: jax.Array, position_embeddings: jax.Array, centers: jax.Array, valid_mask: jax.Array
    ) -> jax.Array:
        """Return the updated `features`.

        Args:
            features: [batch, s, width].
            position_embeddings: [batch, s, width].
            centers: The location [batch, s, 2] of each feature, in fractions of the frame.
            valid_mask: bool [batch, s], false at padding.
        """
        attention = DeformableAttention(self.spec, name="attention")
        update = attention(features + position_embeddings, centers, features, valid_mask)
        return self._apply_mlp(self._add_and_normalize(features, update, "attention"))


class DeformableDecoderLayer(_PostNormLayer):
    """Self-attention between the queries, deformable cross-attention and an MLP."""

    @nn.compact
    def __call__(
        self,
        queries: jax.Array,
        position_embeddings: jax.Array,
        boxes: jax.Array,
        self_attention_bias: jax.Array,
        features: jax.Array,
        valid_mask: jax.Array,
    ) -> jax.Array:
        """Return the updated `queries`.

        Args:
            queries: [batch, n, width].
            position_embeddings: [batch, n, width].
            boxes: The cxcywh reference boxes [batch, n, 4], in fractions of the frame.
            self_attention_bias: [batch, 1, n, n], which masks the queries that must not attend to each other.
            features: [batch, s, width].
            valid_mask: bool [batch, s], false at padding.
        """
        self_attention = Attention(queries.shape[-1], self.spec.heads, self.spec.dropout, name="self_attention")
        key_values = self_attention.project_key_values(queries + position_embeddings, queries)
        update = self_attention(queries + position_embeddings, key_values, self_attention_bias)
        queries = self._add_and_normalize(queries, update, "self_attention")

        cross_attention = DeformableAttention(self.spec, name="cross_attention")
        update = cross_attention(queries + position_embeddings, boxes, features, valid_mask)
        return self._apply_mlp(self._add_and_normalize(queries, update, "cross_attention"))
