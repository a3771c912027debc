"""PCAN's matching cost and losses. Shapes count t target slots, of which an example fills none, one or several."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from ...data.loader import Arrays
from ...structures.boxes import compute_giou, cxcywh_to_xyxy, xyxy_to_cxcywh
from ..contrastive.groups import Groups, compute_alignment_loss
from .config import PcanRecipe
from .decoder import Queries
from .matching import match_targets

FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2
# Maps query states [n, q, width] and cxcywh boxes [n, q, 4] to flattened mask logits [n, q, pixels].
MaskFunction = Callable[[jax.Array, jax.Array], jax.Array]


def compute_focal_loss(logits: jax.Array, targets: jax.Array | float) -> jax.Array:
    """Return the elementwise sigmoid focal loss of `logits`, for `targets` in [0, 1]."""
    probabilities = jax.nn.sigmoid(logits)
    error_probabilities = probabilities * (1 - targets) + (1 - probabilities) * targets
    class_weights = FOCAL_ALPHA * targets + (1 - FOCAL_ALPHA) * (1 - targets)
    return class_weights * error_probabilities**FOCAL_GAMMA * optax.sigmoid_binary_cross_entropy(logits, targets)


def compute_dice_loss(logits: jax.Array, targets: jax.Array, valid_mask: jax.Array) -> jax.Array:
    """Return the Dice loss [...] of `logits` and `targets` [..., pixels], over the pixels of `valid_mask`."""
    probabilities, targets = jax.nn.sigmoid(logits) * valid_mask, targets * valid_mask
    return 1 - (2 * (probabilities * targets).sum(-1) + 1) / (probabilities.sum(-1) + targets.sum(-1) + 1)


def compute_detection_loss(
    queries: Queries,
    groups: Groups | None,
    predict_masks: MaskFunction,
    targets: Arrays,
    valid_mask: jax.Array,
    recipe: PcanRecipe,
) -> Arrays:
    """Return each example's loss terms [n], summed over the decoder layers and the targets.

    Args:
        queries: The decoder's output.
        groups: The contrastive groups whose queries follow the matching queries, if any. Their target is slot 0's.
        predict_masks: The mask head.
        targets: "box" [n, t, 4], "mask" [n, t, h, w], "has_mask" [n, t] and "is_target" [n, t], from the processor.
        valid_mask: bool [n, h, w], false for the mask pixels in the padding.
        recipe: Supplies the loss weights.
    """
    row_count, _, query_count = queries.logits.shape
    group_count, slot_count = (0, 0) if groups is None else groups.slot_mask.shape[1:]
    matching_count, target_count = query_count - group_count * slot_count, targets["box"].shape[1]
    targets = {name: targets[name] for name in ("box", "mask", "has_mask", "is_target")}

    # The cost needs the mask of every matching query, but only the positives' masks need a gradient.
    candidates = jax.tree.map(lambda x: jax.lax.stop_gradient(x[:, :, None, :matching_count]), queries)
    cost_targets = {name: x[:, None, :, None] for name, x in targets.items()}
    cost_terms = _compute_positive_terms(candidates, predict_masks, cost_targets, valid_mask, recipe)
    costs = jax.lax.stop_gradient(jnp.stack(list(cost_terms.values())).sum(0))
    assignment = jax.nn.one_hot(match_targets(costs, targets["is_target"][:, None]), matching_count)

    def select_positives(x: jax.Array) -> jax.Array:
        """Select each target's query, followed by slot 0 of each group, from [n, layers, queries, ...]."""
        weights = assignment.reshape(assignment.shape + (1,) * (x.ndim - 3))
        matched = (x[:, :, None, :matching_count] * weights).sum(3)
        return jnp.concatenate([matched, x[:, :, matching_count :: max(slot_count, 1)]], axis=2)

    positives = jax.tree.map(select_positives, queries)
    positive_targets = {
        name: jnp.concatenate([x] + [x[:, :1]] * group_count, 1)[:, None] for name, x in targets.items()
    }
    positive_terms = _compute_positive_terms(positives, predict_masks, positive_targets, valid_mask, recipe)
    negative_terms = recipe.class_weight * compute_focal_loss(queries.logits, 0.0)
    losses = {f"loss_{name}": term[:, :, :target_count].sum((1, 2)) for name, term in positive_terms.items()}
    losses["loss_class"] += negative_terms[:, :, :matching_count].sum((1, 2))

    if groups is not None:
        negative_loss = (negative_terms[:, :, matching_count:] * groups.slot_mask.reshape(row_count, 1, -1)).sum((1, 2))
        positive_loss = sum(term[:, :, target_count:].sum((1, 2)) for term in positive_terms.values())
        losses["loss_groups"] = (positive_loss + negative_loss) / group_count

        matched_states = positives.states[:, -1, 0]
        group_states = queries.states[:, -1, matching_count:].reshape(row_count, group_count, slot_count, -1)
        alignment = compute_alignment_loss(matched_states, group_states, groups.slot_mask, recipe.contrast.temperature)
        losses["loss_alignment"] = recipe.contrast.weight * jnp.where(targets["is_target"][:, 0], alignment, 0)
    return losses


def _compute_positive_terms(
    queries: Queries, predict_masks: MaskFunction, targets: Arrays, valid_mask: jax.Array, recipe: PcanRecipe
) -> Arrays:
    """Return the weighted loss terms [n, ...] of `queries` as the positives of `targets`, whose axes are broadcast.

    The terms of a padding slot are 0. The class term is the difference from the loss as a negative, which
    `compute_detection_loss` adds for every query.
    """
    row_count = len(valid_mask)
    states = queries.states.reshape(row_count, -1, queries.states.shape[-1])
    mask_logits = predict_masks(states, queries.boxes.reshape(row_count, -1, 4)).reshape(*queries.logits.shape, -1)
    target_box, has_mask = targets["box"], targets["has_mask"]
    target_mask = targets["mask"].reshape(*has_mask.shape, -1) / 255
    valid_mask = valid_mask.reshape(row_count, *[1] * (has_mask.ndim - 1), -1)

    focal_sum = (compute_focal_loss(mask_logits, target_mask) * valid_mask).sum(-1)
    class_difference = compute_focal_loss(queries.logits, 1.0) - compute_focal_loss(queries.logits, 0.0)
    terms = {
        "giou": recipe.giou_weight * (1 - compute_giou(cxcywh_to_xyxy(queries.boxes), target_box)),
        "l1": recipe.l1_weight * jnp.abs(queries.boxes - xyxy_to_cxcywh(target_box)).sum(-1),
        "dice": recipe.dice_weight * has_mask * compute_dice_loss(mask_logits, target_mask, valid_mask),
        "mask": recipe.mask_weight * has_mask * focal_sum / valid_mask.sum(-1),
        "class": recipe.class_weight * class_difference,
    }
    return {name: jnp.where(targets["is_target"], term, 0) for name, term in terms.items()}
