"""The ranker: a small network that scores one expression's candidates against each other.

Shapes count N expressions, K candidates, T words and the width D. The constants that scale and shift the inputs
bring each near zero mean and unit variance.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ...data.loader import Arrays
from ...layers.attention import Attention
from ...layers.dropout import apply_dropout
from ...layers.linear import Linear, Mlp
from ...layers.normalization import LayerNorm
from ...ops.attention import MASKED_LOGIT, make_key_bias, make_mask_bias
from ...structures.boxes import compute_area, compute_overlap, xyxy_to_cxcywh
from .config import CascadeConfig

WORD_POSITIONS = 8  # later words share the last position's embedding, so long expressions use no untrained one


def describe_boxes(boxes: jax.Array) -> jax.Array:
    """Return the position, the size and the contact with the image's borders [..., 16] of boxes [..., 4]."""
    centres, sizes = jnp.split(xyxy_to_cxcywh(boxes), 2, axis=-1)
    log_area = jnp.log(compute_area(boxes) + 1e-4)[..., None]
    borders = jnp.exp(-50 * jnp.minimum(boxes, 1 - boxes))
    aspect = jnp.log((sizes[..., :1] + 0.01) / (sizes[..., 1:] + 0.01))
    offsets = 4 * (centres - 0.5)
    return jnp.concatenate(
        [4 * (boxes - 0.5), offsets, jnp.abs(offsets), 3 * sizes, borders, log_area / 2 + 1, aspect], -1
    )


def relate_boxes(boxes: jax.Array, others: jax.Array) -> jax.Array:
    """Return where each of `others` [..., 4] lies relative to `boxes` [..., 4], broadcast: [..., 10]."""
    offsets = (xyxy_to_cxcywh(others) - xyxy_to_cxcywh(boxes))[..., :2]
    intersection, union = compute_overlap(boxes, others)
    own_area, other_area = compute_area(boxes) + 1e-4, compute_area(others) + 1e-4
    scalars = [
        jnp.tanh(10 * (others[..., 3] - boxes[..., 3])),  # a lower bottom edge is usually nearer the camera
        jnp.tanh(2 * jnp.log(other_area / own_area)),
        jnp.exp(-8 * (offsets**2).sum(-1)),
        intersection / (union + 1e-4),
        intersection / own_area,
        intersection / other_area,
    ]
    return jnp.concatenate([jnp.tanh(15 * offsets), 2 * offsets, jnp.stack(scalars, -1)], -1)


def subtract_best(scores: jax.Array, mask: jax.Array, axis: int) -> jax.Array:
    """Return each score's margin to the best one along `axis` where `mask` holds, which is at most 0."""
    return jnp.minimum(scores - jnp.where(mask, scores, MASKED_LOGIT).max(axis, keepdims=True), 0)


def describe_candidates(features: Arrays) -> jax.Array:
    """Return [N, K, 33]: the frozen networks' scores for the whole expression, their margins, and the geometry."""
    similarities = 40 * features["region_similarities"] - 2
    detector_logits = jnp.concatenate([features["expression_logits"], features["objectness"][..., None]], -1)
    scores = jnp.concatenate([similarities, detector_logits / 2 + 2], -1)
    margins = jnp.exp(subtract_best(scores, features["candidate_mask"][..., None], axis=1))
    contrasts = 2 * (similarities - similarities.mean(1, keepdims=True))
    return jnp.concatenate([scores, margins, contrasts, describe_boxes(features["boxes"])], -1)


class WordEncoder(nn.Module):
    """Encode the words in their context as [N, T, D], and the expression as [N, D]."""

    config: CascadeConfig

    @nn.compact
    def __call__(self, features: Arrays) -> tuple[jax.Array, jax.Array]:
        width, recipe, mask = self.config.width, self.config.recipe, features["word_mask"]
        embeddings = features["word_embeddings"] * self.config.detector_width**0.5
        embeddings = apply_dropout(self, embeddings, recipe.feature_dropout)
        embeddings *= apply_dropout(self, jnp.ones(mask.shape), recipe.word_dropout)[..., None] > 0
        best_logits = features["word_best_logits"][..., None] / 3 + 1
        x = Linear(width, name="embedding")(embeddings) + Linear(width, name="best_logit")(best_logits)
        x *= mask[..., None]

        padded = jnp.pad(x, [(0, 0), (1, 1), (0, 0)])
        x += nn.relu(Linear(width, name="context")(jnp.concatenate([padded[:, :-2], x, padded[:, 2:]], -1)))
        positions = self.param("positions", nn.initializers.normal(0.3), (WORD_POSITIONS, width))
        x += positions[np.arange(x.shape[1]).clip(max=WORD_POSITIONS - 1)]
        attention = Attention(width, self.config.heads, name="attention")
        x += apply_dropout(self, attention(LayerNorm(name="norm1")(x), bias=make_key_bias(mask)), recipe.dropout)
        words = LayerNorm(name="norm2")(x)
        weights = nn.softmax(Linear(width, name="pooling")(words) + make_mask_bias(mask)[..., None], axis=1)
        return words, (weights * words).sum(1)


class AppearanceEncoder(nn.Module):
    """Encode each candidate's frozen embeddings and colours as [N, K, D]."""

    config: CascadeConfig

    @nn.compact
    def __call__(self, features: Arrays) -> jax.Array:
        width, rate = self.config.width, self.config.recipe.feature_dropout
        unit_vectors = features["detector_embeddings"], features["region_embeddings"]
        embeddings = jnp.concatenate([vectors * vectors.shape[-1] ** 0.5 for vectors in unit_vectors], -1)
        # The embeddings could identify a training image, so dropout zeroes all of them for some examples. The ranker
        # must then use the other features, such as the colours.
        embeddings *= apply_dropout(self, jnp.ones_like(embeddings[:, :1]), rate)
        x = apply_dropout(self, Linear(width, name="embeddings")(embeddings), rate, per_example=True)
        colors = apply_dropout(self, features["colors"].reshape(*x.shape[:2], -1), self.config.recipe.dropout)
        return x + Linear(width, name="colors")(4 * colors)


class WordMatcher(nn.Module):
    """Pool the evidence that each of `words` [N, T, D] gives for each candidate: [N, K, D]."""

    config: CascadeConfig

    @nn.compact
    def __call__(self, features: Arrays, words: jax.Array) -> jax.Array:
        width, logits = self.config.width, features["word_logits"]
        margins = subtract_best(logits, features["candidate_mask"][:, None, :, None], axis=2)
        evidence = Linear(width, name="evidence")(jnp.concatenate([logits / 2 + 2.5, jnp.exp(margins)], -1))
        appearance = AppearanceEncoder(self.config, name="appearance")(features)[:, None]
        evidence_gain, appearance_gain, gate = jnp.split(Linear(3 * width, name="word")(words)[:, :, None], 3, -1)
        matches = nn.relu(evidence * (1 + evidence_gain) + appearance * appearance_gain)
        weights = nn.sigmoid(gate) * features["word_mask"][..., None, None]
        return Linear(width, name="out")((weights * matches).sum(1) / jnp.sqrt(1 + weights.sum(1)))


class ComparisonLayer(nn.Module):
    """Update each candidate [N, K, D] from its distractors: how many lie on each side of it, and what they are.

    The gates are sigmoids, not a softmax, so that a head can count, as ordinals require.
    """

    config: CascadeConfig

    @nn.compact
    def __call__(self, x: jax.Array, text: jax.Array, relations: jax.Array, is_distractor: jax.Array) -> jax.Array:
        width, heads, rate = self.config.width, self.config.heads, self.config.recipe.dropout
        normalized = LayerNorm(name="norm1")(x)
        projected = Linear(3 * width, name="qkv")(normalized).reshape(*x.shape[:2], 3 * heads, -1)
        queries, keys, values = jnp.split(projected, 3, axis=2)
        logits = jnp.einsum("nkhd,njhd->nkjh", queries, keys) * queries.shape[-1] ** -0.5
        logits += (
            Linear(heads, name="relation_bias")(relations) + Linear(heads, name="distractor_bias")(normalized)[:, None]
        )
        gates = nn.sigmoid(logits - 1) * is_distractor[..., None]
        total = 1 + gates.sum(2)[..., None]
        counts = jnp.einsum("nkjh,nkjr->nkhr", gates, relations) / jnp.sqrt(total)
        distractors = jnp.einsum("nkjh,njhd->nkhd", gates, values) / total
        message = jnp.concatenate([counts, distractors], -1).reshape(*x.shape[:2], -1)
        x += Linear(width, name="message")(message) * (1 + Linear(width, name="message_gain")(text)[:, None])
        return x + apply_dropout(self, Mlp((2 * width, width), name="mlp")(LayerNorm(name="norm2")(x)), rate)


class Ranker(nn.Module):
    """Map padded features [N, ...] to logits [N, K + 1]. The last is for "none of them"."""

    config: CascadeConfig

    @nn.compact
    def __call__(self, features: Arrays) -> jax.Array:
        config, width, mask = self.config, self.config.width, features["candidate_mask"]
        words, text = WordEncoder(config, name="words")(features)
        evidence = describe_candidates(features)
        x = Linear(width, name="evidence")(evidence) * (1 + Linear(width, name="evidence_gain")(text)[:, None])
        x += WordMatcher(config, name="matcher")(features, words) + Linear(width, name="text")(text)[:, None]
        x += apply_dropout(self, Mlp((2 * width, width), name="mlp")(LayerNorm(name="norm1")(x)), config.recipe.dropout)

        relations = relate_boxes(features["boxes"][:, :, None], features["boxes"][:, None])
        is_distractor = mask[:, None] & ~jnp.eye(config.candidates, dtype=bool)
        for index in range(config.layers):
            x = ComparisonLayer(config, name=f"layer{index}")(x, text, relations, is_distractor)

        x = jnp.concatenate([3 * LayerNorm(name="norm2")(x), evidence], -1)
        logits = jnp.where(mask, Linear(1, name="score_head")(x)[..., 0], MASKED_LOGIT)
        return jnp.concatenate([logits, Linear(1, name="none_head")(text)], -1)
