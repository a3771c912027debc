"""Finds the stored evaluations that two runs have in common, and recomputes their scores for each example."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..data.dataset import Dataset
from ..data.sources import open_dataset
from ..errors import UserError
from ..io import files
from .metrics.summary import METRIC_LABELS, summarize_scores
from .protocols import PROTOCOLS
from .results import Evaluation
from .scoring import score_file

RETURNED_RESULT_NAME = "after"  # the subdirectory of eval/ with the result of the model that fine-tuning returned


class StoredResult(NamedTuple):
    """A directory that an evaluation or `refseg score` wrote, and the content of its metrics.json."""

    directory: Path
    metrics: dict[str, Any]

    def format_data(self) -> str:
        """Return the dataset and the protocol, for an error message."""
        fingerprint = self.metrics.get("dataset_fingerprint", "unknown")
        return f"{self.metrics['dataset']} (fingerprint {fingerprint}, {self.metrics['protocol']} protocol)"


def pair_results(first_path: Path, second_path: Path) -> list[tuple[StoredResult, StoredResult]]:
    """Return each pair of results on the same data and protocol. Each path is a run or one result directory."""
    first_results, second_results = _list_results(first_path), _list_results(second_path)
    pairs = [(first, second) for first in first_results for second in second_results if _has_same_data(first, second)]
    if not pairs:
        raise UserError(
            "the evaluations are of different data or protocols, so they cannot be compared: "
            f"{first_path} has {', '.join(result.format_data() for result in first_results)}, and "
            f"{second_path} has {', '.join(result.format_data() for result in second_results)}. "
            "Evaluate both models on one dataset"
        )
    for pair in pairs:
        for result, results in zip(pair, (first_results, second_results), strict=True):
            directories = [str(other.directory) for other in results if _has_same_data(result, other)]
            if len(directories) > 1:
                raise UserError(f"several results are of {result.format_data()}: give one of {', '.join(directories)}")
    return pairs


def open_evaluated_dataset(results: tuple[StoredResult, StoredResult], name: str | None) -> Dataset:
    """Return the dataset that `results` were computed on: `name` if it is given, or else the one that they name."""
    fingerprints = {result.metrics.get("dataset_fingerprint") for result in results} - {None}
    problem = ""
    for candidate_name in [name] if name else [result.metrics["dataset"] for result in results]:
        try:
            dataset = open_dataset(candidate_name)
        except UserError as error:
            problem = str(error)
            continue
        if fingerprints <= {dataset.compute_fingerprint()} and len(dataset) == results[0].metrics["count"]:
            return dataset
        problem = f"{candidate_name} has other images or labels than those that were evaluated"
    raise UserError(f"{problem}: give the location of {results[0].format_data()} as --dataset DIRECTORY:SPLIT")


def rescore_result(result: StoredResult, dataset: Dataset) -> Evaluation:
    """Score the predictions of `result` again, and check that they give its stored metrics."""
    path, protocol = result.directory / "predictions.json", result.metrics["protocol"]
    if not path.exists() and "missing" in result.metrics:  # `refseg score` does not copy the file that it scores
        path = files.parse_path(result.metrics["model"])
    evaluation = score_file(path, dataset, protocol)
    if not result.metrics.keys() & {"miou", "giou"}:  # a model of boxes alone stores empty masks
        evaluation = evaluation._replace(scores=[score._replace(overlap=None) for score in evaluation.scores])
    for key, actual in summarize_scores(evaluation.scores, protocol).items():
        expected = result.metrics.get(key)
        if key in METRIC_LABELS and isinstance(expected, float) and not math.isclose(actual, expected, abs_tol=1e-6):
            raise UserError(
                f"{path} gives {key} {actual:.6f} on {dataset.name}, but {result.directory / 'metrics.json'} has "
                f"{expected:.6f}: the predictions or the dataset have changed, so evaluate the model again"
            )
    return evaluation._replace(metrics=result.metrics)


def _list_results(path: Path) -> list[StoredResult]:
    if (path / "metrics.json").is_file():
        return [_read_result(path)]
    parent = path / "eval" if (path / "eval").is_dir() else path
    subdirectories = sorted(parent.iterdir()) if parent.is_dir() else []
    results = [_read_result(directory) for directory in subdirectories if (directory / "metrics.json").is_file()]
    if not results:
        raise UserError(
            f"{path} has no evaluation: expected a finished run with data.eval, or a directory with metrics.json. "
            "To make one, run `python -m refseg_jax.main --mode=eval --model=MODEL --config.data.eval=DIRECTORY:SPLIT`"
        )
    # A fine-tuning run has also evaluated its starting model and its last one on the same data.
    # If it was extended, the latest result has the highest suffix.
    candidates = [
        result for result in results if re.fullmatch(rf"{RETURNED_RESULT_NAME}(_\d+)?", result.directory.name)
    ]
    returned = max(candidates, key=lambda result: int(result.directory.name.partition("_")[2] or 1), default=None)
    return [result for result in results if not returned or result is returned or not _has_same_data(result, returned)]


def _read_result(directory: Path) -> StoredResult:
    metrics = files.read_json(directory / "metrics.json")
    field_types = {"dataset": str, "model": str, "protocol": str, "count": int}
    is_valid = isinstance(metrics, dict) and all(
        isinstance(metrics.get(key), kind) for key, kind in field_types.items()
    )
    if not is_valid or metrics["protocol"] not in PROTOCOLS:
        raise UserError(f"{directory / 'metrics.json'} is corrupt: expected valid values of {', '.join(field_types)}")
    return StoredResult(directory, metrics)


def _has_same_data(first: StoredResult, second: StoredResult) -> bool:
    """Results of release 0.1.0 have no fingerprint, so their dataset's name is compared instead."""
    has_fingerprints = "dataset_fingerprint" in first.metrics and "dataset_fingerprint" in second.metrics
    keys = ("dataset_fingerprint" if has_fingerprints else "dataset", "count", "protocol")
    return all(first.metrics[key] == second.metrics[key] for key in keys)
