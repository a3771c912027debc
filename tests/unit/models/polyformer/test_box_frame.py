"""Decoding in the frame of a box, and the evenly spaced polygons that it trains on."""

import numpy as np
import pytest
import scipy.ndimage
import shapely

from refseg_jax.models.polyformer.box_frame import crop_features, to_box_frame, to_image_frame
from refseg_jax.models.polyformer.sequence import END, POINT, space_rings_evenly

BOXES = np.float32([[0.1, 0.3, 0.6, 0.9], [0, 0, 1, 0.5]])
SQUARE = np.array([[0.0, 0], [4, 0], [4, 4], [0, 4]])


def test_crop_matches_scipys_bilinear_interpolation():
    feature_maps = np.random.default_rng(0).normal(size=(2, 5, 8, 1)).astype(np.float32)
    fractions = (np.arange(3) + 0.5) / 3
    for actual, feature_map, (x0, y0, x1, y1) in zip(
        crop_features(feature_maps, BOXES, 3), feature_maps, BOXES, strict=True
    ):
        rows, columns = (y0 + fractions * (y1 - y0)) * 5 - 0.5, (x0 + fractions * (x1 - x0)) * 8 - 0.5
        locations = np.meshgrid(rows, columns, indexing="ij")
        expected = scipy.ndimage.map_coordinates(feature_map[..., 0], locations, order=1, mode="nearest")
        np.testing.assert_allclose(actual[..., 0], expected, atol=1e-5)


def test_points_return_to_the_image_and_attention_keeps_its_sum():
    points = np.concatenate([BOXES.reshape(2, 2, 2), np.zeros((2, 1, 2), np.float32)], 1)
    sequence = to_box_frame({"types": np.tile([POINT, POINT, END], (2, 1)), "points": points}, BOXES)
    np.testing.assert_allclose(sequence["points"], [[[0, 0], [1, 1], [0, 0]]] * 2, atol=1e-6)
    outputs = to_image_frame(sequence | {"attention_sum": np.ones((2, 3, 3), np.float32)}, BOXES, (6, 8))
    np.testing.assert_allclose(outputs["points"], points, atol=1e-6)
    np.testing.assert_allclose(outputs["attention_sum"].sum((1, 2)), 9, rtol=1e-5)
    assert not outputs["attention_sum"][1, 3:].any()  # the second box is the top half


@pytest.mark.parametrize("seed", range(5))
def test_even_vertices_match_shapelys_interpolation(seed):
    rng = np.random.default_rng(seed)
    ring, vertex_count = rng.random((rng.integers(3, 30), 2)), int(rng.integers(3, 40))
    fractions = np.arange(vertex_count) / vertex_count
    expected = shapely.line_interpolate_point(shapely.LinearRing(ring), fractions, normalized=True)
    (actual,) = space_rings_evenly([ring], vertex_count)
    np.testing.assert_allclose(actual, shapely.get_coordinates(expected), atol=1e-9)


def test_vertices_are_divided_by_perimeter_and_tiny_rings_are_dropped():
    assert list(map(len, space_rings_evenly([SQUARE, SQUARE / 100, 3 * SQUARE], 16))) == [4, 12]
    assert space_rings_evenly([], 16) == []
