"""Augmentation, checked against the pixels: each object is painted in a color of its own."""

import pickle

import numpy as np
import pytest
from PIL import Image

from refseg_jax.data.augmentation import (
    AugmentationConfig,
    View,
    restrict_view,
    sample_view,
    transform_examples,
    transform_image,
    transform_text,
)
from refseg_jax.data.records import AnnotatedObject, Example, PriorBoxes, Record, summarize_example
from refseg_jax.io.images import encode_png
from refseg_jax.structures import masks, polygons

COLORS = [(250, 0, 0), (0, 250, 0), (0, 0, 250)]
GEOMETRY = AugmentationConfig(flip_probability=0.5, min_scale=0.5, max_scale=4)


def make_examples(rng, texts=("cup", "cups", "fork")):
    """Return a singular, a plural and an absent example in an image of three disjoint objects, each with a hole."""
    height, width = rng.integers(60, 120, 2).tolist()
    pixels, objects = np.zeros((height, width, 3), np.uint8), []
    for color, cell in zip(COLORS, rng.permutation(25), strict=False):
        top, left = cell // 5 * (height // 5), cell % 5 * (width // 5)
        mask = np.zeros((height, width), bool)
        mask[top : top + rng.integers(6, 12), left : left + rng.integers(6, 12)] = True
        mask[top + 2, left + 1] = False
        pixels[mask] = color
        rle = masks.encode(mask)
        parts, holes = polygons.trace_contours(rle)
        objects.append(AnnotatedObject(masks.compute_bounding_box(rle), rle, tuple(parts), tuple(holes)))
    record = Record("test", encode_png(Image.fromarray(pixels)), height, width, tuple(objects), ())
    priors = PriorBoxes(np.float32([objects[2].box]), np.float32([0.75]), 0.5)
    targets = [(objects[0],), (objects[0], objects[1]), ()]
    return [Example(record, str(index), text, targets[index], priors) for index, text in enumerate(texts)]


def find_color(example, color):
    return (example.image == color).all(-1)


@pytest.mark.parametrize("seed", range(4))
def test_annotations_follow_the_pixels(seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        originals = make_examples(rng)
        singular, plural, absent = examples = transform_examples(originals, sample_view(GEOMETRY, rng))
        record = singular.record
        assert singular.image.shape == (record.height, record.width, 3)
        original_ratio = originals[0].record.width / originals[0].record.height
        assert record.width / record.height == pytest.approx(original_ratio, rel=0.07)
        assert [example.id for example in examples] == ["0", "1", "2"]
        assert not absent.is_present
        np.testing.assert_array_equal(singular.mask, find_color(singular, COLORS[0]))
        np.testing.assert_array_equal(plural.mask, singular.mask | find_color(plural, COLORS[1]))
        for target, original in zip(plural.targets, originals[1].targets, strict=True):
            assert masks.compute_area(target.rle) == masks.compute_area(original.rle)
            np.testing.assert_array_equal(target.box, masks.compute_bounding_box(target.rle))
            assert masks.rasterize_polygons(target.parts, record.height, record.width, holes=target.holes) == target.rle
            assert polygons.compute_signed_area(target.parts[0]) > 0 > polygons.compute_signed_area(target.holes[0])
            summary = summarize_example("", target.parts + target.holes)
            assert summary == summarize_example("", original.parts + original.holes)

        distractor = find_color(singular, COLORS[2])
        expected_boxes = [masks.compute_bounding_box(masks.encode(distractor)).tolist()] if distractor.any() else []
        if distractor.sum() > 12 or not distractor.any():  # a narrower remnant may end at the hole
            assert singular.priors.boxes.tolist() == expected_boxes
            assert PriorBoxes.from_annotations(plural).boxes.tolist() == expected_boxes
        assert len(singular.priors.scores) == len(singular.priors.boxes)


def test_side_expression_stays_true_and_nothing_is_cropped():
    rng = np.random.default_rng(0)
    for _ in range(50):
        [original] = make_examples(rng, ["cup"])
        center = original.box[::2].mean() / original.record.width
        if abs(center - 0.5) < 0.02:
            continue
        original = Example(original.record, "0", "left cup" if center < 0.5 else "right cup", original.targets)
        view = sample_view(GEOMETRY, rng)
        [example] = transform_examples([original], view)
        assert (example.box[::2].mean() < example.record.width / 2) == (example.expression == "left cup")
        assert example.expression == transform_text(original.expression, restrict_view(view, [original.expression]))
        assert [find_color(example, color).sum() for color in COLORS] == [
            find_color(original, color).sum() for color in COLORS
        ]


def test_crop_and_padding_have_the_requested_scale():
    [*_, absent] = make_examples(np.random.default_rng(0))
    for scale in (0.5, 2):
        [example] = transform_examples([absent], View(scale=scale))
        assert example.record.width == round(absent.record.width / scale)


def test_one_unmirrorable_expression_prevents_the_flip_of_its_image():
    examples = make_examples(np.random.default_rng(0), ["left cup", "cups at 9 o'clock"])
    assert transform_examples(examples, View(is_flipped=True))[0] is examples[0]
    with pytest.raises(ValueError, match="restrict_view"):
        transform_text(examples[1].expression, View(is_flipped=True))


def test_color_changes_only_without_color_words():
    view = View(color_factors=(0.6, 1.0, 1.0))
    [example] = transform_examples(make_examples(np.random.default_rng(0), ["cup"]), view)
    assert example.image[example.mask].tolist()[0] == [150, 0, 0]
    [example] = transform_examples(make_examples(np.random.default_rng(0), ["red cup"]), view)
    assert example.image[example.mask].tolist()[0] == [250, 0, 0]


def test_flips_give_exactly_two_views_and_two_hashes():
    rng = np.random.default_rng(0)
    config = AugmentationConfig(flip_probability=0.5)
    assert config.has_finite_views
    assert not GEOMETRY.has_finite_views
    assert not AugmentationConfig(color_jitter=0.1).has_finite_views
    assert {sample_view(AugmentationConfig(), rng) for _ in range(20)} == {View()}
    assert {sample_view(config, rng) for _ in range(20)} == {View(), View(is_flipped=True)}

    examples = make_examples(rng)
    record = examples[0].record
    flipped = pickle.loads(pickle.dumps(transform_examples(examples, View(is_flipped=True))[0]))
    np.testing.assert_array_equal(flipped.image, examples[0].image[:, ::-1])
    assert transform_image(record, View()) is record
    assert record.content_hash != flipped.record.content_hash
    assert transform_image(record, View(is_flipped=True)).content_hash == flipped.record.content_hash
