"""The losses of the proposal head. Shapes count s proposals and m boxes, which are xyxy and zero where absent."""

import jax
import jax.numpy as jnp
import optax

from ...structures.boxes import compute_area, compute_giou, compute_iou, xyxy_to_cxcywh
from .head import Proposals, Selection

FULL_WEIGHT_AREA = 0.02  # as a fraction of the image; a smaller object covers few features, and counts less


def assign_proposals(proposals: Proposals, boxes: jax.Array) -> jax.Array:
    """Return a distribution [n, m, s] over the proposals that are responsible for each of `boxes` [n, m, 4].

    It favors the features near the center of the box whose proposals already overlap it, because only some of the
    features inside a box lie on its object.
    """
    center, size = jnp.split(xyxy_to_cxcywh(boxes)[:, :, None], 2, -1)
    distances = (((proposals.centers[:, None] - center) / (size + 0.03)) ** 2).sum(-1)
    ious = compute_iou(proposals.boxes[:, None].clip(0, 1), boxes[:, :, None])
    logits = 3 * jnp.log(ious + 0.05) - 5 * distances
    return jax.lax.stop_gradient(jax.nn.softmax(logits, where=proposals.valid_mask[:, None]))


def compute_box_loss(proposals: Proposals, objects: jax.Array) -> jax.Array:
    """Return each image's loss [n] for proposing all its `objects` [n, m, 4], and for estimating the boxes' IoU."""
    object_weights = jnp.minimum(compute_area(objects) / FULL_WEIGHT_AREA, 1)
    errors = 1 - compute_giou(proposals.boxes[:, None], objects[:, :, None])
    object_errors = (assign_proposals(proposals, objects) * errors).sum(-1)
    box_loss = (object_weights * object_errors).sum(-1) / jnp.maximum(object_weights.sum(-1), 1)
    best_ious = compute_iou(proposals.boxes[:, None].clip(0, 1), objects[:, :, None]).max(1)
    quality_errors = optax.sigmoid_binary_cross_entropy(proposals.quality_logits, jax.lax.stop_gradient(best_ious))
    return 4 * box_loss + quality_errors.mean(-1, where=proposals.valid_mask)


def compute_row_box_losses(proposals: Proposals, objects: jax.Array) -> jax.Array:
    """Return `compute_box_loss` of I images for each of their K expressions, as [I·K]. `objects` is [I, K, m, 4]."""
    return compute_box_loss(proposals, objects[:, 0]).repeat(objects.shape[1])


def compute_selection_loss(proposals: Proposals, selection: Selection, targets: jax.Array) -> jax.Array:
    """Return each expression's cross-entropy [n] for selecting the proposals of its `targets` [n, m, 4], or 0."""
    is_target = compute_area(targets)[..., None] > 0
    labels = (assign_proposals(proposals, targets) * is_target).sum(1) / jnp.maximum(is_target.sum(1), 1)
    log_probabilities = jnp.where(proposals.valid_mask[:, None], jax.nn.log_softmax(selection.logits), 0)
    return -(labels[:, None] * log_probabilities).sum(-1).mean(-1)
