"""Evaluates a model on the datasets of `data.eval`, during training or with `--mode=eval`."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data import leakage
from ..data.dataset import Dataset
from ..data.sources import open_datasets
from ..errors import UserError
from ..evaluation.metrics.summary import METRIC_LABELS, get_primary_metric, get_primary_metric_key
from ..evaluation.results import Evaluation, format_results, get_directory_names, save_evaluation
from ..evaluation.runner import evaluate
from ..evaluation.validation_log import get_comparison_key, iterate_validations
from ..inference.loading import AnyModel, make_segmenter, read_model_or_export
from ..inference.segmenter import Segmenter
from ..models.best_model import report_better_model
from ..models.bundle import ModelBundle, read_model
from ..models.registry import build_caching_segmenter
from ..runtime.multihost import is_primary, log_on_primary, run_on_primary
from .config import EvalConfig, RunConfig
from .metric_log import read_metric_log
from .run_card import summarize_evaluation
from .run_directory import RunDirectory
from .training_data import warn_truncated_expressions

SHARED_IMAGES_NOTE = "RefCOCOg's Google partition has images in both training and validation, and they are not excluded"


class DatasetResult(NamedTuple):
    """The evaluation of one dataset under one protocol."""

    name: str  # the subdirectory of `eval/`, and the prefix of the keys in metrics.jsonl
    dataset: Dataset
    evaluation: Evaluation


def evaluate_model(config: RunConfig, model_path: str, workdir: Path) -> None:
    """Evaluate the model stored at `model_path` on `config.data.eval`, and write the results to `workdir`/eval."""
    datasets = open_datasets(config.data.eval, "data.eval")
    if not datasets:
        raise UserError("data.eval is empty: set --config.data.eval=DIRECTORY:SPLIT")
    log_entries = read_metric_log(workdir) if model_path == str(workdir.resolve()) else []
    model = read_model_or_export(model_path)
    if is_primary():
        report_better_model(model_path)
    warn_truncated_expressions(model, datasets)
    protocols = [config.eval.protocol, *config.eval.also]
    for result in evaluate_datasets(model, model_path, datasets, config.eval, protocols):
        save_result(result, workdir, log_entries)


def validate_model(
    model: ModelBundle, step: int, datasets: Sequence[Dataset], run_directory: RunDirectory, *, is_last_step: bool
) -> bool:
    """Evaluate a run's model, log the metrics, and keep the model if it is the best. All processes must call this.

    The run's final validation adds the protocols of `eval.also`, and writes the predictions and the reports.

    Args:
        model: The model at `step`.
        step: The step under which the metrics are logged.
        datasets: At least one dataset. The first one selects the best model.
        run_directory: The open directory of the run.
        is_last_step: Whether `step` is the end of the schedule.

    Returns:
        Whether `train.early_stopping` ends the run before its last step.
    """
    config = run_directory.config.eval
    evaluate_with = functools.partial(evaluate_datasets, model, str(run_directory.path), datasets, config)
    results = list(evaluate_with([config.protocol, *(config.also if is_last_step else ())]))
    metrics, best_metrics = results[0].evaluation.metrics, run_directory.best_metrics
    if best_metrics and get_comparison_key(best_metrics) != get_comparison_key(metrics):
        _reevaluate_best_model(run_directory, datasets[0])
    evaluations = tuple(summarize_evaluation(result.dataset, result.evaluation.metrics) for result in results)
    card = dataclasses.replace(model.card, step=step, evaluations=evaluations)
    run_directory.update_best_model(step, model._replace(card=card), metrics)
    if step:  # `model/` has this step's weights
        run_directory.update_card("model", step=step, evaluations=evaluations)

    stops_early = not is_last_step and run_directory.has_stopped_improving(step)
    if stops_early:
        log_on_primary(f"Stopping early at step {step:,}: no model was better after step {run_directory.best_step:,}")
        if set(config.also) - {config.protocol}:
            results = list(evaluate_with([config.protocol, *config.also]))
    run_directory.log_metrics(
        step, {f"{result.name}/{key}": value for result in results for key, value in result.evaluation.metrics.items()}
    )
    if is_last_step or stops_early:
        for result in results:
            save_result(result, run_directory.path, run_directory.log_entries)
            _print_improvement(result, run_directory.log_entries)
    return stops_early


def _reevaluate_best_model(run_directory: RunDirectory, dataset: Dataset) -> None:
    """Evaluate the model in `model_best/` on `dataset`, so that later models can be compared with it."""
    path, config = run_directory.path / "model_best", run_directory.config.eval
    log_on_primary(f"Evaluating {path} again, because its metrics may be of another dataset or protocol")
    [result] = evaluate_datasets(read_model(path), str(run_directory.path), [dataset], config, [config.protocol])
    run_directory.replace_best_metrics(result.evaluation.metrics)
    run_directory.update_card("model_best", evaluations=(summarize_evaluation(dataset, result.evaluation.metrics),))


def evaluate_datasets(
    model: AnyModel, model_path: str, datasets: Sequence[Dataset], config: EvalConfig, protocols: Sequence[str]
) -> Iterator[DatasetResult]:
    """Return `evaluate_segmenter` of `model`, which runs with the precision, batch size and cache of `config`."""
    segmenter = None
    if config.cache_features and isinstance(model, ModelBundle):
        segmenter = build_caching_segmenter(model.config, model.params)
    segmenter = segmenter or make_segmenter(model, config.dtype, config.batch_size)
    return evaluate_segmenter(segmenter, model_path, model.compute_fingerprint(), model.trained_on, datasets, protocols)


def evaluate_segmenter(
    segmenter: Segmenter,
    model_path: str,
    model_fingerprint: str,
    trained_on: np.ndarray,
    datasets: Sequence[Dataset],
    protocols: Sequence[str],
) -> Iterator[DatasetResult]:
    """Print and yield each dataset's result under each of `protocols`. The names of all but the first have a suffix.

    `model_path` and `model_fingerprint` identify the model in the metrics. `trained_on` is as in `ModelBundle`.
    """
    for dataset, directory_name in zip(datasets, get_directory_names(datasets), strict=True):
        overlap_count = leakage.count_trained_images(dataset, trained_on)
        metadata = {
            "dataset": dataset.name,
            "dataset_fingerprint": dataset.compute_fingerprint(),
            "model": model_path,
            "model_fingerprint": model_fingerprint,
            "trained_on_images": overlap_count,
        }
        if leakage.shares_images_by_design(dataset):
            metadata["note"] = SHARED_IMAGES_NOTE
        for protocol in dict.fromkeys(protocols):
            evaluation = evaluate(segmenter, dataset, protocol)
            evaluation.metrics.update(metadata)
            overlap_text = _format_overlap(overlap_count, dataset)
            log_on_primary(f"{dataset.name}: {format_results(evaluation.metrics)}{overlap_text}")
            name = directory_name if protocol == protocols[0] else f"{directory_name}_{protocol}"
            yield DatasetResult(name, dataset, evaluation)


def _format_overlap(overlap_count: int | str, dataset: Dataset) -> str:
    if overlap_count == "unknown":
        return "\n  Overlap with the model's training images: unknown"
    if overlap_count:
        return f"\n  The model was trained on {overlap_count} of these {dataset.record_count} images"
    return ""


def save_result(result: DatasetResult, workdir: Path, log_entries: Sequence[dict[str, Any]]) -> None:
    """Write `result` under `workdir`/eval, with the training curves of `log_entries` in its report."""
    save = functools.partial(
        save_evaluation, result.evaluation, result.dataset, workdir / "eval" / result.name, log_entries
    )
    output_directory = run_on_primary(save)
    log_on_primary(f"  report: {output_directory / 'report.html'}")


def _print_improvement(result: DatasetResult, log_entries: Sequence[dict[str, Any]]) -> None:
    """Print the primary metric before and after training, if the log has a comparable validation at step 0."""
    metrics = result.evaluation.metrics
    for validation in iterate_validations(log_entries[:1]):
        if validation.step == 0 and get_comparison_key(validation.metrics) == get_comparison_key(metrics):
            before, after = get_primary_metric(validation.metrics), get_primary_metric(metrics)
            metric_name = METRIC_LABELS[get_primary_metric_key(metrics)]
            log_on_primary(f"  {metric_name} before training {before:.3f}, after {after:.3f}")
            return
