"""The proposal head. Shapes count s image features, and boxes are xyxy in fractions of the image."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ...backbones.vit.backbones import get_text_embeddings
from ...layers.dropout import apply_dropout
from ...layers.linear import Conv, Linear, Mlp
from ...layers.normalization import LayerNorm, l2_normalize
from ...ops.attention import MASKED_LOGIT, compute_attention_weights, split_heads
from ...ops.precision import einsum_float32
from ...structures.boxes import compute_iou
from .config import ProposalConfig

AFFINITY_HEADS, AFFINITY_WIDTH = 2, 32
INITIAL_EXTENT = 0.18  # the distance from a feature to each side of its box at initialization
SIMILARITY_SCALE = 20.0  # gives the cosines of SigLIP's patches and texts a standard deviation near 1


class Proposals(NamedTuple):
    """What the head computes from an image alone. Every array has a leading axis of images or of expressions."""

    centers: jax.Array  # [n, s, 2]: the location of each feature
    valid_mask: jax.Array  # bool [n, s], false at padding
    boxes: jax.Array  # [n, s, 4]: the box of the object at each feature
    quality_logits: jax.Array  # [n, s]: the logit of that box's estimated IoU with the object
    overlaps: jax.Array  # [n, s, s]: the IoU of each pair of boxes
    states: jax.Array  # [n, s, width]: a description of each box's object
    embeddings: jax.Array | None  # [n, s, e]: the unit-length patch embeddings, if the backbone has any


class Selection(NamedTuple):
    """The match of each proposal with an expression."""

    logits: jax.Array  # [n, rounds, s], of a softmax over the proposals; the last round is the result
    states: jax.Array  # [n, s, width]

    @property
    def probabilities(self) -> jax.Array:
        """The probability [n, s] that each proposal is the target. It has no gradient."""
        return jax.lax.stop_gradient(jax.nn.softmax(self.logits[:, -1]))


class BoxHead(nn.Module):
    """Predicts a box at each feature, whatever the text."""

    config: ProposalConfig

    @nn.compact
    def __call__(
        self, feature_map: jax.Array, embeddings: jax.Array | None, image_extent: jax.Array | None = None
    ) -> Proposals:
        """Return the proposals of n images.

        Args:
            feature_map: The backbone's output [n, h, w, c].
            embeddings: The patch embeddings [n, h, w, e] in the space of the text backbone's, or None.
            image_extent: The width and the height [n, 2] of each image without its padding, in features.
        """
        config, (image_count, *grid_shape, _) = self.config, feature_map.shape
        if image_extent is None:
            image_extent = jnp.tile(np.float32(grid_shape[::-1]), (image_count, 1))
        corners = jnp.asarray(np.indices(grid_shape, np.float32).reshape(2, -1).T[:, ::-1])
        centers, valid_mask = (corners + 0.5) / image_extent[:, None], (corners + 1e-3 < image_extent[:, None]).all(-1)
        # A norm with parameters would need the gradient of every input, which a frozen backbone does not need.
        features = apply_dropout(self, jax.nn.standardize(feature_map.astype(jnp.float32)), config.dropout)
        features = features.reshape(image_count, -1, features.shape[-1])
        appearance = Linear(config.width, name="projection")(features).astype(jnp.float32)
        moments = self._compute_affinity_moments(features, centers, valid_mask)
        x = appearance + Linear(config.width, name="moment_projection")(moments)
        x = x.reshape(image_count, *grid_shape, -1)
        for index in range(config.layers):
            hidden = Linear(config.width // 2, name=f"reduction{index}")(LayerNorm(name=f"norm{index}")(x))
            x += Conv(config.width, 3, name=f"convolution{index}")(nn.gelu(hidden))
        x = LayerNorm(name="norm")(x.reshape(appearance.shape))

        outputs = Mlp([config.width, 5], nn.initializers.zeros, name="head")(x)
        extents = INITIAL_EXTENT * jnp.exp(outputs[..., :4].clip(max=3))
        boxes = jnp.concatenate([centers - extents[..., :2], centers + extents[..., 2:]], -1)
        fixed_boxes = jax.lax.stop_gradient(boxes).clip(0, 1)
        overlaps = compute_iou(fixed_boxes[:, :, None], fixed_boxes[:, None]) * valid_mask[:, None]
        inputs = [x, average_over_objects(overlaps, appearance), describe_boxes(fixed_boxes)]
        states = LayerNorm(name="state_norm")(
            Linear(config.width, name="state_projection")(jnp.concatenate(inputs, -1))
        )
        embeddings = None if embeddings is None else l2_normalize(embeddings.reshape(*x.shape[:2], -1))
        return Proposals(centers, valid_mask, boxes, outputs[..., 4], overlaps, states, embeddings)

    @nn.nowrap
    def _compute_affinity_moments(self, features: jax.Array, centers: jax.Array, valid_mask: jax.Array) -> jax.Array:
        """Return [n, s, k]: the mean and the spread of the locations of the features that resemble each feature.

        A pretrained transformer gives the patches of one object similar features, so these approximate its box.
        """
        keys = split_heads(Linear(AFFINITY_HEADS * AFFINITY_WIDTH, name="affinity")(features), AFFINITY_HEADS)
        keys = l2_normalize(keys.astype(jnp.float32))
        bias = jnp.where(valid_mask, 0, MASKED_LOGIT)[:, None, None]
        weights = compute_attention_weights(keys, keys, bias, 8 * AFFINITY_WIDTH**0.5)
        moments = einsum_float32("nhqk,nkc->nqhc", weights, jnp.concatenate([centers, centers**2], -1))
        means, spreads = moments[..., :2], jnp.sqrt(jnp.maximum(moments[..., 2:] - moments[..., :2] ** 2, 0) + 1e-4)
        summaries = jnp.concatenate([10 * (means - centers[:, :, None]), 10 * spreads - 1], -1)
        return jnp.concatenate([summaries.reshape(*centers.shape[:2], -1), 4 * centers - 2], -1)


class Selector(nn.Module):
    """Scores the proposals against a text, first each alone, and then relative to those that scored well."""

    config: ProposalConfig

    @nn.compact
    def __call__(self, proposals: Proposals, text_states: jax.Array, token_mask: jax.Array) -> Selection:
        """Match `proposals` with the text backbone's `text_states` [n, T, c], masked by `token_mask` [n, T]."""
        width = self.config.width
        words = apply_dropout(self, jax.nn.standardize(text_states.astype(jnp.float32)), self.config.dropout)
        words = Linear(width, name="text_projection")(words).astype(jnp.float32)
        word_logits = jnp.where(token_mask[..., None], Linear(2, name="word_weights")(nn.gelu(words)), MASKED_LOGIT)
        summaries = einsum_float32("nth,ntc->nhc", nn.softmax(word_logits.astype(jnp.float32), axis=1), words)
        sentence = LayerNorm(name="sentence_norm")(summaries.reshape(len(words), 1, -1))

        cue_parts = [
            describe_boxes(jax.lax.stop_gradient(proposals.boxes).clip(0, 1)),
            nn.sigmoid(jax.lax.stop_gradient(proposals.quality_logits))[..., None],
        ]
        if proposals.embeddings is not None:
            cue_parts.append(describe_similarity(proposals, get_text_embeddings(text_states, token_mask)))
        cues = jnp.concatenate(cue_parts, -1)
        first_logits, states = self._score_proposals(proposals, proposals.states, cues, sentence, "first")

        # The mean and the spread of the likely boxes define "the left one" and "the middle one" among similar objects.
        weights = jax.lax.stop_gradient(nn.softmax(first_logits / 2))[..., None]
        deviations = cues - (weights * cues).sum(1, keepdims=True)
        deviations *= jax.lax.rsqrt((weights * deviations**2).sum(1, keepdims=True) + 0.1)
        support = einsum_float32("nqk,nkc->nqc", proposals.overlaps, weights)
        relative_cues = jnp.concatenate([deviations, jnp.abs(deviations), jnp.log(support + 0.02) + 2], -1)
        update, states = self._score_proposals(proposals, states, relative_cues, sentence, "second")
        return Selection(jnp.stack([first_logits, first_logits + update], 1), states)

    @nn.nowrap
    def _score_proposals(
        self, proposals: Proposals, states: jax.Array, cues: jax.Array, sentence: jax.Array, name: str
    ) -> tuple[jax.Array, jax.Array]:
        """Return logits [n, s] and new states of `states` [n, s, width], `cues` [n, s, k], `sentence` [n, 1, c]."""
        width, cue_count = self.config.width, cues.shape[-1]
        modulation = Linear(2 * width + cue_count, kernel_init=nn.initializers.zeros, name=f"{name}_modulation")
        gains, shifts, cue_weights = jnp.split(modulation(sentence), [width, 2 * width], -1)
        states = nn.relu(states * (1 + gains) + shifts + Linear(width, name=f"{name}_cues")(cues))
        readout = self.param(f"{name}_readout", nn.initializers.normal(0.3 * width**-0.5), (width,))
        logits = (states * readout).sum(-1) + (cues * cue_weights).sum(-1)
        return jnp.where(proposals.valid_mask, logits, MASKED_LOGIT), states


def describe_boxes(boxes: jax.Array) -> jax.Array:
    """Return the corners, the center, the size and the eccentricity of `boxes` [..., 4] as [..., 10], near ±1."""
    center, size = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    return jnp.concatenate([4 * boxes - 2, 4 * center - 2, jnp.log(size + 0.02) + 1, 8 * jnp.abs(center - 0.5) - 1], -1)


def describe_similarity(proposals: Proposals, text_embeddings: jax.Array) -> jax.Array:
    """Return the similarity [n, s, 2] of each patch and of its object to `text_embeddings` [n, e]. The highest is 2."""
    assert proposals.embeddings is not None
    cosines = einsum_float32("nsc,nc->ns", proposals.embeddings, l2_normalize(text_embeddings.astype(jnp.float32)))
    patch_similarity = SIMILARITY_SCALE * cosines[..., None]
    similarity = jnp.concatenate([patch_similarity, average_over_objects(proposals.overlaps, patch_similarity)], -1)
    return similarity - jnp.max(similarity, 1, keepdims=True, where=proposals.valid_mask[..., None], initial=-1e3) + 2


def average_over_objects(overlaps: jax.Array, values: jax.Array) -> jax.Array:
    """Return the mean [n, s, c] of `values` [n, s, c] over the features whose boxes overlap each feature's."""
    weights = overlaps**4
    return einsum_float32("nqk,nkc->nqc", weights, values) / (weights.sum(-1, keepdims=True) + 1e-6)
