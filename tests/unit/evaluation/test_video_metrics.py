"""The Ref-DAVIS17 protocol: absent objects, void pixels, and the matching of predictions to objects."""

import numpy as np
import pytest
from helpers.davis_files import (
    FRAME_COUNT,
    HEIGHT,
    WIDTH,
    make_label_map,
    make_mask_prediction,
    parse_expression_id,
    prepare_davis,
    save_label_map,
    score_video_predictions,
    write_davis,
)
from PIL import Image

from refseg_jax import open_dataset
from refseg_jax.evaluation.metrics.davis import format_video_metrics


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("davis")
    return prepare_davis(write_davis(directory / "source"), directory / "dataset")


def predict_target(example):
    return make_mask_prediction(example.mask)


def test_ground_truth_scores_one(dataset):
    assert score_video_predictions(dataset, predict_target)["j&f"] == 1


def test_predicting_an_absent_object_is_penalized(dataset):
    corner_mask = np.zeros((HEIGHT, WIDTH), bool)
    corner_mask[:5, :5] = True

    def predict_nonempty_mask(example):
        return make_mask_prediction(example.mask if example.mask.any() else corner_mask)

    metrics = score_video_predictions(dataset, predict_nonempty_mask)
    assert metrics["j"] == metrics["f"] == pytest.approx(1 - 1 / (3 * FRAME_COUNT))


def test_training_split_has_no_video_metrics(dataset):
    metrics = score_video_predictions(open_dataset(dataset.directory, "train"), predict_target)
    assert metrics == {}
    assert format_video_metrics(metrics) == ""


def test_swapped_objects_lower_only_the_as_named_metric(dataset):
    def predict_other_object(example):
        video, frame_index, object_id, _ = parse_expression_id(example.id)
        if video != "classic-car":
            return predict_target(example)
        return make_mask_prediction(make_label_map(frame_index) == 3 - object_id)

    metrics = score_video_predictions(dataset, predict_other_object)
    assert metrics["j&f"] == 1
    assert 1 / 3 <= metrics["j&f/as_named"] < 0.4  # the two objects share a short stretch of boundary


def test_unsupervised_annotations_are_matched_and_void_pixels_ignored(tmp_path):
    """These annotations swap the two object ids, and add a void strip and a third object without an expression."""
    source = write_davis(tmp_path / "source")
    annotations = source / "DAVIS/Annotations"
    for path in annotations.rglob("*.png"):
        label_map = np.array([0, 2, 1])[np.array(Image.open(path))]
        label_map[:5, :20] = 3
        label_map[:, 150:] = 255
        save_label_map(source / "DAVIS/Annotations_unsupervised" / path.relative_to(annotations), label_map)
    dataset = prepare_davis(source, tmp_path / "dataset")
    is_void = np.arange(WIDTH) >= 150
    metrics = score_video_predictions(dataset, lambda example: make_mask_prediction(example.mask | is_void))
    assert (metrics["j"], metrics["f"], metrics["j&f/as_named"]) == pytest.approx((3 / 5, 3 / 5, 1))
