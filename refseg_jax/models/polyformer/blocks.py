"""The parts that the encoder and the decoder share: position biases, and residual blocks with two layer norms each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax.nn.initializers import Initializer

from ...layers.activations import gelu
from ...layers.attention import Attention
from ...layers.dropout import apply_dropout
from ...layers.linear import Linear
from ...layers.normalization import LayerNorm
from ...ops.attention import KeyValues, split_heads
from ...ops.precision import einsum_float32
from ...ops.relative_positions import expand_offsets
from .config import MAX_POSITIONS, PolyFormerConfig

LOGIT_SCALE = 0.5**0.5  # content and position logits are summed, so each is divided by √(2 · head size)
TABLE_INIT = nn.initializers.normal(0.02)


class Memory(NamedTuple):
    """The encoder's output: the image tokens, followed by the text tokens."""

    states: jax.Array  # [batch, length, width]
    mask: jax.Array  # bool [batch, length], false at text padding
    position_embeddings: jax.Array  # [length, width]
    grid_shape: tuple[int, int]  # the rows and the columns of the image tokens

    @property
    def image_states(self) -> jax.Array:
        """The states [batch, rows · columns, width] of the image tokens."""
        return self.states[:, : self.grid_shape[0] * self.grid_shape[1]]


def make_offset_buckets(length: int, bucket_count: int) -> np.ndarray:
    """Return the indices [2 · length − 1] of the offsets (query − key) in a table of 2 · `bucket_count` − 1 rows.

    Each small offset has its own bucket. Larger offsets share buckets of logarithmically increasing size.
    """
    offsets = np.arange(1 - length, length)
    distances = np.abs(offsets)
    max_exact = bucket_count // 2
    log_distances = np.log(distances.clip(max_exact) / max_exact)
    log_buckets = max_exact + np.ceil((max_exact - 1) * log_distances / np.log((MAX_POSITIONS - 1) / max_exact))
    return bucket_count - 1 + np.sign(offsets) * np.where(distances <= max_exact, distances, log_buckets).astype(int)


def make_sequence_bias(table: jax.Array, length: int) -> jax.Array:
    """Return the attention bias [heads, length, length] of a sequence, from `table` [offset buckets, heads]."""
    return expand_offsets(table[make_offset_buckets(length, (len(table) + 1) // 2)].T)


def make_embedding_init(config: PolyFormerConfig, points: np.ndarray | None = None) -> Initializer:
    """Return the initializer of an embedding table whose last rows embed `points` [n, 2], in fractions of the image.

    With `config.smooth_embeddings`, those rows are random Fourier features of the points.
    """
    normal_init = nn.initializers.normal(0.5 if config.smooth_embeddings else 0.02)
    if points is None or not config.smooth_embeddings:
        return normal_init

    def init(key: jax.Array, shape: Any, *_: Any) -> jax.Array:
        rng = np.random.default_rng(0)  # a fixed seed, so that a point has the same features in every table
        frequencies = rng.normal(0, 3, (2, shape[1]))
        phases = rng.uniform(0, 2 * np.pi, shape[1])
        return normal_init(key, shape).at[-len(points) :].set(0.5**0.5 * np.sin(points @ frequencies + phases))

    return init  # type: ignore[return-value]


def make_drop_path_rates(config: PolyFormerConfig, layer_count: int) -> list[float]:
    """Return each layer's stochastic depth rate, which rises linearly from 0 to `config.recipe.drop_path`."""
    return np.linspace(0, config.recipe.drop_path, layer_count).tolist()


class PositionBias(nn.Module):
    """The attention logits between absolute positions, which all layers and examples share."""

    heads: int

    @nn.compact
    def __call__(self, query_embeddings: jax.Array, key_embeddings: jax.Array) -> jax.Array:
        """Map the position embeddings [q, width] and [k, width] to logits [heads, q, k]."""
        width = query_embeddings.shape[-1]
        queries = split_heads(Linear(width, name="query")(query_embeddings), self.heads)
        keys = split_heads(Linear(width, name="key")(key_embeddings), self.heads)
        return einsum_float32("hqd,hkd->hqk", queries, keys) * (LOGIT_SCALE * queries.shape[-1] ** -0.5)


class _ResidualBlock(nn.Module):
    config: PolyFormerConfig
    drop_path: float

    def _add_residual(self, x: jax.Array, update: jax.Array) -> jax.Array:
        update = apply_dropout(self, update, self.config.recipe.dropout)
        return (x + apply_dropout(self, update, self.drop_path, per_example=True)).astype(x.dtype)


class AttentionBlock(_ResidualBlock):
    """Residual attention, with a layer norm before it and another after it."""

    def setup(self) -> None:
        self.norm = LayerNorm()
        self.output_norm = LayerNorm()
        self.attention = Attention(self.config.width, self.config.heads, scale=LOGIT_SCALE, head_gains=True)

    def __call__(self, x: jax.Array, key_values: KeyValues | None, bias: jax.Array) -> jax.Array:
        """Update `x` [batch, q, width] by attending to `key_values`, or to `x` itself if they are None."""
        return self._add_residual(x, self.output_norm(self.attention(self.norm(x), key_values, bias)))

    def attend_to_self(
        self, x: jax.Array, bias: jax.Array, insert_into_cache: Callable[[KeyValues], KeyValues] | None
    ) -> tuple[jax.Array, KeyValues]:
        """Return `x` [batch, q, width] updated by self-attention, and its keys and values."""
        queries, key_values = self.attention.project_all(self.norm(x))
        visible = key_values if insert_into_cache is None else insert_into_cache(key_values)
        return self._add_residual(x, self.output_norm(self.attention.attend(queries, visible, bias))), key_values


class MlpBlock(_ResidualBlock):
    """A residual MLP, with a layer norm before each linear layer."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Update `x` [batch, length, width]."""
        hidden = gelu(Linear(self.config.mlp_width, name="fc1")(LayerNorm(name="norm")(x)))
        return self._add_residual(x, Linear(self.config.width, name="fc2")(LayerNorm(name="hidden_norm")(hidden)))
