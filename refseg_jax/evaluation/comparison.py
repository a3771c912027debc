"""Compares two evaluations of one dataset: each metric's difference with its interval, and the changed examples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..data.dataset import Dataset
from .metrics.summary import METRIC_LABELS, ExampleScore, summarize_scores
from .results import Evaluation

CONFIDENCE_LEVEL = 0.95
RESAMPLE_COUNT = 4000
MIN_RELIABLE_GROUP_COUNT = 30  # with fewer images, a percentile interval is too narrow


class MetricDifference(NamedTuple):
    """One metric of both evaluations, each in [0, 1]."""

    key: str
    first: float
    second: float
    interval: tuple[float, float] | None  # of `second - first`; None if fewer than two images have the metric

    @property
    def label(self) -> str:
        """The metric's display name."""
        return METRIC_LABELS[self.key]

    @property
    def conclusion(self) -> str:
        """Which evaluation is better, if the interval excludes zero."""
        if self.interval is None or self.interval[0] <= 0 <= self.interval[1]:
            return ""
        return "B is better" if self.interval[0] > 0 else "A is better"


class Comparison(NamedTuple):
    """The result of `compare_evaluations`. The first evaluation is called A, and the second B."""

    dataset: Dataset
    first: Evaluation
    second: Evaluation
    differences: list[MetricDifference]
    group_count: int  # the number of images or videos that were resampled
    improved_indices: list[int]  # the examples whose IoU is higher in B, largest change first
    regressed_indices: list[int]  # likewise, those whose IoU is lower

    @property
    def group_name(self) -> str:
        """What was resampled."""
        return "video" if self.dataset.is_video else "image"


def compare_evaluations(first: Evaluation, second: Evaluation, dataset: Dataset) -> Comparison:
    """Compare two evaluations of `dataset`. If one has only boxes, both are compared by their boxes."""
    if not all(any(score.overlap for score in evaluation.scores) for evaluation in (first, second)):
        first, second = _remove_overlaps(first), _remove_overlaps(second)
    # The expressions of one image succeed or fail together, and so do the frames of one video.
    if dataset.is_video:
        _, groups = np.unique([example_id.partition("/")[0] for example_id in first.ids], return_inverse=True)
    else:
        _, groups = np.unique(
            np.arange(dataset.record_count).repeat(np.diff(dataset.record_offsets)), return_inverse=True
        )
    changes = np.array([b.iou - a.iou for a, b in zip(first.scores, second.scores, strict=True)])
    order = np.argsort(-abs(changes), kind="stable")
    improved, regressed = order[changes[order] > 0].tolist(), order[changes[order] < 0].tolist()
    differences = compute_differences(first.scores, second.scores, groups)
    return Comparison(dataset, first, second, differences, int(groups.max()) + 1, improved, regressed)


def compute_differences(
    first: Sequence[ExampleScore], second: Sequence[ExampleScore], groups: np.ndarray
) -> list[MetricDifference]:
    """Return the metrics that both lists of scores have, with the paired percentile bootstrap interval of each.

    `groups` [examples] numbers the independent units from 0. They are resampled with replacement, and each resample
    is applied to both lists.
    """
    has_rejections = not all(score.found for score in (*first, *second))
    first_metrics, second_metrics = (
        summarize_scores(scores, "", with_t_acc=has_rejections) for scores in (first, second)
    )
    first_terms, second_terms = compute_ratio_terms(first), compute_ratio_terms(second)
    keys = [key for key in METRIC_LABELS if key in first_metrics and key in second_metrics and key in first_terms]
    group_sums = np.array(
        [[np.bincount(groups, term) for term in first_terms[key] + second_terms[key]] for key in keys]
    )
    group_count, rng = group_sums.shape[-1], np.random.default_rng(0)
    draws = (rng.integers(group_count, size=group_count) for _ in range(RESAMPLE_COUNT))
    resampled_sums = np.stack([group_sums @ np.bincount(draw, minlength=group_count) for draw in draws], axis=-1)
    return [
        MetricDifference(key, first_metrics[key], second_metrics[key], _compute_interval(*sums))
        for key, *sums in zip(keys, group_sums, resampled_sums, strict=True)
    ]


def compute_ratio_terms(scores: Sequence[ExampleScore]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each metric of `summarize_scores` as a numerator and a denominator [examples], whose sums give it."""
    has_target, is_invisible, found, has_mask = np.array(
        [(score.has_target, score.is_invisible, score.found, score.overlap is not None) for score in scores], bool
    ).T
    intersections, unions = np.array([score.overlap or (0, 0) for score in scores], float).T
    ious, box_ious, uncleared_unions = np.array(
        [(score.iou, score.box_iou, score.uncleared_union) for score in scores]
    ).T
    is_visible = has_target & ~is_invisible
    is_target = is_visible if is_visible.any() else has_target
    is_counted = is_target | ~has_target
    ones = np.ones(len(scores))
    terms = {  # the numerator, the denominator, and the examples that the metric covers
        "giou": (ious, ones, is_counted & has_mask),
        "ciou": (intersections, np.maximum(unions, uncleared_unions), is_counted & has_mask),
        "n_acc": (~found, ones, ~has_target),
        "t_acc": (found, ones, is_target),
        "miou": (ious, ones, is_target & has_mask),
        "oiou": (intersections, unions, is_target & has_mask),
        "precision@0.5": (ious >= 0.5, ones, is_target & has_mask),
        "box_precision@0.5": (box_ious >= 0.5, ones, is_target),
        "box_accuracy@0.5": (np.where(has_target, box_ious >= 0.5, ~found), ones, is_counted),
    }
    return {key: (numerator * mask, denominator * mask) for key, (numerator, denominator, mask) in terms.items()}


def _compute_interval(group_sums: np.ndarray, resampled_sums: np.ndarray) -> tuple[float, float] | None:
    """The rows of `group_sums` [4, groups] and `resampled_sums` [4, resamples] are A's two terms, and then B's."""
    if np.count_nonzero(group_sums[1::2].all(axis=0)) < 2:
        return None
    sums = resampled_sums[:, resampled_sums[1::2].all(axis=0)]  # a resample may lack every example of the metric
    differences = sums[2] / sums[3] - sums[0] / sums[1]
    low, high = np.quantile(differences, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2])
    return float(low), float(high)


def _remove_overlaps(evaluation: Evaluation) -> Evaluation:
    return evaluation._replace(scores=[score._replace(overlap=None) for score in evaluation.scores])
