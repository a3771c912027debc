"""Converts a run's metric log to line charts, whose coordinates are in the unit square with y pointing up."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..metrics.summary import METRIC_LABELS, get_primary_metric_key
from ..validation_log import get_comparison_key, iterate_validations

MAX_POINTS = 300  # in one line; a longer series is downsampled by averaging
MAX_TICK_INTERVALS = 6  # on one axis

type Series = dict[int, float]  # a metric's values, by step


class Chart(NamedTuple):
    """The geometry of a line chart."""

    lines: dict[str, list[list[float]]]  # the points (x, y) of each line, by name
    x_ticks: dict[float, float]  # the position of each tick, by value
    y_ticks: dict[float, float]


def get_series(log: Sequence[dict[str, Any]], key: str) -> Series:
    """Return the finite values of the metric `key` in `log`, sorted by step."""
    points = [(entry["step"], entry[key]) for entry in log if key in entry and math.isfinite(entry[key])]
    return dict(sorted(points))


def get_validation_series(
    log: Sequence[dict[str, Any]], reported_metrics: dict[str, dict[str, Any]] | None = None
) -> dict[str, Series]:
    """Return the primary metric of each validation set in `log`, by the name to display.

    A series has the results on one dataset's content under one protocol. If a name has denoted several, it shows the
    latest, or that of the evaluation which `reported_metrics` has under this name.
    """
    validations = list(iterate_validations(log))
    latest_metrics = {validation.name: validation.metrics for validation in validations} | (reported_metrics or {})
    latest_keys = {name: get_comparison_key(metrics) for name, metrics in latest_metrics.items()}
    logged_names = {validation.name for validation in validations}  # they take precedence over a name such as "after"
    names_by_key = {latest_keys[name]: name for name in sorted(latest_keys, key=logged_names.__contains__)}
    series_by_name: dict[str, Series] = {}
    for step, name, metrics in validations:
        key = get_comparison_key(metrics)
        if "dataset_fingerprint" not in metrics:
            label = name if key == latest_keys[name] else f"{name} (content not recorded)"
        elif key in names_by_key:
            label = names_by_key[key]
        else:
            continue
        metric_key = get_primary_metric_key(metrics)
        if metric_key != "miou":
            label = f"{label} ({METRIC_LABELS[metric_key]})"
        if math.isfinite(metrics[metric_key]):
            series_by_name.setdefault(label, {})[step] = metrics[metric_key]
    return series_by_name


def make_chart(series_by_name: dict[str, Series]) -> Chart | None:
    """Return a chart of `series_by_name` whose axes both start at 0, or None if there are no points."""
    lines = {name: _downsample_series(series) for name, series in series_by_name.items() if series}
    if not lines:
        return None
    max_step, max_value = np.concatenate(list(lines.values())).max(axis=0)
    x_ticks = _make_ticks(max(max_step, MAX_TICK_INTERVALS))  # keeps the ticks at integer steps
    y_ticks = _make_ticks(max_value if max_value > 0 else 1)
    axis_limits = max(x_ticks), max(y_ticks)
    return Chart({name: (points / axis_limits).tolist() for name, points in lines.items()}, x_ticks, y_ticks)


def _downsample_series(series: Series) -> np.ndarray:
    """Return at most `MAX_POINTS` points [n, 2], each the mean of consecutive points of `series`."""
    points = np.array(list(series.items()))
    return np.array([chunk.mean(axis=0) for chunk in np.array_split(points, min(len(points), MAX_POINTS))])


def _make_ticks(max_value: float) -> dict[float, float]:
    """Return the positions of evenly spaced round values from 0 to at least `max_value`."""
    magnitude = 10.0 ** math.floor(math.log10(max_value / MAX_TICK_INTERVALS))
    factor = next(factor for factor in (1, 2, 5, 10) if MAX_TICK_INTERVALS * magnitude * factor >= max_value)
    interval = magnitude * factor
    interval_count = math.ceil(max_value / interval)
    return {interval * index: index / interval_count for index in range(interval_count + 1)}
