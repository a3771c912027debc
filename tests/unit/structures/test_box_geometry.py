"""Box overlap, box formats and non-maximum suppression."""

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from refseg_jax.structures import boxes
from refseg_jax.structures.nms import apply_nms

COORDINATES = st.integers(0, 400).map(lambda eighths: eighths / 8)
BOXES = arrays(float, (2, 2), elements=COORDINATES).map(lambda corners: np.sort(corners, 0).ravel())


@given(BOXES, BOXES)
def test_iou_matches_shapely(box, other_box):
    first, second = shapely.box(*box), shapely.box(*other_box)
    expected = (first & second).area / (first | second).area if first.area and second.area else 0
    assert boxes.compute_iou(box, other_box) == pytest.approx(expected)
    assert boxes.compute_pair_iou(box, other_box) == pytest.approx(expected)


@given(BOXES)
def test_format_conversions_round_trip(box):
    assert np.allclose(boxes.cxcywh_to_xyxy(boxes.xyxy_to_cxcywh(box)), box)
    assert np.allclose(boxes.xywh_to_xyxy(boxes.xyxy_to_xywh(box)), box)


def test_nms_retains_other_labels_and_ties():
    detections = np.array([[0, 0, 10, 10], [0, 0, 10, 9], [0, 0, 10, 9], [20, 20, 30, 30], [40, 40, 50, 50]], float)
    scores, labels = np.array([0.9, 0.8, 0.7, 0.7, 0.1]), np.array([1, 1, 2, 1, 1])
    assert apply_nms(detections, scores, labels, 0.6, limit=2).tolist() == [0, 2, 3]
