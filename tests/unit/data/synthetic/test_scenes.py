"""The `scenes` dataset."""

import hashlib

import numpy as np
import pytest
import shapely

import refseg_jax
from refseg_jax.data.synthetic import scenes
from refseg_jax.data.synthetic.base import IMAGE_SIZE

SUPERLATIVES = {"leftmost": (min, 0), "rightmost": (max, 0), "top": (min, 1), "bottom": (max, 1)}  # reduction, axis


@pytest.fixture(scope="module")
def examples():
    return list(refseg_jax.open_dataset("scenes", "val"))


def identify_shape(annotation):
    ring = annotation.parts[0]
    unit_ring = (ring - ring.min(0)) / np.ptp(ring, axis=0)
    return next(
        name for name, shape in scenes.SHAPES.items() if len(shape) == len(ring) and np.allclose(shape, unit_ring)
    )


def read_color(annotation, image):
    point = shapely.Polygon(annotation.parts[0]).buffer(-2).representative_point()
    return tuple(image[int(point.y), int(point.x)])


def filter_by_word(candidates, word, image):
    """Return the `candidates` that match `word`, using only the pixels and the polygons."""
    if word in scenes.SHAPES:
        return [candidate for candidate in candidates if identify_shape(candidate) == word]
    if word in scenes.COLORS:
        return [candidate for candidate in candidates if read_color(candidate, image) == scenes.COLORS[word]]
    if word in SUPERLATIVES:
        select, axis = SUPERLATIVES[word]
        return [select(candidates, key=lambda candidate: candidate.box[axis] + candidate.box[axis + 2])]
    return candidates


def test_scenes_match_the_checksum_of_the_documented_results(examples):
    description = " ".join(f"{example.expression} {example.box.round().tolist()}" for example in examples)
    assert hashlib.sha256(description.encode()).hexdigest()[:12] == "d1d894f597b2"


def test_scenes_vary_in_object_count_size_shape_and_color(examples):
    annotations = [annotation for example in examples for annotation in example.record.objects]
    widths = np.array([annotation.box[2] - annotation.box[0] for annotation in annotations]) / IMAGE_SIZE
    polygons = (shapely.Polygon(annotation.parts[0]) for annotation in annotations)
    assert len(examples) >= 500
    assert {len(example.record.objects) for example in examples} == {3, 4, 5}
    assert 1.5 * widths.min() < widths.max() <= 0.45
    assert len(set(map(identify_shape, annotations))) >= 5
    assert any(polygon.area < 0.9 * polygon.convex_hull.area for polygon in polygons)
    assert len({tuple(example.image[example.mask][0]) for example in examples}) == 6


def test_each_expression_matches_only_its_target(examples):
    for example in examples:
        candidates = example.record.objects
        for word in reversed(example.expression.split()):
            candidates = filter_by_word(candidates, word, example.image)
        assert [candidate is example.target for candidate in candidates] == [True], example


def test_validation_shares_its_vocabulary_but_no_image_with_training(examples):
    training = refseg_jax.open_dataset("scenes", "train")
    training_images = {training.read_record(index).encoded_image for index in range(300)}
    assert not {example.record.encoded_image for example in examples} & training_images
    words = {word for example in examples for word in example.expression.split()}
    assert words <= set(" ".join(training.get_corpus()).split())


def test_prior_boxes_are_the_other_objects(examples):
    for example in examples[:30]:
        expected = np.array([other.box for other in example.record.objects if other is not example.target])
        assert example.prior_boxes == pytest.approx(expected)
