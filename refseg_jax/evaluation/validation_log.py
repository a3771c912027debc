"""The validations in a run's metric log, and the rule for which results are comparable."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class Validation(NamedTuple):
    """The logged result on one dataset under one protocol."""

    step: int
    name: str  # the prefix of its keys in the log
    metrics: dict[str, Any]  # as in metrics.json


def iterate_validations(log: Sequence[dict[str, Any]]) -> Iterator[Validation]:
    """Yield the validations among the entries of `log`, in order."""
    for entry in log:
        metrics_by_name: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for key, value in entry.items():
            name, separator, metric_name = key.partition("/")
            if separator:
                metrics_by_name[name][metric_name] = value
        for name, metrics in metrics_by_name.items():
            yield Validation(entry["step"], name, metrics)


def get_comparison_key(metrics: dict[str, Any]) -> tuple[str | None, str | None]:
    """Return the dataset's fingerprint and the protocol of `metrics`. Only results with equal keys are comparable."""
    return metrics.get("dataset_fingerprint"), metrics.get("protocol")
