"""The adapter: small residual networks that correct the frozen detector's queries, scores and boxes, and their loss.

Their last layers start at zero, so a new adapter changes only the rounding. Shapes count I images, P proposals,
K expressions of an image, Q queries and M targets of an expression, and the detector's width D.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from ...data.loader import Arrays
from ...layers.linear import Mlp
from ...structures.boxes import compute_giou, compute_iou
from ..modules import compute_masked_mean
from ..owlvit.proposals import Proposals
from .config import CascadeConfig
from .instances import MATCH_IOU

EMBEDDING_GAIN = 0.5  # the length of an embedding's correction if the network's outputs have unit variance
BOX_GAIN = 0.25  # an output of 1 moves a side of a box by this fraction of the box's size
IOU_EXPONENT = 6  # a target is assigned the proposals with the highest score · IoU^6, as in TOOD (Feng et al. 2021)
BOX_MATCH_COUNT = 3  # the proposals whose boxes are trained for each target; only the first is a positive
SCORE_LOSS_WEIGHT = 2.0


def _add_correction(vectors: jax.Array, outputs: jax.Array) -> jax.Array:
    """Return `vectors` [..., D], rotated by the network's `outputs` [..., D], at their previous length."""
    corrected = vectors + EMBEDDING_GAIN * outputs * vectors.shape[-1] ** -0.5
    previous_length, length = (jnp.sqrt((x**2).sum(-1, keepdims=True) + 1e-12) for x in (vectors, corrected))
    return corrected * (previous_length / length)


class DetectorAdapter(nn.Module):
    """One network for the proposals' embeddings, scores and boxes, and one for the queries."""

    config: CascadeConfig

    def setup(self) -> None:
        hidden_width, width = self.config.adapter_width, self.config.detector_width
        self.proposal_mlp = Mlp((hidden_width, 4 + 1 + width), nn.initializers.zeros)
        self.query_mlp = Mlp((hidden_width, width), nn.initializers.zeros)

    def adapt_proposals(self, proposals: Proposals) -> Proposals:
        """Return `proposals` [I, P, ...] with corrected boxes, embeddings and logit shifts."""
        outputs = self.proposal_mlp(proposals.embeddings * self.config.detector_width**0.5)
        box_offsets, logit_offsets, embedding_offsets = jnp.split(outputs, [4, 5], axis=-1)
        sizes = jnp.tile(proposals.boxes[..., 2:] - proposals.boxes[..., :2], 2)
        return proposals._replace(
            # A side moves inwards by less than half of the size, so the corners never swap.
            boxes=proposals.boxes + sizes * _limit_inward_offsets(BOX_GAIN * box_offsets),
            embeddings=_add_correction(proposals.embeddings, embedding_offsets),
            logit_shift=proposals.logit_shift + logit_offsets[..., 0] / proposals.logit_scale.clip(1),
        )

    def adapt_queries(self, queries: jax.Array) -> jax.Array:
        """Return the corrected unit vectors [..., D] of `queries` [..., D]."""
        return _add_correction(queries, self.query_mlp(queries * self.config.detector_width**0.5))


def _limit_inward_offsets(offsets: jax.Array) -> jax.Array:
    """Return the `offsets` [..., 4] of x0, y0, x1 and y1, with each inward one squashed into [0, 0.5)."""
    is_inward = offsets * jnp.array([1, 1, -1, -1]) > 0
    return jnp.where(is_inward, jnp.tanh(2 * offsets) / 2, offsets)


def compute_detection_metrics(proposals: Proposals, queries: jax.Array, targets: Arrays, valid: jax.Array) -> Arrays:
    """Return the quality focal loss (Li et al. 2020), the GIoU loss, and the fraction of targets that have a proposal.

    Args:
        proposals: The adapted proposals [I, P, ...].
        queries: The adapted queries [I, K, Q, D], each of which should match the expression's targets.
        targets: "target_boxes" [I, K, M, 4] in fractions of the image, and bool "target_mask" [I, K, M].
        valid: bool [I, K], false for padding.
    """
    target_boxes, is_target = targets["target_boxes"][..., None, :], targets["target_mask"] & valid[..., None]
    cosines = jnp.einsum("ipd,ikqd->ikqp", proposals.embeddings, queries)
    logits = (cosines + proposals.logit_shift[:, None, None]) * proposals.logit_scale[:, None, None]
    ious = jax.lax.stop_gradient(compute_iou(proposals.boxes[:, None, None], target_boxes))  # [I, K, M, P]
    qualities = IOU_EXPONENT * jnp.log(ious + 1e-3) + nn.log_sigmoid(logits.mean(2, keepdims=True))
    _, matches = jax.lax.top_k(jax.lax.stop_gradient(qualities), BOX_MATCH_COUNT)
    # An expression's total weight is the square root of its target count.
    weights = is_target.sum(-1).clip(1) ** -0.5

    labels = (nn.one_hot(matches[..., 0], ious.shape[-1]) * ious * is_target[..., None]).max(2, keepdims=True)
    score_losses = optax.sigmoid_binary_cross_entropy(logits, labels) * (labels - nn.sigmoid(logits)) ** 2
    matched_boxes = jax.vmap(lambda boxes, indices: boxes[indices])(proposals.boxes, matches)
    box_losses = (1 - compute_giou(matched_boxes, target_boxes)).mean(-1) * weights[..., None]
    return {
        "score_loss": SCORE_LOSS_WEIGHT * compute_masked_mean(score_losses.sum(-1).mean(-1) * weights, valid),
        "box_loss": compute_masked_mean(box_losses, is_target),
        "proposal_recall": compute_masked_mean(ious.max(-1) >= MATCH_IOU, is_target),
    }
