"""PAM, the position-aware module, which selects the negative boxes that an expression is contrasted with.

Boxes are xyxy, in fractions of the image. Each function handles one example, and is batched with `jax.vmap`.
"""

import jax
import jax.numpy as jnp

from ...structures.boxes import compute_area, compute_iou, xyxy_to_cxcywh
from .config import ContrastConfig

SAMPLES_PER_SLOT = 32  # for rejection sampling; about one box in four satisfies equation 3


def select_negatives(
    key: jax.Array,
    target: jax.Array,
    priors: jax.Array,
    confident: jax.Array,
    config: ContrastConfig,
    other_targets: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Fill the negative slots with prior boxes, and then with random boxes.

    Args:
        key: The random key.
        target: The target's box [4].
        priors: The prior boxes [m, 4], highest score first.
        confident: bool [m], true where a prior scores above the threshold.
        config: Supplies the slot count and the selection rules.
        other_targets: The boxes [t, 4] of the expression's further targets, to which `max_iou` applies too.

    Returns:
        The negatives [config.boxes − 1, 4], and a bool mask of the slots that were filled.
    """
    slot_count = config.boxes - 1
    sample_count = slot_count * SAMPLES_PER_SLOT
    if config.fill == "near":
        samples, is_usable_sample = _sample_near_boxes(key, target, sample_count, config)
    else:
        samples = _sample_uniform_boxes(key, sample_count)
        is_usable_sample = jnp.full(sample_count, config.fill == "free")
    is_usable_prior = confident & (compute_iou(priors, target) <= config.max_iou) & (compute_area(priors) > 0)

    candidates = jnp.concatenate([priors, samples])
    is_usable = jnp.concatenate([is_usable_prior, is_usable_sample])
    if other_targets is not None:
        is_usable &= (compute_iou(candidates[:, None], other_targets) <= config.max_iou).all(-1)
    [indices] = jnp.nonzero(is_usable, size=slot_count, fill_value=0)
    return candidates[indices], jnp.arange(slot_count) < is_usable.sum()


def _sample_uniform_boxes(key: jax.Array, count: int) -> jax.Array:
    corners = jax.random.uniform(key, (2, count, 2))
    return jnp.concatenate([corners.min(0), corners.max(0)], axis=-1)


def _sample_near_boxes(
    key: jax.Array, target: jax.Array, count: int, config: ContrastConfig
) -> tuple[jax.Array, jax.Array]:
    """Return boxes [count, 4] around `target` and inside the image, and a bool mask of those that satisfy equation 3.

    They are sampled at the target's scale, so that tiny, thin and image-filling targets all get enough of them.
    """
    min_iou, max_iou = config.near_iou
    min_aspect, max_aspect = config.near_aspect
    uniform = jax.random.uniform(key, (count, 4))
    target_center, target_size = jnp.split(xyxy_to_cxcywh(target), 2)
    reference_aspect = target_size[1] / target_size[0] if config.aspect_of == "target" else 1.0
    aspects = reference_aspect * (min_aspect + uniform[:, 0] * (max_aspect - min_aspect))
    # A box can reach `min_iou` only if its area is between `min_iou` and 1 / `min_iou` times the target's.
    areas = target_size.prod() * max(min_iou, 0.01) ** (1 - 2 * uniform[:, 1])
    sizes = jnp.sqrt(jnp.stack([areas / aspects, areas * aspects], axis=-1))
    top_left = target_center + (uniform[:, 2:] - 0.5) * jnp.maximum(sizes, target_size) - sizes / 2
    top_left = top_left.clip(0, 1 - sizes)
    boxes = jnp.concatenate([top_left, top_left + sizes], axis=-1).clip(0, 1)

    # The constraints are checked on the final boxes, because clipping and rounding change them.
    ious = compute_iou(boxes, target)
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    is_tall_enough = heights > min_aspect * reference_aspect * widths
    is_wide_enough = heights < max_aspect * reference_aspect * widths
    return jnp.nan_to_num(boxes), is_tall_enough & is_wide_enough & (ious > min_iou) & (ious < max_iou)
