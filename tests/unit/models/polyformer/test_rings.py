"""Holes, and the links between the vertices of a ring."""

import dataclasses

import numpy as np
import pytest
import shapely
from helpers.tiny_models import (
    POLYFORMER,
    replace_recipe,
)
from hypothesis import given
from hypothesis import strategies as st

import refseg_jax
from refseg_jax.models.polyformer.rings import RingTopology
from refseg_jax.models.polyformer.sequence import END, PADDING, POINT, SEPARATOR
from refseg_jax.models.registry import build_processor
from refseg_jax.structures import masks, polygons

HARD_SCENES = refseg_jax.open_dataset("hard_scenes", "val")


def round_trip_targets(model_config, example):
    processor = build_processor(replace_recipe(model_config, augment_probability=0.0))
    target = processor.make_targets(example, 24, np.random.default_rng(0))
    outputs = target | {"attention_sum": np.ones((1, 1))}
    return processor.make_prediction(outputs, example.record.height, example.record.width)


def test_holes_round_trip_only_if_the_config_enables_them():
    for example in [example for example in map(HARD_SCENES.__getitem__, range(120)) if example.holes]:
        with_holes, filled = (
            round_trip_targets(dataclasses.replace(POLYFORMER, holes=holes), example) for holes in (True, False)
        )
        assert (len(with_holes.holes), len(filled.holes)) == (1, 0)
        assert (with_holes.mask != example.mask).sum() <= 2
        assert (filled.mask & ~example.mask).sum() == pytest.approx(shapely.Polygon(example.holes[0]).area, abs=8)


def test_only_a_ring_inside_another_is_a_hole():
    square = np.array([[0.0, 0], [9, 0], [9, 9], [0, 9]])
    parts, holes = polygons.split_by_orientation([square, square[::-1] / 3 + 2, square[::-1] / 3 + 20])
    assert ([ring.min() for ring in parts], [ring.min() for ring in holes]) == ([0, 20], [2])


@given(st.lists(st.integers(1, 19), min_size=1, max_size=6, unique=True))
def test_nested_rings_are_filled_alternately(radii):
    rings = [20.0 + radius * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) for radius in sorted(radii, reverse=True)]
    distance = np.abs(np.indices((40, 40)) - 19.5).max(0)
    mask = masks.decode(masks.rasterize_polygons(rings[::2], 40, 40, holes=rings[1::2]))
    assert np.array_equal(mask, sum(distance < radius for radius in radii) % 2 == 1)


def test_vertex_neighbors_are_in_the_same_ring():
    topology = RingTopology.from_types(np.array([[POINT, POINT, POINT, SEPARATOR, POINT, POINT, END, PADDING]]))
    assert topology.previous_indices.tolist() == [[2, 0, 1, 3, 5, 4, 6, 7]]
    assert topology.next_indices.tolist() == [[1, 2, 0, 3, 5, 4, 6, 7]]
