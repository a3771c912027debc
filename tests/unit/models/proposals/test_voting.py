"""Assigning proposals to objects, and turning their probabilities into boxes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from refseg_jax.models.proposals.config import ProposalConfig
from refseg_jax.models.proposals.head import BoxHead, Proposals, Selection
from refseg_jax.models.proposals.loss import assign_proposals, compute_box_loss, compute_selection_loss
from refseg_jax.models.proposals.voting import compute_support, vote_boxes
from refseg_jax.structures.boxes import compute_iou

LEFT, RIGHT = [0.0, 0.2, 0.4, 0.8], [0.6, 0.0, 1.0, 0.5]


def make_proposals(boxes, valid_mask=None):
    """Return the proposals of one image, each located at the center of its box."""
    boxes = jnp.array([boxes])
    valid_mask = jnp.array([valid_mask or [True] * boxes.shape[1]])
    centers, overlaps = (boxes[..., :2] + boxes[..., 2:]) / 2, compute_iou(boxes[:, :, None], boxes[:, None])
    return Proposals(centers, valid_mask, boxes, jnp.full(valid_mask.shape, 20.0), overlaps, None, None)


def test_agreeing_proposals_outvote_the_single_most_probable_one():
    proposals = make_proposals([[0.0, 0.2, 0.38, 0.8], [0.0, 0.2, 0.42, 0.8], RIGHT])
    probabilities = jnp.array([[0.3, 0.3, 0.4]])
    boxes = vote_boxes(proposals, probabilities, 2)
    np.testing.assert_allclose(boxes[0], [LEFT, RIGHT], atol=1e-6)
    np.testing.assert_allclose(compute_support(proposals, probabilities, boxes)[0], [0.6, 0.4], atol=1e-6)


def test_more_boxes_than_objects_are_finite():
    assert np.isfinite(vote_boxes(make_proposals([LEFT, LEFT]), jnp.array([[0.5, 0.5]]), 4)).all()


def test_an_object_is_assigned_to_its_valid_proposals():
    proposals = make_proposals([LEFT, RIGHT, LEFT], [True, True, False])
    np.testing.assert_allclose(assign_proposals(proposals, jnp.array([[LEFT, RIGHT]]))[0], np.eye(2, 3), atol=1e-3)


def test_box_loss_is_zero_for_exact_proposals_and_ignores_padding():
    objects = jnp.array([[LEFT, RIGHT, [0.0] * 4]])
    assert compute_box_loss(make_proposals([LEFT, RIGHT]), objects)[0] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize(
    ("targets", "expected"),
    [([LEFT], -np.log(0.8)), ([LEFT, RIGHT], -np.log(0.8 * 0.2) / 2), ([[0.0] * 4], 0)],
    ids=["one", "several", "none"],
)
def test_selection_loss_is_the_cross_entropy_of_the_targets(targets, expected):
    selection = Selection(jnp.log(jnp.array([[[0.8, 0.2]]])), None)
    actual = compute_selection_loss(make_proposals([LEFT, RIGHT]), selection, jnp.array([targets]))
    assert actual[0] == pytest.approx(expected, abs=1e-3)


def test_locations_are_fractions_of_the_unpadded_image():
    head, feature_map = BoxHead(ProposalConfig(layers=1, width=4)), np.ones((1, 2, 4, 3), np.float32)
    proposals, _ = jax.jit(head.init_with_output)(jax.random.key(0), feature_map, None, jnp.array([[2.5, 2]]))
    assert proposals.valid_mask[0].tolist() == [True, True, True, False] * 2
    np.testing.assert_allclose(proposals.centers[0, 4:6], [[0.2, 0.75], [0.6, 0.75]], atol=1e-6)
