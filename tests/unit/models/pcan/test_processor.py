"""PCAN's canvases, targets and predictions."""

import numpy as np
import pytest
import shapely
from helpers.tiny_models import replace_recipe
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from refseg_jax import UserError
from refseg_jax.data.records import AnnotatedObject, Example, Record
from refseg_jax.models.contrastive.config import ContrastConfig
from refseg_jax.models.pcan.config import PcanConfig
from refseg_jax.models.registry import build_processor
from refseg_jax.structures import masks
from refseg_jax.training.config import load_config

PAPER_RATIOS = 4 / 3, 3 / 2, 16 / 9
SIDE = 32  # of the images with several objects


def make_processor(**options):
    return build_processor(replace_recipe(PcanConfig(**options), contrast=ContrastConfig(groups=0)))


def make_example(targets, height=SIDE, width=SIDE):
    return Example(Record("", b"", height, width, tuple(targets), ()), "id", "text", tuple(targets))


def make_square_object(corner, side):
    mask = np.zeros((SIDE, SIDE), bool)
    mask[corner : corner + side, corner : corner + side] = True
    return AnnotatedObject(np.array([corner, corner, corner + side, corner + side], float), masks.encode(mask))


def test_paper_presets_have_tight_canvases_and_the_default_has_only_the_square():
    image_sizes = [(640, 480), (375, 500), (640, 427), (1920, 1080), (300, 300), (200, 900)]
    processor = build_processor(load_config("pcan_r50", {}).model)
    expected = [(360, 480), (480, 360), (360, 544), (360, 640), (360, 480), (640, 360)]
    assert [processor.get_canvas_size(*size) for size in image_sizes] == expected
    assert make_processor().canvas_sizes == [(640, 640)]


@given(
    st.tuples(st.integers(1, 200), st.integers(1, 200)),
    st.tuples(st.integers(1, 100), st.integers(1, 100)),
    st.lists(st.floats(1, 64), max_size=3),
)
def test_canvas_contains_the_image_and_fits_the_square(image_size, sides, ratios):
    processor = make_processor(short_side=sides[0], long_side=sides[1], aspect_ratios=tuple(ratios))
    arrays = processor.preprocess_image(Image.new("RGB", image_size, "white"))
    canvas_size = arrays["pixels"].shape[:2]
    assert np.count_nonzero(arrays["pixels"][..., 0]) == arrays["size"].prod()
    assert canvas_size == processor.get_canvas_size(*image_size)
    assert max(canvas_size) <= processor.config.padded_size


@pytest.mark.parametrize("aspect_ratios", [(), PAPER_RATIOS])
@pytest.mark.parametrize("size", [(480, 640), (640, 427), (200, 900), (50, 50)])
def test_target_mask_round_trips_through_the_processor(size, aspect_ratios):
    height, width = size
    y, x = np.indices(size) + 0.5
    mask = np.hypot(x / width - 0.7, y / height - 0.75) < 0.24
    processor = make_processor(aspect_ratios=aspect_ratios)
    target = AnnotatedObject(np.array([5.0, 5, 25, 25]), masks.encode(mask))
    arrays = processor.make_targets(make_example([target], *size), 0, None)
    outputs = {"mask": arrays["mask"].astype(np.float32) - 127.5, "box": arrays["box"], "score": np.ones(1)}
    prediction = processor.make_prediction(outputs, height, width)
    assert (prediction.mask & mask).sum() / (prediction.mask | mask).sum() > 0.99
    assert np.allclose(prediction.box, target.box)
    assert shapely.Polygon(*prediction.polygons).area == pytest.approx(mask.sum(), rel=0.01)
    assert (prediction.presence, prediction.found, len(prediction.instances)) == (None, True, 1)


@pytest.mark.parametrize(
    ("target_count", "max_instances", "expected_slots"),  # each slot's top-left corner, bottom-right corner and area
    [
        (0, 2, set()),
        (3, 1, {(0, 28, 224)}),
        (3, 2, {(16, 28, 144), (0, 12, 80)}),
        (3, 4, {(16, 28, 144), (4, 12, 64), (0, 4, 16)}),
    ],
)
def test_target_slots_cover_all_objects(target_count, max_instances, expected_slots):
    objects = [make_square_object(0, 4), make_square_object(16, 12), make_square_object(4, 8)][:target_count]
    processor = make_processor(short_side=SIDE, long_side=SIDE, max_instances=max_instances)
    arrays = processor.make_targets(make_example(objects), 0, np.random.default_rng(0))
    areas = arrays["mask"].sum((1, 2)) * processor.config.mask_stride**2 / 255
    slots = list(zip(SIDE * arrays["box"][:, 0], SIDE * arrays["box"][:, 3], areas, strict=True))
    filled_count = len(expected_slots)
    assert set(slots[:filled_count]) == expected_slots
    assert set(slots[filled_count:]) <= {(0, 0, 0)}
    assert arrays["is_target"].tolist() == [slot < filled_count for slot in range(max_instances)]


@pytest.mark.parametrize(
    ("scores", "presence", "instance_count"),
    [([0.9, 0.6, 0.1], 0.8, 2), ([0.2, 0.1, 0.1], 0.8, 1), ([0.9] * 3, 0.3, 0)],
)
def test_scores_and_presence_select_the_instances(scores, presence, instance_count):
    processor = make_processor(short_side=SIDE, long_side=SIDE, max_instances=3, presence_head=True)
    objects = [make_square_object(corner, 8) for corner in (0, 12, 24)]
    arrays = processor.make_targets(make_example(objects), 0, np.random.default_rng(0))
    mask_logits = arrays["mask"].astype(np.float32) - 127.5
    outputs = {"box": arrays["box"], "mask": mask_logits, "score": np.array(scores), "presence": np.array(presence)}
    prediction = processor.make_prediction(outputs, SIDE, SIDE)
    assert (prediction.presence, prediction.found) == (presence, instance_count > 0)
    assert [list(instance.box) for instance in prediction.instances] == (SIDE * arrays["box"][:instance_count]).tolist()
    assert prediction.mask.sum() == sum(instance.mask.sum() for instance in prediction.instances)


def test_more_instances_than_queries_are_rejected():
    with pytest.raises(UserError, match=r"max_instances must be at most queries \(12\), got 13"):
        PcanConfig(max_instances=13)
