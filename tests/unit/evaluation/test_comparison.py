"""The metrics and the intervals of a comparison."""

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from refseg_jax.evaluation.comparison import compute_differences, compute_ratio_terms
from refseg_jax.evaluation.metrics.summary import METRIC_LABELS, ExampleScore, summarize_scores

SCORES = st.builds(
    ExampleScore,
    box_iou=st.sampled_from([0.0, 0.5, 0.9]),
    overlap=st.none() | st.tuples(st.integers(0, 5), st.integers(5, 9)),
    found=st.booleans(),
    uncleared_union=st.integers(0, 20),
    has_target=st.booleans(),
    is_invisible=st.booleans(),
    candidate_iou=st.none(),
)


def make_scores(ious):
    return [ExampleScore(iou, (round(iou * 10**6), 10**6)) for iou in ious]


def compare_mean_iou(first_ious, second_ious, groups):
    differences = compute_differences(make_scores(first_ious), make_scores(second_ious), np.array(groups))
    return next(difference for difference in differences if difference.key == "miou")


@given(st.lists(SCORES, min_size=1, max_size=6))
def test_ratio_terms_give_the_reported_metrics(scores):
    metrics, terms = summarize_scores(scores, "native", with_t_acc=True), compute_ratio_terms(scores)
    for key in metrics.keys() & METRIC_LABELS.keys():
        numerator, denominator = terms[key]
        assert numerator.sum() / max(denominator.sum(), 1) == pytest.approx(metrics[key]), key


def test_interval_matches_a_paired_t_interval_over_images():
    """Each image has five equal expressions, so an interval over expressions would be less than half as wide."""
    rng = np.random.default_rng(0)
    first = rng.uniform(0.2, 0.8, 200)
    second = first + rng.normal(0.01, 0.03, 200)
    difference = compare_mean_iou(first.repeat(5), second.repeat(5), np.arange(200).repeat(5))
    expected = scipy.stats.ttest_rel(second, first).confidence_interval(0.95)
    np.testing.assert_allclose(difference.interval, expected, atol=0.05 * (expected.high - expected.low))
    assert (difference.first, difference.conclusion) == (pytest.approx(first.mean()), "B is better")
    assert compare_mean_iou(second, first, range(200)).conclusion == "A is better"


def test_equal_scores_and_a_single_image_give_no_conclusion():
    equal, single = compare_mean_iou([0.1, 0.9], [0.1, 0.9], [0, 1]), compare_mean_iou([0.1, 0.2], [0.8, 0.9], [0, 0])
    assert (equal.interval, equal.conclusion, single.interval, single.conclusion) == ((0, 0), "", None, "")
