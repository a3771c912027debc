"""PolyFormer's loss."""

import jax
import jax.numpy as jnp
import optax

from ...data.loader import Arrays
from ..modules import compute_masked_mean
from .config import PolyFormerConfig
from .sequence import BOX_TOKENS, CLASS_COUNT, PADDING, POINT

# Scales a coordinate's cross-entropy to about the size of its L1 error, so that the same loss weights suit both.
CROSS_ENTROPY_SCALE = 0.02


def compute_sequence_loss(
    logits: jax.Array, points: jax.Array, targets: Arrays, valid: jax.Array, config: PolyFormerConfig
) -> Arrays:
    """Return the weighted total "loss" and its terms.

    The box and polygon terms are means over coordinates. The class term is summed along each sequence.

    Args:
        logits: The teacher-forced token type logits [n, length, 3].
        points: The teacher-forced points [n, length, 2], or their logits [n, length, 2, coordinate_classes].
        targets: "types" [n, length] and "points" [n, length, 2].
        valid: bool [n], false for the rows that pad the batch.
        config: Supplies the loss weights.
    """
    types, recipe = targets["types"], config.recipe
    if class_count := config.coordinate_classes:
        labels = (targets["points"] * class_count).astype(int).clip(max=class_count - 1)
        errors = CROSS_ENTROPY_SCALE * optax.softmax_cross_entropy_with_integer_labels(points, labels)
    else:
        errors = jnp.abs(points - targets["points"])
    is_point = ((types == POINT) & valid[:, None])[..., None]
    box_loss = compute_masked_mean(errors[:, :BOX_TOKENS], is_point[:, :BOX_TOKENS] & config.box_first)
    polygon_loss = compute_masked_mean(errors[:, BOX_TOKENS:], is_point[:, BOX_TOKENS:])

    is_label = jax.nn.one_hot(types, CLASS_COUNT, dtype=bool)
    smoothed_labels = jnp.where(is_label, 1 - recipe.label_smoothing, recipe.label_smoothing / (CLASS_COUNT - 1))
    cross_entropy = -(smoothed_labels * jax.nn.log_softmax(logits)).sum(-1)
    class_loss = compute_masked_mean(jnp.where(types == PADDING, 0, cross_entropy).sum(-1), valid)
    total = recipe.box_weight * box_loss + polygon_loss + recipe.class_weight * class_loss
    return {"loss": total, "loss_box": box_loss, "loss_polygon": polygon_loss, "loss_class": class_loss}
