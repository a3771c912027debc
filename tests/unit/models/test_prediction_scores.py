"""The confidence scores that PolyFormer's and PCAN's processors compute from the network's outputs."""

import numpy as np
import pytest
from helpers.tiny_models import PCAN, POLYFORMER

from refseg_jax.models.polyformer.processor import compute_fraction_inside
from refseg_jax.models.polyformer.sequence import END, PADDING, POINT
from refseg_jax.models.registry import build_processor


def test_polyformer_score_combines_box_iou_and_attention_inside_the_box():
    attention = np.zeros((8, 2, 2))
    attention[:6] = [[0.1, 0.2], [0.1, 0.0]]
    points = np.array([(0, 0), (0.75, 0.5), (0, 0), (0.5, 0), (0, 0.5), (0, 0), (0, 0), (0, 0)])
    outputs = {"types": np.array([POINT] * 5 + [END, PADDING, PADDING]), "points": points, "attention": attention}
    outputs["attention_sum"] = attention.sum(0)
    prediction = build_processor(POLYFORMER).make_prediction(outputs, 40, 80)
    assert prediction.score == pytest.approx(2 / 3 * ((0.1 + 0.2 / 2) / 0.4) ** 0.25)
    assert prediction.attention.shape == (3, 2, 2)


def test_attention_fraction_inside_a_box_equals_a_sum_over_pixels():
    attention = np.random.default_rng(0).random((4, 5))
    pixels = np.kron(attention, np.ones((25, 20)))
    expected = pixels[30:41, 13:90].sum() / pixels.sum()
    assert compute_fraction_inside(attention, np.array([0.13, 0.3, 0.9, 0.41])) == pytest.approx(expected)


def test_pcan_score_combines_box_iou_and_query_probability():
    logits = np.full((8, 8), -1, np.float32)
    logits[:, :4] = 1
    outputs = {"mask": logits[None], "box": np.array([[0, 0, 0.25, 1]]), "score": np.array([0.8])}
    assert build_processor(PCAN).make_prediction(outputs, 24, 32).score == pytest.approx(0.8 / 2)
