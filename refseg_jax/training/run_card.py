"""Describes a run's data and validations for the cards of the models that it writes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..data.dataset import Dataset
from ..evaluation.metrics.summary import METRIC_LABELS
from ..models.model_card import DatasetSummary, EvaluationSummary, ModelCard, format_public_name
from .config import RunConfig


def make_run_card(config: RunConfig, card: ModelCard, datasets: Sequence[Dataset], *, is_resumed: bool) -> ModelCard:
    """Return the card of a run's models, without metrics.

    Args:
        config: The run's settings.
        card: The card of the model that the run starts from, which is the run's own if `is_resumed`.
        datasets: The datasets of `data.train`.
        is_resumed: Whether the run has written a model before.
    """
    summaries = tuple(map(_summarize_dataset, datasets))
    earlier_datasets = card.earlier_datasets if is_resumed else (*card.earlier_datasets, *card.datasets)
    has_recorded_origin = card.origin or card.datasets or not config.train.init_from
    return dataclasses.replace(
        card,
        origin=card.origin if has_recorded_origin else format_public_name(config.train.init_from),
        earlier_datasets=tuple(dataset for dataset in earlier_datasets if dataset not in summaries),
        datasets=summaries,
        loss=config.train.loss,
        step=None,
        evaluations=(),
    )


def summarize_evaluation(dataset: Dataset, metrics: dict[str, Any]) -> EvaluationSummary:
    """Return the entry of `ModelCard.evaluations` for the `metrics` on `dataset`."""
    overlap_count = metrics.get("trained_on_images")
    return EvaluationSummary(
        _summarize_dataset(dataset),
        metrics["protocol"],
        {label: metrics[key] for key, label in METRIC_LABELS.items() if key in metrics},
        overlap_count if isinstance(overlap_count, int) else None,
    )


def _summarize_dataset(dataset: Dataset) -> DatasetSummary:
    name, fingerprint = format_public_name(dataset.name), dataset.compute_fingerprint()
    return DatasetSummary(name, fingerprint, dataset.record_count, len(dataset), dataset.model_labels)
