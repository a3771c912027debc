"""PAM's negative boxes, and CLUM's groups and alignment loss."""

import jax
import numpy as np
import pytest
import shapely
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.special import log_softmax

from refseg_jax.data.records import AnnotatedObject, Example, PriorBoxes, Record
from refseg_jax.models.contrastive import groups as contrastive
from refseg_jax.models.contrastive.config import ContrastConfig
from refseg_jax.models.contrastive.negatives import select_negatives
from refseg_jax.models.registry import build_processor
from refseg_jax.structures import boxes
from refseg_jax.training.config import load_config

KEY = jax.random.key(0)
select_negatives_jit = jax.jit(select_negatives, static_argnums=4)
NO_PRIORS = np.zeros((4, 4), np.float32), np.zeros(4, bool)


side_lengths = st.floats(-3, 0).map(lambda power: 10**power)
target_boxes = st.builds(
    lambda w, h, x, y: np.float32([x * (1 - w), y * (1 - h), x * (1 - w) + w, y * (1 - h) + h]),
    *(side_lengths, side_lengths, st.floats(0, 1), st.floats(0, 1)),
)


def compute_shapely_iou(box1, box2):
    first, second = shapely.box(*box1), shapely.box(*box2)
    return (first & second).area / (first | second).area


@given(target_boxes, st.integers(0, 10**6))
@example(np.float32([0, 0, 1, 1]), 0)  # fills the image
@example(np.float32([0.999, 0.999, 1, 1]), 0)  # tiny, in a corner
@example(np.float32([0, 0, 1, 0.002]), 0)  # thin, along an edge
@example(np.float32([0.5, 0, 0.501, 1]), 0)
def test_random_negatives_satisfy_equation_3(target, seed):
    negatives, filled = select_negatives_jit(jax.random.key(seed), target, *NO_PRIORS, ContrastConfig())
    assert filled.all()
    for x0, y0, x1, y1 in np.asarray(negatives, np.float64):
        assert 0 <= x0 < x1 <= 1
        assert 0 <= y0 < y1 <= 1
        assert 0.1 < compute_shapely_iou((x0, y0, x1, y1), target) < 0.3
        assert 0.5 < (y1 - y0) / (x1 - x0) / ((target[3] - target[1]) / (target[2] - target[0])) < 1.5


@given(target_boxes)
@example(np.float32([0.2, 0.2, 0.5, 0.5]))
def test_negatives_satisfy_equation_3_with_the_image_aspect(target):
    negatives, filled = map(
        np.asarray, select_negatives_jit(KEY, target, *NO_PRIORS, ContrastConfig(aspect_of="image"))
    )
    if 0.5 < (target[3] - target[1]) / (target[2] - target[0]) < 2:  # no square box overlaps a thin target enough
        assert filled.all()
    for x0, y0, x1, y1 in negatives[filled]:
        assert 0.1 < compute_shapely_iou((x0, y0, x1, y1), target) < 0.3
        assert 0.5 < (y1 - y0) / (x1 - x0) < 1.5


def test_target_without_area_gets_no_negatives_and_no_nan():
    negatives, filled = select_negatives_jit(KEY, np.float32([0.5, 0.2, 0.5, 0.4]), *NO_PRIORS, ContrastConfig())
    assert not filled.any()
    assert np.isfinite(negatives).all()


def make_example(target, priors=None, others=(), size=(100, 100)):
    return Example(Record("", b"", *size, (target, *map(AnnotatedObject, others)), ()), "id", "text", (target,), priors)


TARGET = np.array([10.0, 10, 50, 50])
DETECTED = np.array([[12.0, 12, 50, 50], [60, 60, 90, 90], [10, 10, 50, 29], [70, 0, 80, 10]])
ANNOTATED = np.array([[0.0, 60, 20, 90]])
# The rows of the paper's tables 2 to 4: the options, the selected priors, the filled slots and the loss weight.
ABLATIONS = {
    "w/o PAM & CL": ({"priors": "none", "fill": "free", "weight": "0"}, [], 6, 0),
    "w/o PAM, GT": ({"priors": "none", "fill": "free"}, [], 6, 1),
    "w/o CL": ({"weight": "0"}, DETECTED[1:3], 6, 0),
    "full": ({}, DETECTED[1:3], 6, 1),
    "GT + C.R.": ({"priors": "none"}, [], 6, 1),
    "GT + GLIP": ({"fill": "none"}, DETECTED[1:3], 3, 1),
    "GT + COCO + C.R.": ({"priors": "annotations"}, ANNOTATED, 6, 1),
    "2 boxes": ({"boxes": "2"}, DETECTED[1:2], 2, 1),
    "8 boxes, 4 groups": ({"boxes": "8", "groups": "4"}, DETECTED[1:3], 8, 1),
    "a lower threshold": ({"score_threshold": "0.1"}, DETECTED[1:], 6, 1),
}


@pytest.mark.parametrize(("options", "expected_priors", "filled", "weight"), ABLATIONS.values(), ids=ABLATIONS)
def test_ablation_options_select_the_expected_negatives(options, expected_priors, filled, weight):
    overrides = {f"model.recipe.contrast.{key}": value for key, value in (options | {"jitter": "0"}).items()}
    config = load_config("pcan_r50", overrides).model
    labeled = make_example(
        AnnotatedObject(TARGET), PriorBoxes(DETECTED, np.array([0.9, 0.8, 0.4, 0.2]), 0.35), ANNOTATED
    )
    arrays = jax.tree.map(lambda x: x[None], build_processor(config).make_targets(labeled, 0, None))
    groups = jax.jit(contrastive.make_instance_groups, static_argnums=2)(KEY, arrays, config.recipe.contrast)
    group_boxes = 100 * np.asarray(boxes.cxcywh_to_xyxy(groups.boxes[0]))
    assert (len(group_boxes), config.recipe.contrast.weight) == (int(options.get("groups", 3)), weight)
    assert (groups.slot_mask.sum(-1) == filled).all()
    assert np.allclose(group_boxes[:, : 1 + len(expected_priors)], [TARGET, *expected_priors], atol=1e-3)
    near = [0.1 < compute_shapely_iou(box, TARGET) < 0.3 for box in group_boxes[0, 1 + len(expected_priors) : filled]]
    assert all(near) == (options.get("fill") != "free")


@pytest.mark.parametrize("max_instances", [1, 3])
@pytest.mark.parametrize("target_count", [0, 2])
def test_no_target_is_a_negative(target_count, max_instances):
    overrides = {"model.recipe.contrast.jitter": "0", "model.recipe.contrast.fill": "none"}
    config = load_config("pcan_r50", overrides | {"model.max_instances": str(max_instances)}).model
    objects = tuple(map(AnnotatedObject, DETECTED[[0, 1, 3]]))
    priors = PriorBoxes(DETECTED[[0, 1, 3]], np.ones(3), 0.35)
    labeled = Example(Record("", b"", 100, 100, objects, ()), "id", "text", objects[:target_count], priors)
    arrays = jax.tree.map(lambda x: x[None], build_processor(config).make_targets(labeled, 0, np.random.default_rng(0)))
    groups = jax.jit(contrastive.make_instance_groups, static_argnums=2)(KEY, arrays, config.recipe.contrast)
    group_boxes, slot_mask = (
        100 * boxes.cxcywh_to_xyxy(np.asarray(groups.boxes[0, 0])),
        np.asarray(groups.slot_mask[0, 0]),
    )
    assert slot_mask[0] == (target_count > 0)
    np.testing.assert_allclose(group_boxes[1:][slot_mask[1:]], priors.boxes[target_count:], atol=1e-3)


def test_random_negatives_avoid_the_other_targets():
    target = np.float32([0.2, 0.2, 0.5, 0.5])
    other_targets, _ = select_negatives_jit(KEY, target, *NO_PRIORS, ContrastConfig())
    negatives, filled = select_negatives_jit(KEY, target, *NO_PRIORS, ContrastConfig(), other_targets)
    assert filled.all()
    assert max(compute_shapely_iou(box, other) for box in negatives.tolist() for other in other_targets.tolist()) <= 0.5


def test_jitter_is_bounded_and_differs_between_groups():
    arrays = {
        "box": np.float32([[0.3, 0.3, 0.7, 0.5]] * 200),
        "priors": np.zeros((200, 1, 4)),
        "confident": np.zeros((200, 1), bool),
    }
    first = jax.jit(contrastive.make_groups, static_argnums=2)(KEY, arrays, ContrastConfig()).boxes[:, :, 0]
    assert np.allclose(np.abs(first - np.array([0.5, 0.4, 0.4, 0.2])).max((0, 1)), [0.04, 0.02, 0.08, 0.04], rtol=0.03)
    assert len(np.unique(first[0, :, 0])) == 3


def test_alignment_loss_is_equation_4():
    rng = np.random.default_rng(0)
    matched, states = rng.normal(size=(1, 5)), rng.normal(size=(1, 2, 4, 5))
    cosines = states[0] @ matched[0] / np.linalg.norm(states[0], axis=-1) / np.linalg.norm(matched)
    expected = -log_softmax(cosines[:, :3] / 0.2, axis=-1)[:, 0].mean()
    assert contrastive.compute_alignment_loss(matched, states, np.arange(4) < 3, 0.2) == pytest.approx(
        expected, rel=1e-5
    )
