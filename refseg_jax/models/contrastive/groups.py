"""CLUM, contrastive language understanding: groups of queries that start from known boxes, and their loss."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...data.loader import Arrays
from ...layers.normalization import l2_normalize
from ...ops.attention import MASKED_LOGIT
from ...ops.data_parallel import make_row_keys
from ...structures.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh
from .config import ContrastConfig
from .negatives import select_negatives


class Groups(NamedTuple):
    """Slot 0 of each group holds the target. Slots have no embedding, so the network cannot identify it by index."""

    boxes: jax.Array  # cxcywh [n, groups, slots, 4], in fractions of the image
    slot_mask: jax.Array  # bool [n, groups, slots], false where no box was available


def make_groups(
    key: jax.Array, targets: Arrays, config: ContrastConfig, other_boxes: jax.Array | None = None
) -> Groups:
    """Select each example's negatives, and return `config.groups` independently jittered copies of its boxes.

    `targets` has the xyxy "box" [n, 4] and the batched arrays of `make_prior_arrays`. `other_boxes` [n, m, 4] are each
    example's further targets, which cannot be negatives either.
    """

    def make_example_groups(
        key: jax.Array, target: jax.Array, priors: jax.Array, confident: jax.Array, other_targets: jax.Array | None
    ) -> Groups:
        selection_key, jitter_key = jax.random.split(key)
        negatives, negative_mask = select_negatives(selection_key, target, priors, confident, config, other_targets)
        center, size = jnp.split(xyxy_to_cxcywh(jnp.concatenate([target[None], negatives])), 2, axis=-1)
        shift, stretch = config.jitter * jax.random.uniform(jitter_key, (2, config.groups, config.boxes, 2), minval=-1)
        jittered = cxcywh_to_xyxy(jnp.concatenate([center + shift * size / 2, size * (1 + stretch)], axis=-1))
        slot_mask = jnp.broadcast_to(jnp.concatenate([jnp.array([True]), negative_mask]), jittered.shape[:2])
        return Groups(xyxy_to_cxcywh(jittered.clip(0, 1)), slot_mask)

    keys = make_row_keys(key, len(targets["box"]))
    return jax.vmap(make_example_groups)(keys, targets["box"], targets["priors"], targets["confident"], other_boxes)


def make_instance_groups(key: jax.Array, targets: Arrays, config: ContrastConfig) -> Groups:
    """Return the groups of each example's first target. Those of an example without a target have only negatives.

    `targets` has the xyxy "box" [n, t, 4], which is zero where the bool "is_target" [n, t] is false, and the batched
    arrays of `make_prior_arrays`.
    """
    groups = make_groups(key, targets | {"box": targets["box"][:, 0]}, config, targets["box"][:, 1:])
    is_negative_slot = np.arange(config.boxes) > 0
    return groups._replace(slot_mask=groups.slot_mask & (is_negative_slot | targets["is_target"][:, :1, None]))


def make_group_attention_mask(matching_count: int, groups: Groups) -> jax.Array:
    """Return the block-diagonal mask, bool [n, q, q], of `matching_count` queries followed by those of `groups`."""
    row_count, group_count, slot_count = groups.slot_mask.shape
    block_ids = np.concatenate([np.full(matching_count, -1), np.arange(group_count).repeat(slot_count)])
    key_mask = jnp.pad(groups.slot_mask.reshape(row_count, -1), [(0, 0), (matching_count, 0)], constant_values=True)
    return (block_ids[:, None] == block_ids) & key_mask[:, None]


def compute_alignment_loss(
    matched_states: jax.Array, group_states: jax.Array, slot_mask: jax.Array, temperature: float
) -> jax.Array:
    """Return each example's loss [n] of equation 4: the cross-entropy of slot 0 under cosine similarity logits.

    Args:
        matched_states: The state [n, c] of the query that was matched to the target.
        group_states: [n, groups, slots, c].
        slot_mask: bool [n, groups, slots].
        temperature: The divisor of the similarities.
    """
    logits = (l2_normalize(matched_states)[:, None, None] * l2_normalize(group_states)).sum(-1) / temperature
    return -jax.nn.log_softmax(jnp.where(slot_mask, logits, MASKED_LOGIT))[..., 0].mean(-1)
