"""Candidate selection and description, against arithmetic."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from refseg_jax.models.cascade import candidates
from refseg_jax.models.cascade.config import CascadeConfig, CascadeRecipe
from refseg_jax.models.cascade.processor import make_targets, make_zero_features
from refseg_jax.models.cascade.words import make_queries, mirror_words, split_words
from refseg_jax.structures.boxes import compute_iou


@given(st.integers(0, 10**6))
def test_candidates_are_distinct_and_include_a_tiny_best_match(seed):
    rng = np.random.default_rng(seed)
    boxes = np.sort(rng.random((200, 2, 2)), axis=1).reshape(-1, 4)
    objectness, logits = rng.normal(size=200), rng.normal(size=(200, 3))
    boxes[7], objectness[7], logits[7, 0] = (0.5, 0.5, 0.51, 0.51), -9, 9
    indices = candidates.select_candidates(boxes, objectness, logits, 16)
    assert (indices[0], len(set(indices))) == (7, 16)
    assert np.triu(compute_iou(boxes[indices, None], boxes[indices]), 1).max() <= candidates.MAX_CANDIDATE_IOU


def test_query_logits_are_pooled_on_inside_and_around_a_candidate():
    person, duplicate, hat = (0.1, 0.1, 0.4, 0.9), (0.1, 0.1, 0.4, 0.85), (0.2, 0.1, 0.3, 0.2)
    neighbor, distant = (0.41, 0.5, 0.6, 0.9), (0.8, 0.1, 0.9, 0.2)
    boxes, logits = np.array([person, duplicate, hat, neighbor, distant]), np.array([[-5.0], [-4], [-3], [-2], [-1]])
    pooled = candidates.pool_query_logits(boxes, logits, np.array([0, 4]))
    assert pooled[:, 0].tolist() == [[-4, -3, -2], [-1, candidates.MIN_LOGIT, candidates.MIN_LOGIT]]


def test_colors_follow_the_upper_and_lower_parts_of_a_box():
    image = Image.new("RGB", (200, 100), "white")
    image.paste("red", (0, 0, 100, 50))
    image.paste("blue", (0, 50, 100, 100))
    boxes = np.array([[0, 0, 0.5, 1], [0.5, 0, 1, 1], [0.9, 0.9, 0.9, 0.9]])
    colors = candidates.compute_window_weights(boxes, candidates.COLOR_GRID_SIZE) @ candidates.compute_color_map(image)
    red, blue, white = 0, candidates.HUES.tolist().index(220), candidates.COLOR_CHANNELS - 2
    assert colors[:, 1:].argmax(-1).tolist() == [[red, blue], [white, white], [white, white]]
    np.testing.assert_allclose(colors[..., :-1].sum(-1), 1, atol=1e-5)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("Top-LEFT dog, rightmost.", "top right dog leftmost"),
        ("the brightest dog", "the brightest dog"),
        ("topleft dog", None),
        ("dog at 9 o'clock", None),
        ("dog on rigth", None),
    ],
)
def test_mirroring_swaps_only_complete_words(expression, expected):
    assert mirror_words(split_words(expression)) == (expected and expected.split())


def test_queries_are_the_expression_its_words_and_its_bigrams():
    assert make_queries(split_words("a  red cup!")) == ["a red cup", "a", "red", "cup", "a", "a red", "red cup"]
    assert make_queries(split_words("")) == ["", "", ""]


@pytest.mark.parametrize("is_mirrorable", [True, False])
def test_flip_mirrors_boxes_and_words_together(is_mirrorable):
    config = CascadeConfig(candidates=4, recipe=CascadeRecipe(flip_probability=1, target_drop_probability=0))
    features, box = make_zero_features(config), np.array([0.125, 0.25, 0.5, 0.75])
    features["boxes"][2] = features["instance_boxes"][1] = box
    if is_mirrorable:
        features["mirrored_word_embeddings"] = features["word_embeddings"] + 1
    targets = make_targets(features, box[None], config, np.random.default_rng(0))
    expected_box = [0.5, 0.25, 0.875, 0.75] if is_mirrorable else box.tolist()
    assert targets["boxes"][2].tolist() == targets["instance_boxes"][1].tolist() == expected_box
    assert targets["word_embeddings"][0, 0] == is_mirrorable
    assert targets["candidate_ious"].tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("target_count", [0, 1, 2])
def test_each_target_labels_only_its_best_instance_candidate(target_count):
    config = CascadeConfig(candidates=4, instance_candidates=4)
    features, target_boxes = make_zero_features(config), np.array([[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]])
    boxes = np.float32([[0, 0, 1, 1], [0, 0, 0.5, 0.375], [0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]])
    features |= {"boxes": boxes, "instance_boxes": boxes}
    targets = make_targets(features, target_boxes[:target_count], config, np.random.default_rng(0))
    assert targets["target_count"] == target_count
    assert np.flatnonzero(targets["is_instance"]).tolist() == [1, 3][:target_count]
    assert targets["candidate_ious"].tolist() == [[0, 0, 0, 0], [0.25, 0.75, 1, 0], [0.25, 0.75, 1, 1]][target_count]
