"""Polygon geometry, against Shapely, SciPy and scikit-image."""

import numpy as np
import pytest
import shapely
import skimage.draw
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage

from refseg_jax.structures import masks, polygons

COORDINATES = st.integers(0, 400).map(lambda eighths: eighths / 8)
RINGS = st.lists(st.tuples(COORDINATES, COORDINATES), min_size=3, max_size=12).map(np.array)


@given(arrays(bool, (9, 12)))
def test_traced_contours_enclose_exactly_the_mask(mask):
    parts, holes = polygons.trace_contours(masks.encode(mask))
    y, x = np.indices(mask.shape) + 0.5

    def count_enclosing_rings(rings):
        return sum((shapely.contains_xy(shapely.Polygon(ring), x, y) for ring in rings), np.zeros(mask.shape))

    assert np.array_equal(count_enclosing_rings(parts) - count_enclosing_rings(holes), mask)
    assert sum(map(polygons.compute_signed_area, parts + holes)) == mask.sum()
    assert len(parts) == ndimage.label(mask)[1]


@given(RINGS)
def test_clipped_convex_ring_has_the_area_of_its_intersection_with_the_image(ring):
    hull = shapely.MultiPoint(ring - 10).convex_hull.buffer(0.5, quad_segs=1)
    clipped = polygons.clip_to_image(np.array(hull.exterior.coords)[:-1], 20, 30)
    expected_area = (hull & shapely.box(0, 0, 30, 20)).area
    assert abs(polygons.compute_signed_area(clipped)) == pytest.approx(expected_area, abs=1e-9)
    assert ((clipped > -1e-9) & (clipped < np.add((30, 20), 1e-9))).all()


@given(RINGS)
def test_densify_ring_preserves_the_path_with_edges_of_at_most_one_pixel(ring):
    dense = polygons.densify_ring(ring)
    assert shapely.LinearRing(dense).length == pytest.approx(shapely.LinearRing(ring).length)
    assert polygons.compute_signed_area(dense) == pytest.approx(polygons.compute_signed_area(ring), abs=1e-6)
    assert np.abs(polygons.compute_edges(dense)).max() <= 1 + 1e-9


def test_drop_close_vertices_measures_from_the_last_retained_vertex():
    vertices = np.array([[x, 0.0] for x in (0, 3, 5, 6, 9, 12)])
    assert polygons.drop_close_vertices(vertices, 5)[:, 0].tolist() == [0, 6, 12]


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(-4, 16), st.integers(-4, 16)), min_size=1, max_size=9))
def test_fill_ring_matches_scikit_image(vertices):
    ring = np.array(vertices)
    assert np.array_equal(polygons.fill_ring(ring, 12), skimage.draw.polygon2mask((12, 12), ring[:, ::-1]))
