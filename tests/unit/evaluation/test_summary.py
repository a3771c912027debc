"""The aggregate metrics and their breakdowns, against values computed by hand."""

import pytest

from refseg_jax.evaluation.metrics import breakdown
from refseg_jax.evaluation.metrics.summary import ExampleScore, summarize_scores


def test_metrics_match_hand_computed_values():
    scores = [
        ExampleScore(0.5, (50, 100)),
        ExampleScore(0.49, (9, 10), truncated=True),
        ExampleScore(1.0, (0, 90)),
        ExampleScore(0.9, None),
    ]
    assert summarize_scores(scores, "native") == pytest.approx(
        {"count": 4, "protocol": "native", "mask_count": 3, "miou": 1.4 / 3, "oiou": 59 / 200, "precision@0.5": 2 / 3}
        | {f"precision@0.{digit}": 1 / 3 for digit in (6, 7, 8, 9)}
        | {"box_precision@0.5": 3 / 4, "truncated": 1 / 4}
    )


def test_box_only_scores_give_only_box_metrics():
    metrics = summarize_scores([ExampleScore(0.7, None)], "native")
    assert metrics.keys() == {"count", "protocol", "box_precision@0.5", "truncated"}


def test_miou_is_split_by_whether_the_target_has_holes():
    with_holes, without_holes = ExampleScore(1, (1, 4), has_holes=True), ExampleScore(1, (3, 4))
    metrics = summarize_scores([with_holes, without_holes], "native")
    assert (metrics["miou_with_holes"], metrics["miou_without_holes"]) == (0.25, 0.75)
    assert "miou_without_holes" not in summarize_scores([with_holes], "native")


def test_breakdowns_match_hand_computed_values():
    scores = [
        ExampleScore(1, (1, 2), word_count=5, area_fraction=0.02),
        ExampleScore(1, (8, 8), word_count=8),
        ExampleScore(0, (0, 2), word_count=10, area_fraction=1.5),
    ]
    by_length = breakdown.summarize_by_length(scores, "native")
    assert {name: (row["miou"], row["oiou"]) for name, row in by_length.items()} == {
        "1–5": (0.5, 0.5),
        "8–10": (0.5, 0.8),
    }
    by_size = breakdown.summarize_by_size(scores, "native")
    assert {name: row["miou"] for name, row in by_size.items()} == {"under 2%": 1, "2–5%": 0.5, "25% or more": 0}
