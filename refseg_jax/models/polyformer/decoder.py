"""PolyFormer's decoder. The same code processes a teacher-forced sequence and, with a cache, a single step."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ...layers.dropout import apply_dropout
from ...layers.linear import Linear, Mlp
from ...layers.normalization import LayerNorm
from ...layers.transforms import apply_remat
from ...ops.attention import KeyValues, make_key_bias, make_mask_bias
from ...ops.key_value_cache import KeyValueCache, read_cache, write_cache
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
from .sequence import BOX_TOKENS, CLASS_COUNT, POINT, SEPARATOR, START

# The codebook begins with the rows of the special tokens. The coordinate grid follows, in x-major order.
START_ROW, PADDING_ROW, SEPARATOR_ROW, FIRST_GRID_ROW = 0, 1, 3, 4


def compute_codebook_rows(types: jax.Array, points: jax.Array, bins: int) -> tuple[jax.Array, jax.Array]:
    """Return the four codebook rows that embed each token and their bilinear weights, both [..., 4].

    Args:
        types: The token types [...].
        points: The coordinates [..., 2], in [0, 1].
        bins: The side of the coordinate grid.
    """
    scaled = points * (bins - 1)
    lower, upper = jnp.floor(scaled), jnp.ceil(scaled)
    is_upper = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], bool)
    corners = jnp.where(is_upper, upper[..., None, :], lower[..., None, :]).astype(jnp.int32)
    fraction = (scaled - lower)[..., None, :]
    axis_weights = jnp.where(is_upper, fraction, 1 - fraction)

    special_rows = jnp.where(types == START, START_ROW, jnp.where(types == SEPARATOR, SEPARATOR_ROW, PADDING_ROW))
    grid_rows = FIRST_GRID_ROW + bins * corners[..., 0] + corners[..., 1]
    rows = jnp.where((types == POINT)[..., None], grid_rows, special_rows[..., None])
    return rows, axis_weights[..., 0] * axis_weights[..., 1]


class DecoderContext(NamedTuple):
    """The decoder's inputs that are the same at every step."""

    memory_key_values: list[KeyValues]  # for each layer's cross-attention
    position_embeddings: jax.Array  # [length, width]
    memory_bias: jax.Array  # [batch, 1, 1, memory length], which masks text padding
    cross_bias: jax.Array  # [heads, length, memory length]
    self_biases: list[jax.Array]  # for each layer, [heads, length, length], including the causal mask


class DecoderLayer(nn.Module):
    """Causal self-attention, cross-attention and an MLP."""

    config: PolyFormerConfig
    drop_path: float

    def setup(self) -> None:
        config = self.config
        self.offsets = self.param("offsets", TABLE_INIT, (2 * config.token_buckets - 1, config.heads))
        self.self_attention = AttentionBlock(config, self.drop_path)
        self.cross_attention = AttentionBlock(config, self.drop_path)
        self.mlp = MlpBlock(config, self.drop_path)

    def __call__(
        self,
        x: jax.Array,
        memory_key_values: KeyValues,
        self_bias: jax.Array,
        cross_bias: jax.Array,
        insert_into_cache: Callable[[KeyValues], KeyValues] | None,
    ) -> tuple[jax.Array, KeyValues]:
        """Return the updated tokens `x` [batch, n, width], and their own self-attention keys and values.

        `insert_into_cache` adds the earlier tokens' keys and values to those. Without it, `x` is the whole sequence.
        """
        x, key_values = self.self_attention.attend_to_self(x, self_bias, insert_into_cache)
        x = self.cross_attention(x, memory_key_values, cross_bias)
        return self.mlp(x), key_values


class Decoder(nn.Module):
    """Predicts the type and the coordinates of each next token."""

    config: PolyFormerConfig
    remat: bool = False

    def setup(self) -> None:
        config = self.config
        grid_points = np.indices((config.bins, config.bins)).reshape(2, -1).T / (config.bins - 1)
        codebook_shape = FIRST_GRID_ROW + config.bins**2, config.width
        self.codebook = self.param("codebook", make_embedding_init(config, grid_points), codebook_shape)
        self.positions = self.param("positions", make_embedding_init(config), (MAX_POSITIONS + 2, config.width))
        self.embedding_norm = LayerNorm()
        self.position_norm = LayerNorm()
        self.self_position_bias = PositionBias(config.heads)
        self.cross_position_bias = PositionBias(config.heads)
        layer_type = apply_remat(DecoderLayer, self.remat)
        self.layers = [layer_type(config, rate) for rate in make_drop_path_rates(config, config.decoder_layers)]
        self.norm = LayerNorm()
        self.class_head = Linear(CLASS_COUNT, use_bias=False)
        self.point_head = Mlp([config.width, config.width, 2 * (config.coordinate_classes or 1)])

    def make_context(self, memory: Memory, length: int, prefix_count: int = 0) -> DecoderContext:
        """Precompute the context of a sequence of up to `length` tokens, followed by `prefix_count` boxes.

        Each of those boxes attends only to the start token and itself, as if it began a sequence of its own.
        """
        positions = np.concatenate([np.arange(length), np.tile(1 + np.arange(BOX_TOKENS), prefix_count)])
        sequence_ids = np.concatenate([np.zeros(length), 1 + np.arange(prefix_count).repeat(BOX_TOKENS)])
        is_causal = positions[:, None] >= positions
        attention_mask = is_causal & ((sequence_ids[:, None] == sequence_ids) | (positions == 0))

        embeddings = self.positions[positions]
        normalized = self.position_norm(embeddings)
        shared_bias = self.self_position_bias(normalized, normalized) + make_mask_bias(jnp.asarray(attention_mask))
        relative_biases = [make_sequence_bias(layer.offsets, int(positions.max()) + 1) for layer in self.layers]
        if prefix_count:
            relative_biases = [bias[:, positions][:, :, positions] for bias in relative_biases]
        return DecoderContext(
            memory_key_values=[
                layer.cross_attention.attention.project_key_values(memory.states) for layer in self.layers
            ],
            position_embeddings=embeddings,
            memory_bias=make_key_bias(memory.mask),
            cross_bias=self.cross_position_bias(normalized, memory.position_embeddings),
            self_biases=[shared_bias + bias for bias in relative_biases],
        )

    def __call__(
        self,
        types: jax.Array,
        points: jax.Array,
        context: DecoderContext,
        cache: KeyValueCache | None = None,
        step: jax.Array | int = 0,
    ) -> tuple[jax.Array, jax.Array, KeyValueCache | None]:
        """Return the next tokens' type logits [batch, n, 3] and points [batch, n, 2], and the updated cache.

        The arguments are those of `compute_states`.
        """
        states, cache = self.compute_states(types, points, context, cache, step)
        logits, next_points = self.apply_heads(states)
        if class_count := self.config.coordinate_classes:
            next_points = (next_points.argmax(-1) + 0.5) / class_count
        return logits, next_points, cache

    def apply_heads(self, states: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Map `states` [batch, n, width] to type logits [batch, n, 3] and points [batch, n, 2].

        With `coordinate_classes`, the points are logits [batch, n, 2, coordinate_classes].
        """
        outputs = self.point_head(states)
        points = outputs.reshape(*outputs.shape[:2], 2, -1) if self.config.coordinate_classes else nn.sigmoid(outputs)
        return self.class_head(states), points

    def compute_states(
        self,
        types: jax.Array,
        points: jax.Array,
        context: DecoderContext,
        cache: KeyValueCache | None = None,
        step: jax.Array | int = 0,
    ) -> tuple[jax.Array, KeyValueCache | None]:
        """Return the final hidden states [batch, n, width], and the updated cache.

        Args:
            types: The input tokens' types [batch, n].
            points: Their coordinates [batch, n, 2], in [0, 1].
            context: The result of `make_context`.
            cache: The earlier tokens' keys and values, if n is 1; or None if the inputs are the complete sequence.
            step: The position of the first input token.
        """

        def slice_positions(array: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(array, step, types.shape[1], axis=-2, allow_negative_indices=False)

        rows, weights = compute_codebook_rows(types, points, self.config.bins)
        x = (self.codebook[rows] * weights[..., None]).sum(-2)
        self.sow("intermediates", "inputs", x)
        if self.config.add_positions:
            x += slice_positions(context.position_embeddings)
        x = apply_dropout(self, self.embedding_norm(x), self.config.recipe.dropout)

        cross_bias = slice_positions(context.cross_bias) + context.memory_bias
        latest = []
        for index, layer in enumerate(self.layers):
            self_bias = slice_positions(context.self_biases[index])
            insert_into_cache = None
            if cache is not None:  # `Partial` is a pytree, as the arguments of a rematerialized layer must be
                insert_into_cache = jax.tree_util.Partial(functools.partial(read_cache, cache, index, step=step))
            x, key_values = layer(x, context.memory_key_values[index], self_bias, cross_bias, insert_into_cache)
            latest.append(key_values)
        return self.norm(x), None if cache is None else write_cache(cache, latest, step)
