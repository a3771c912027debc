"""The `hard_scenes` dataset."""

import hashlib
import math
import re

import numpy as np
import pytest
import shapely

import refseg_jax
from refseg_jax.data.synthetic.scenes import COLORS

DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "top": (0, -1), "above": (0, -1), "bottom": (0, 1), "below": (0, 1)}
# Shapes are rotated, distorted and split, so only the expressions that name the target by color are checked.
COLOR_EXPRESSION = re.compile(r"the (?:(left|right|top|bottom)\w* )?(\w+) shape(?: (\w+)(?: of)? the (\w+) .*)?")


@pytest.fixture(scope="module")
def examples():
    return list(refseg_jax.open_dataset("hard_scenes", "val"))


def compute_center(annotation):
    return (annotation.box[:2] + annotation.box[2:]) / 2


def identify_color(annotation, image):
    point = shapely.Polygon(annotation.parts[0], annotation.holes).buffer(-1).representative_point()
    pixel = image[int(point.y), int(point.x)].astype(float)
    return max(COLORS, key=lambda name: pixel @ COLORS[name] / np.linalg.norm(COLORS[name]))


def find_nearest(candidates, anchor):
    return min(candidates, key=lambda candidate: math.dist(compute_center(candidate), compute_center(anchor)))


def test_hard_scenes_match_the_checksum_of_the_documented_results(examples):
    description = " ".join(f"{example.expression} {example.box.round().tolist()}" for example in examples)
    assert hashlib.sha256(description.encode()).hexdigest()[:12] == "17f93977e748"


def test_hard_scenes_contain_holes_occlusions_relations_and_textures(examples):
    assert np.mean([bool(example.holes) for example in examples]) > 0.15
    assert np.mean([len(example.polygons) > 1 for example in examples]) > 0.15
    assert np.mean([example.expression.count("the") > 1 for example in examples]) > 0.15
    assert all(len(np.unique(example.image[example.mask], axis=0)) > 10 for example in examples)


def test_colors_superlatives_and_relations_identify_the_target(examples):
    checked_count = 0
    for example in examples:
        match = COLOR_EXPRESSION.fullmatch(example.expression)
        if not match:
            continue
        superlative, color, relation, anchor_color = match.groups()
        objects_by_color = {}
        for annotation in example.record.objects:
            objects_by_color.setdefault(identify_color(annotation, example.image), []).append(annotation)
        candidates, anchors = objects_by_color[color], objects_by_color.get(anchor_color, [])
        if relation == "nearest":
            assert any(find_nearest(candidates, anchor) is example.target for anchor in anchors), example
            continue

        direction = DIRECTIONS.get(superlative or relation, (0, 0))
        coordinates = np.array([compute_center(candidate) @ direction for candidate in candidates])
        assert candidates[coordinates.argmax()] is example.target, example
        assert (len(candidates) > 1) == bool(superlative or relation), example
        if relation:
            second_highest, highest = np.sort(coordinates)[-2:]
            assert any(second_highest < compute_center(anchor) @ direction < highest for anchor in anchors), example
        checked_count += 1
    assert checked_count > 200


def test_mask_area_equals_polygon_area_minus_hole_area(examples):
    for example in examples[:100]:
        polygon_area = sum(shapely.Polygon(ring).area for ring in example.polygons)
        hole_area = sum(shapely.Polygon(ring).area for ring in example.holes)
        assert example.mask.sum() == pytest.approx(polygon_area - hole_area, rel=0.08)


def test_corpus_contains_every_word(examples):
    corpus = refseg_jax.open_dataset("hard_scenes", "val").get_corpus()
    assert {word for example in examples for word in example.expression.split()} <= set(" ".join(corpus).split())
