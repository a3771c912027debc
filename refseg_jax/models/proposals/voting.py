"""Converts the probabilities of s overlapping proposals to a few boxes. Nothing here has a gradient."""

import jax
import jax.numpy as jnp

from ...structures.boxes import compute_iou
from .head import Proposals


def compute_agreement(ious: jax.Array) -> jax.Array:
    """Return the degree, from 0 to 1, to which two boxes with `ious` [...] describe the same object."""
    return jnp.clip((ious - 0.3) / 0.4, 0, 1)


def compute_support(proposals: Proposals, probabilities: jax.Array, boxes: jax.Array | None = None) -> jax.Array:
    """Return the probability [n, q] that each of `boxes` [n, q, 4], by default the proposals, is the target."""
    ious = proposals.overlaps if boxes is None else compute_iou(boxes[:, :, None], proposals.boxes[:, None].clip(0, 1))
    return jax.lax.stop_gradient((compute_agreement(ious) * probabilities[:, None]).sum(-1))


def vote_boxes(proposals: Proposals, probabilities: jax.Array, count: int) -> jax.Array:
    """Return `count` xyxy boxes [n, count, 4] of different objects, most probable first.

    Each is the weighted mean of the proposals that agree with the best-supported one, which then leave the vote.
    """
    boxes = []
    for _ in range(count):
        best = jax.nn.one_hot(compute_support(proposals, probabilities).argmax(-1), probabilities.shape[-1])
        agreement = compute_agreement((best[..., None] * proposals.overlaps).sum(1))
        weights = (agreement**2 * probabilities + 1e-12 * best)[..., None]
        boxes.append((weights * proposals.boxes.clip(0, 1)).sum(1) / weights.sum(1))
        probabilities *= 1 - agreement
    return jax.lax.stop_gradient(jnp.stack(boxes, 1))


def make_membership_maps(proposals: Proposals, boxes: jax.Array, grid_shape: tuple[int, ...]) -> jax.Array:
    """Return a coarse mask [n, q, *grid_shape] for each of `boxes` [n, q, 4]: each proposal's IoU with it."""
    ious = compute_iou(boxes[:, :, None], proposals.boxes[:, None].clip(0, 1))
    return jax.lax.stop_gradient(ious).reshape(*boxes.shape[:2], *grid_shape)
