"""PCAN's matching and losses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from refseg_jax.models.contrastive.groups import Groups
from refseg_jax.models.pcan.config import PcanRecipe
from refseg_jax.models.pcan.decoder import Queries
from refseg_jax.models.pcan.loss import compute_detection_loss
from refseg_jax.models.pcan.matching import match_targets
from refseg_jax.structures.boxes import cxcywh_to_xyxy

FIRST_BOX, SECOND_BOX, WRONG_BOX = [0.3, 0.3, 0.4, 0.4], [0.7, 0.2, 0.2, 0.2], [0.8, 0.8, 0.1, 0.1]
# At probability ½, a positive and a negative contribute α and 1 − α of ¼·ln 2, with weight 2, in both of 2 layers.
POSITIVE_LOSS, NEGATIVE_LOSS = 0.25 * np.log(2), 0.75 * np.log(2)
match_targets_jit = jax.jit(match_targets)


@jax.jit
def compute_losses(queries, slot_mask, targets):
    """Return the losses of one example, in which the 4 mask logits of a query are its state."""
    groups, valid_mask = Groups(None, slot_mask[None, None]), jnp.ones((1, 2, 2), bool)
    queries, targets = jax.tree.map(lambda x: x[None], (queries, targets))
    losses = compute_detection_loss(queries, groups, lambda states, _: states, targets, valid_mask, PcanRecipe())
    return {name.removeprefix("loss_"): loss[0] for name, loss in losses.items()}


def make_targets(target_boxes, slot_count, masks=None):
    is_target = np.arange(slot_count) < len(target_boxes)
    padded_boxes = np.float32(target_boxes + [[0] * 4] * (slot_count - len(target_boxes)))
    return {
        "box": cxcywh_to_xyxy(padded_boxes),
        "mask": np.zeros((slot_count, 2, 2), np.uint8) if masks is None else masks,
        "has_mask": is_target & (masks is not None),
        "is_target": is_target,
    }


@pytest.mark.parametrize(("target_count", "slot_count"), [(0, 1), (1, 1), (0, 2), (1, 2), (2, 2)])
def test_each_layer_matches_its_own_queries_and_groups_are_assigned_by_slot(target_count, slot_count):
    group_boxes = [FIRST_BOX, WRONG_BOX, WRONG_BOX]
    layers = [[FIRST_BOX, WRONG_BOX, SECOND_BOX, *group_boxes], [SECOND_BOX, FIRST_BOX, WRONG_BOX, *group_boxes]]
    queries = Queries(np.ones((2, 6, 4), np.float32), np.float32(layers), np.zeros((2, 6), np.float32))
    is_present = target_count > 0
    targets = make_targets([FIRST_BOX, SECOND_BOX][:target_count], slot_count)
    losses = compute_losses(queries, np.array([is_present, True, False]), targets)
    expected = dict.fromkeys(["giou", "l1", "dice", "mask"], 0) | {
        "class": target_count * POSITIVE_LOSS + (3 - target_count) * NEGATIVE_LOSS,
        "groups": is_present * POSITIVE_LOSS + NEGATIVE_LOSS,
        "alignment": is_present * np.log(2),
    }
    assert {name: float(loss) for name, loss in losses.items()} == pytest.approx(expected, abs=1e-5)


def test_masks_decide_the_matching_of_targets_with_equal_boxes():
    masks = np.uint8([[1, 1, 0, 0], [0, 0, 1, 0]])
    mask_logits = np.float32(40.0 * masks[[1, 1, 0, 0, 0, 0]] - 20)
    queries = Queries(np.stack([mask_logits] * 2), np.float32([[FIRST_BOX] * 6] * 2), np.zeros((2, 6), np.float32))
    targets = make_targets([FIRST_BOX] * 2, 2, 255 * masks.reshape(2, 2, 2))
    losses = compute_losses(queries, np.array([True, True, False]), targets)
    assert [losses["dice"], losses["mask"]] == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.parametrize("query_count", [4, 6])
@given(seed=st.integers(0, 10**6), target_count=st.integers(0, 4))
def test_matching_has_the_lowest_total_cost(query_count, seed, target_count):
    costs = np.random.default_rng(seed).integers(-5, 5, (4, query_count)).astype(np.float32)  # with many ties
    query_indices = np.asarray(match_targets_jit(costs, np.arange(4) < target_count))
    assert len(set(query_indices)) == 4
    expected_cost = costs[linear_sum_assignment(costs[:target_count])].sum()
    assert costs[np.arange(target_count), query_indices[:target_count]].sum() == expected_cost


@pytest.mark.parametrize("cost", [np.nan, np.inf, -np.inf])
def test_matching_terminates_on_costs_that_are_not_finite(cost):
    assert sorted(match_targets_jit(np.full((4, 4), cost, np.float32), np.ones(4, bool)).tolist()) == [0, 1, 2, 3]
