"""Selects the result of fine-tuning on the held-out images: the trained model or the start, and its slower settings."""

import dataclasses
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from ..data.dataset import Dataset
from ..evaluation.metrics.summary import METRIC_LABELS, get_primary_metric_key, get_selection_key
from ..evaluation.results import format_label_notice
from ..io import files
from ..models.bundle import ModelBundle, read_model, save_model
from ..models.cascade.config import CascadeConfig
from ..runtime.multihost import log_on_primary
from .config import EvalConfig
from .metric_log import read_metric_log
from .run_card import summarize_evaluation
from .run_lock import lock_run_directory
from .validation import DatasetResult, evaluate_datasets, save_result

MIN_SETTING_GAIN = 0.002  # a slower setting must raise the primary metric by more than this


class _ScoredModel(NamedTuple):
    model: ModelBundle
    result: DatasetResult

    @property
    def metrics(self) -> dict[str, Any]:
        return self.result.evaluation.metrics


def select_final_model(
    source: str, held_out: Dataset, config: EvalConfig, workdir: Path, fixed_keys: Collection[str] = ()
) -> None:
    """Write the model with the best score on `held_out` to `workdir`/model_best, and print it beside that of `source`.

    The validation at step 0 is no substitute, because fine-tuning may change a model's vocabulary and its decoding.

    Args:
        source: The starting model.
        held_out: The split that selects the model.
        config: How to evaluate.
        workdir: The directory of the finished run.
        fixed_keys: The dotted keys, such as "model.search_tiles", whose values must not change.
    """
    best_directory = workdir / "model_best"

    def score_model(model: ModelBundle, path: str = str(best_directory)) -> _ScoredModel:
        [result] = evaluate_datasets(model, path, [held_out], config, [config.protocol])
        return _ScoredModel(model, result)

    log_on_primary("\nComparing the best model with the starting model")
    with lock_run_directory(workdir):
        start, stored_model = score_model(read_model(source), source), read_model(best_directory)
        settings = _get_slower_settings(start, fixed_keys)
        # An earlier call may have stored these settings, and a repeated call must make the same comparisons.
        best = score_model(_replace_config(stored_model, {key: getattr(start.model.config, key) for key in settings}))
        step = files.read_json(best_directory / "best.json")["step"]
        if not _is_better(best.metrics, start.metrics):
            log_on_primary(f"No model was better than {source}, so {best_directory} has its weights")
            best, step = start, 0
        for key, value in settings.items():
            log_on_primary(f"\nEvaluating model.{key}={value}, which makes predictions slower")
            candidate = score_model(_replace_config(best.model, {key: value}))
            if _is_better(candidate.metrics, best.metrics, MIN_SETTING_GAIN):
                best = candidate
            log_on_primary(f"  {'It is better, and is kept' if best is candidate else 'It is not better'}")

        if best.model.compute_fingerprint() != stored_model.compute_fingerprint():
            model = best.model if best is start else _record_evaluation(best)
            save_model(model, best_directory, {"best.json": {"step": step, **best.metrics}})
        save_result(start.result._replace(name="before"), workdir, ())
        save_result(best.result._replace(name="after"), workdir, read_metric_log(workdir))
    log_on_primary(_format_comparison(start.metrics, best.metrics))
    log_on_primary(f"\nTo use the model: refseg predict {shlex.quote(str(best_directory))} IMAGE EXPRESSION")


def _get_slower_settings(start: _ScoredModel, fixed_keys: Collection[str]) -> dict[str, Any]:
    """Return the config values to try, by field. Only cascade has any."""
    if not isinstance(start.model.config, CascadeConfig):
        return {}
    settings = start.model.config.get_slower_settings(has_masks="miou" in start.metrics)
    return {key: value for key, value in settings.items() if f"model.{key}" not in fixed_keys}


def _replace_config(model: ModelBundle, changes: dict[str, Any]) -> ModelBundle:
    return model._replace(config=dataclasses.replace(model.config, **changes))


def _record_evaluation(scored: _ScoredModel) -> ModelBundle:
    """Return the model with its metrics in its card."""
    evaluations = (summarize_evaluation(scored.result.dataset, scored.metrics),)
    return scored.model._replace(card=dataclasses.replace(scored.model.card, evaluations=evaluations))


def _is_better(metrics: dict[str, Any], other_metrics: dict[str, Any], margin: float = 0.0) -> bool:
    """Return whether `metrics` rank above `other_metrics` by more than `margin`.

    Any model with masks ranks above one with only boxes.
    """
    if get_primary_metric_key(metrics) != get_primary_metric_key(other_metrics):
        return True
    accepts_targets, score = get_selection_key(metrics)
    return (accepts_targets, score - margin) > get_selection_key(other_metrics)


def _format_comparison(before: dict[str, Any], after: dict[str, Any]) -> str:
    """Return a table of the main metrics of the starting model and of the returned one."""
    lines = ["", f"{'Held-out scores':<18}{'before':>8}{'after':>8}"]
    for key, label in METRIC_LABELS.items():
        if key in after:
            values = "".join(f"{metrics[key]:8.3f}" if key in metrics else f"{'-':>8}" for metrics in (before, after))
            lines.append(f"{label:<18}{values}{'  selects the model' if key == get_primary_metric_key(after) else ''}")
    return "\n".join([*lines, format_label_notice(after)]).rstrip()
