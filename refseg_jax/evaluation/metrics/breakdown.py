"""Breaks the metrics down by label, by expression length and by object size."""

import bisect
import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .summary import ExampleScore, summarize_scores

type MetricsByBin = dict[str, dict[str, Any]]

# Each maps a bin's lower bound to its name. The length bins are those of PCAN's table 5, for RefCOCO and for RefCOCOg.
SHORT_LENGTH_BINS = {0: "1–2", 3: "3", 4: "4–5", 6: "6 or more"}
LONG_LENGTH_BINS = {0: "1–5", 6: "6–7", 8: "8–10", 11: "11 or more"}
SIZE_BINS = {0: "under 2%", 0.02: "2–5%", 0.05: "5–10%", 0.1: "10–25%", 0.25: "25% or more"}
UNLABELED_NAME = "(no label)"
MAX_EXPRESSION_GROUPS = 100  # a dataset with more distinct expressions has descriptions, not class names


def summarize_by_label(scores: Sequence[ExampleScore], protocol: str) -> MetricsByBin:
    """Return the metrics of `scores` for each label, the most frequent first.

    If the dataset stores no labels, its expressions serve as labels, provided that they are few and repeated as class
    names are. Otherwise the result is empty.
    """
    has_labels = any(score.label for score in scores)
    scores_by_label = collections.defaultdict(list)
    for score in scores:
        scores_by_label[(score.label or UNLABELED_NAME) if has_labels else score.expression].append(score)
    if not has_labels and len(scores_by_label) > min(MAX_EXPRESSION_GROUPS, len(scores) / 2):
        return {}
    labels = sorted(scores_by_label, key=lambda label: (-len(scores_by_label[label]), label))
    return {label: summarize_scores(scores_by_label[label], protocol, with_t_acc=True) for label in labels}


def summarize_by_length(scores: Sequence[ExampleScore], protocol: str) -> MetricsByBin:
    """Return the metrics of `scores` in each non-empty bin of word counts. The median count selects the bins."""
    word_counts = [score.word_count for score in scores]
    bins = LONG_LENGTH_BINS if word_counts and np.median(word_counts) > 5 else SHORT_LENGTH_BINS
    return _summarize_by_bin(scores, word_counts, bins, protocol)


def summarize_by_size(scores: Sequence[ExampleScore], protocol: str) -> MetricsByBin:
    """Return the metrics of `scores` in each non-empty bin of the fraction of the image that the object covers."""
    return _summarize_by_bin(scores, [score.area_fraction for score in scores], SIZE_BINS, protocol)


def _summarize_by_bin(
    scores: Sequence[ExampleScore], values: Sequence[float], bins: Mapping[Any, str], protocol: str
) -> MetricsByBin:
    lower_bounds = list(bins)
    scores_by_bin: dict[str, list[ExampleScore]] = {name: [] for name in bins.values()}
    for score, value in zip(scores, values, strict=True):
        lower_bound = lower_bounds[bisect.bisect(lower_bounds, value) - 1]
        scores_by_bin[bins[lower_bound]].append(score)
    return {name: summarize_scores(bin_scores, protocol) for name, bin_scores in scores_by_bin.items() if bin_scores}
