"""PolyFormer's target sequences and prompts."""

import json

import jax
import numpy as np
import pytest
import shapely
from helpers.goldens import SHARED
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco

from refseg_jax.data.records import AnnotatedObject, Example, Record, summarize_example
from refseg_jax.models.polyformer import sequence
from refseg_jax.models.polyformer.config import PolyFormerConfig, PolyFormerRecipe
from refseg_jax.models.polyformer.loss import compute_sequence_loss
from refseg_jax.models.polyformer.sequence import END, PADDING, POINT, SEPARATOR
from refseg_jax.models.registry import build_processor
from refseg_jax.structures import polygons


@st.composite
def draw_ring(draw, max_vertices=150):
    """Draw a simple polygon of any size and direction, which may extend outside a 640×480 image."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    count, radius = draw(st.integers(3, max_vertices)), draw(st.sampled_from([1, 10, 200]))
    angles = (np.arange(count) + rng.uniform(0, 0.4, count)) * 2 * np.pi / count
    ring = rng.uniform(0.6, 1, (count, 1)) * radius * np.stack([np.cos(angles), np.sin(angles)], 1)
    return (ring + rng.uniform(0, (640, 480)))[:: draw(st.sampled_from([1, -1]))]


ring_lists = st.lists(draw_ring(), min_size=1, max_size=6)
BOX = np.array([10.0, 20, 300, 400])


def make_example(rings):
    target = AnnotatedObject(BOX, None, tuple(rings))
    return Example(Record("", b"", 480, 640, (target,), ()), "id", "text", (target,))


@given(ring_lists)
def test_ordered_rings_are_clockwise_and_sorted_by_distance(rings):
    result = sequence.order_rings(rings)
    starts = [np.hypot(*ring[0]) for ring in result]
    assert starts == sorted(starts)
    for ring in result:
        assert shapely.LinearRing(ring * (1, -1)).is_ccw is False
        assert np.hypot(*ring.T).argmin() == 0
        assert any(shapely.Polygon(ring).equals(shapely.Polygon(original)) for original in rings)


def test_two_rings_encode_to_the_expected_tokens():
    near, far = np.array([[0.0, 4], [4, 0], [0, 0]]), np.array([[9.0, 9], [5, 9], [5, 5]])
    types, points = sequence.encode_sequence(BOX, sequence.order_rings([far, near]), 11)
    assert types.tolist() == [*[POINT] * 5, SEPARATOR, *[POINT] * 3, END, PADDING]
    assert points[types == POINT].tolist() == [[10, 20], [300, 400], [0, 0], [4, 0], [0, 4], [5, 5], [9, 9], [5, 9]]


@given(ring_lists)
def test_tokens_round_trip(rings):
    box, decoded_rings = sequence.decode_sequence(*sequence.encode_sequence(BOX, rings, 1000))
    assert box.tolist() == BOX.tolist()
    assert all(np.allclose(actual, expected, atol=1e-3) for actual, expected in zip(decoded_rings, rings, strict=True))


@given(ring_lists, st.integers(3, 200))
def test_simplification_meets_the_limit_without_degenerate_rings(rings, limit):
    result = sequence.simplify_to_limits(rings, limit, 210)
    assert 3 <= min(map(len, result)) <= sum(map(len, result)) <= limit
    if sum(map(len, rings)) <= limit:
        assert all(np.array_equal(actual, expected) for actual, expected in zip(result, rings, strict=True))


def test_simplification_keeps_corners_and_large_parts():
    square, small_part = np.array([[0.0, 0], [90, 0], [90, 90], [0, 90]]), np.array([[99.0, 99], [100, 99], [100, 100]])
    [ring] = sequence.simplify_to_limits([polygons.densify_ring(square), small_part], 4, 210)
    assert ring.tolist() == square.tolist()


@pytest.mark.slow
@pytest.mark.shared
def test_targets_reproduce_coco_masks_within_the_token_limit():
    content, ious = json.loads((SHARED / "data" / "coco" / "instances.json").read_text()), []
    sizes = {image["id"]: (image["height"], image["width"]) for image in content["images"]}
    processor = build_processor(PolyFormerConfig(recipe=PolyFormerRecipe(augment_probability=0)))
    for annotation in content["annotations"]:
        size = sizes[annotation["image_id"]]
        rle = coco.frPyObjects(annotation["segmentation"], *size)
        rle = coco.merge(rle) if isinstance(rle, list) else rle
        if coco.area(rle) >= 1000:
            rle["counts"] = rle["counts"].decode()
            target = AnnotatedObject(BOX, rle, tuple(polygons.trace_contours(rle)[0]))
            example = Example(Record("", b"", *size, (target,), ()), "id", "text", (target,))
            arrays = processor.make_targets(example, 210, np.random.default_rng(0))
            _, rings = sequence.decode_sequence(arrays["types"], arrays["points"] * size[::-1])
            assert END in arrays["types"]
            decoded_rle = coco.merge(coco.frPyObjects([ring.ravel().tolist() for ring in rings], *size))
            ious.append(coco.iou([decoded_rle], [rle], [False]).item())
    assert len(ious) > 1000
    assert np.mean(ious) >= 0.99


def test_resampling_covers_the_complete_ring():
    [ring] = sequence.resample_rings([np.array([[0.0, 0], [50, 0], [50, 50], [0, 50]])], 25)
    assert np.allclose(ring, [[0, 0], [25, 0], [50, 0], [50, 25], [50, 50], [25, 50], [0, 50], [0, 25]])


@given(ring_lists, st.integers(0, 99))
def test_target_length_fits_any_augmented_target(rings, seed):
    processor = build_processor(PolyFormerConfig())
    length = processor.get_target_length([summarize_example("", tuple(rings))])
    bucketed, full_length = (
        processor.make_targets(make_example(rings), size, np.random.default_rng(seed)) for size in (length, 210)
    )
    assert np.array_equal(bucketed["points"], full_length["points"][:length])
    assert (bucketed["types"] == END).sum() == 1
    assert 0 <= bucketed["points"].min() <= bucketed["points"].max() <= 1


def test_loss_ignores_invalid_rows_and_tokens_after_a_box_only_target():
    processor = build_processor(PolyFormerConfig())
    targets = jax.tree.map(
        lambda x: np.stack([x, x]), processor.make_targets(make_example([]), 8, np.random.default_rng(0))
    )

    def compute_loss(logits, points):
        return compute_sequence_loss(logits, points, targets, np.array([True, False]), PolyFormerConfig())["loss"]

    for gradient in jax.jit(jax.grad(compute_loss, (0, 1)))(np.zeros((2, 8, 3)), np.full((2, 8, 2), 0.5)):
        assert np.abs(gradient).sum(-1).astype(bool).tolist() == [[True] * 2 + [False] * 6, [False] * 8]


@pytest.mark.parametrize(
    ("expression", "cleaned"),
    [("?!Man/<person>-x ", "man person x"), ("a\tb\n", "a b"), ("w " * 99, " ".join("w" * 80))],
)
def test_prompt_contains_the_cleaned_expression(expression, cleaned):
    prompt = build_processor(PolyFormerConfig()).format_prompt(expression)
    assert prompt == f'which region does the text " {cleaned} " describe?'
