"""gIoU, cIoU, N-acc and T-acc, against values computed by hand."""

import pytest
from helpers.fake_segmenter import make_box_prediction
from PIL import Image

from refseg_jax.data.records import AnnotatedObject, Example, Record
from refseg_jax.evaluation.metrics import breakdown
from refseg_jax.evaluation.metrics.summary import (
    ExampleScore,
    format_metrics,
    get_primary_metric_key,
    get_selection_key,
    summarize_scores,
)
from refseg_jax.evaluation.results import score_example
from refseg_jax.structures.prediction import Prediction

IMAGE = Image.new("RGB", (32, 16))
TARGET_BOX = [0, 0, 10, 10]  # 100 pixels
PREDICTED_BOX = [2, 0, 14, 10]  # 120 pixels. The intersection is 80 and the union is 140


def score_case(has_target, found, protocol="native", has_mask=True):
    target = make_box_prediction(TARGET_BOX, IMAGE)
    objects = (AnnotatedObject(target.box, target.rle if has_mask else None),)
    example = Example(Record("image", b"", 16, 32, objects, ()), "id", "dog", objects if has_target else ())
    guess = make_box_prediction(PREDICTED_BOX, IMAGE)
    return score_example(Prediction(guess.box, guess.rle, 0.5, found=found), example, protocol)


@pytest.mark.parametrize(
    ("has_target", "found", "iou", "intersection", "union"),
    [(False, False, 1, 0, 0), (False, True, 0, 0, 120), (True, False, 0, 0, 140), (True, True, 80 / 140, 80, 140)],
)
def test_each_combination_of_truth_and_flag(has_target, found, iou, intersection, union):
    # The two other examples are a perfect mask of 50 pixels and a correct rejection.
    other_scores = [ExampleScore(1, (50, 50)), ExampleScore(0, (0, 0), found=False, has_target=False)]
    metrics = summarize_scores([score_case(has_target, found), *other_scores], "native")
    assert metrics["giou"] == pytest.approx((iou + 2) / 3)
    assert metrics["ciou"] == pytest.approx((intersection + 50) / (union + 50))
    assert metrics["n_acc"] == (0.5 if found and not has_target else 1)
    assert metrics["t_acc"] == (0.5 if has_target and not found else 1)


@pytest.mark.parametrize("protocol", ["native", "polyformer"])  # 512×512 scales every area by the same integer
def test_all_four_combinations_together(protocol):
    scores = [score_case(has_target, found, protocol) for has_target in (False, True) for found in (False, True)]
    metrics = summarize_scores(scores, protocol)
    expected = {"count": 4, "no_target_count": 2, "mask_count": 2, "n_acc": 0.5, "t_acc": 0.5}
    expected |= {"giou": (1 + 80 / 140) / 4, "ciou": 80 / (120 + 140 + 140)}
    expected |= {"miou": 80 / 140 / 2, "oiou": 80 / (100 + 140), "box_precision@0.5": 0.5}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert format_metrics(metrics).startswith("gIoU 0.393, cIoU 0.200, N-acc 0.500, T-acc 0.500, mIoU 0.286")


def test_empty_mask_is_not_a_rejection():
    metrics = summarize_scores([ExampleScore(0, (0, 0), has_target=False)], "native")
    assert (metrics["giou"], metrics["n_acc"]) == (0, 0)
    assert not metrics.keys() & {"miou", "t_acc", "box_precision@0.5"}


def test_box_only_split_has_no_mask_metrics():
    metrics = summarize_scores([score_case(True, True, has_mask=False), score_case(False, True)], "native")
    assert not metrics.keys() & {"giou", "ciou", "miou"}
    assert (get_primary_metric_key(metrics), metrics["box_accuracy@0.5"]) == ("box_accuracy@0.5", 0.5)


def test_split_without_no_target_examples_reports_t_acc_only_after_a_rejection():
    accepted, rejected = score_case(True, True), score_case(True, False)
    assert not summarize_scores([accepted], "native").keys() & {"giou", "ciou", "n_acc", "t_acc"}
    metrics = summarize_scores([accepted, rejected], "native")
    assert (metrics["t_acc"], get_primary_metric_key(metrics)) == (0.5, "miou")


def test_best_model_rejects_only_absent_expressions():
    def get_key(iou_percent, accepts_targets, accepts_others):
        target_score = ExampleScore(0, (iou_percent * accepts_targets, 100), found=accepts_targets)
        no_target_score = ExampleScore(0, (0, 9 * accepts_others), found=accepts_others, has_target=False)
        return get_selection_key(summarize_scores([target_score, *[no_target_score] * 3], "native"))

    assert get_key(70, True, False) > get_key(90, True, True)  # although its mIoU is lower
    assert get_key(90, True, True) > get_key(70, True, True)  # models that cannot reject rank by mIoU
    assert get_key(70, True, True) > get_key(90, False, False)  # although rejecting everything has a gIoU of 0.75


def test_breakdown_by_label_matches_hand_computed_values():
    scores = [
        ExampleScore(1, (1, 2), label="dog"),
        ExampleScore(0, (0, 4), label="dog", found=False),
        ExampleScore(0, (0, 0), label="cat", found=False, has_target=False),
        ExampleScore(1, (3, 4)),
    ]
    rows = breakdown.summarize_by_label(scores, "native")
    actual = [(label, *map(row.get, ["count", "miou", "n_acc", "t_acc"])) for label, row in rows.items()]
    assert actual == [("dog", 2, 0.25, None, 0.5), ("(no label)", 1, 0.75, None, 1), ("cat", 1, None, 1, None)]


@pytest.mark.parametrize(("expressions", "expected_labels"), [("babb", ["b", "a"]), ("abca", [])])
def test_repeated_expressions_serve_as_labels(expressions, expected_labels):
    scores = [ExampleScore(1, None, expression=expression) for expression in expressions]
    assert list(breakdown.summarize_by_label(scores, "native")) == expected_labels
