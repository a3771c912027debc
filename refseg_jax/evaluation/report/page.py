"""Renders the evaluation report from `report.html.jinja`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ...data.dataset import Dataset
from ...runtime.counts import format_count
from ...structures.prediction import Prediction
from ...visualization.contact_sheets import draw_contact_sheet
from ...visualization.overlays import GROUND_TRUTH_COLOR, PREDICTION_COLOR
from ..metrics import breakdown, davis
from ..metrics.summary import IOU_THRESHOLDS, METRIC_LABELS, ExampleScore, select_target_scores
from . import curves, published
from .galleries import TILE_SIZE, Tile, make_galleries

TEMPLATE_PATH = Path(__file__).with_name("report.html.jinja")
OVERLAY_COLORS = {"Prediction": PREDICTION_COLOR, "Ground truth": GROUND_TRUTH_COLOR}


def write_report(
    directory: Path,
    dataset: Dataset,
    metrics: dict[str, Any],
    predictions: Sequence[Prediction],
    scores: Sequence[ExampleScore],
    log: Sequence[dict[str, Any]] = (),
    log_name: str = "",
    label_notice: str = "",
) -> None:
    """Write the self-contained page `report.html` and the contact sheet `examples.png`.

    Args:
        directory: The output directory, which must exist.
        dataset: The dataset that was evaluated.
        metrics: The content of `metrics.json`.
        predictions: One prediction for each example of `dataset`.
        scores: The score of each prediction.
        log: The entries of the run's `metrics.jsonl`. Without them, the report has no training curves.
        log_name: The name under which `log` would have this evaluation.
        label_notice: A sentence about model-labelled ground truth, if there is any.
    """
    protocol = metrics["protocol"]
    galleries = make_galleries(dataset, predictions, scores)
    target_scores = select_target_scores(scores)
    validation_series = curves.get_validation_series(log, {log_name: metrics})
    template = jinja2.Template(TEMPLATE_PATH.read_text("utf-8"), autoescape=True)
    html = template.render(
        format_count=format_count,
        dataset_name=dataset.name,
        metrics=metrics,
        label_notice=label_notice,
        metric_labels={key: label for key, label in METRIC_LABELS.items() if key in metrics},
        iou_thresholds=IOU_THRESHOLDS,
        published=published.find_published_results(dataset, protocol),
        annotators=davis.get_annotators(metrics),
        published_video=published.find_published_video_results(metrics),
        histogram=_compute_iou_histogram(target_scores),
        metrics_by_label=breakdown.summarize_by_label(scores, protocol),
        metrics_by_length=breakdown.summarize_by_length(target_scores, protocol),
        metrics_by_size=breakdown.summarize_by_size(target_scores, protocol),
        loss_chart=curves.make_chart({"loss": curves.get_series(log, "loss")}),
        validation_series=validation_series,
        validation_chart=curves.make_chart(validation_series),
        galleries=galleries,
        overlay_colors=OVERLAY_COLORS,
    )
    (directory / "report.html").write_text(html, encoding="utf-8")
    _save_contact_sheet(galleries["Evenly sampled"], directory / "examples.png")


def _compute_iou_histogram(scores: Sequence[ExampleScore]) -> list[int]:
    """Return the counts in ten equal bins of mask IoU, or of box IoU if no example has a mask."""
    mask_scores = [score for score in scores if score.overlap is not None]
    ious = [score.iou for score in mask_scores or scores]
    counts, _ = np.histogram(np.clip(ious, 0, 1), bins=np.arange(11) / 10)
    return counts.tolist()


def _save_contact_sheet(tiles: Sequence[Tile], path: Path) -> None:
    captions = [f"{tile.outcome}: {' '.join(tile.expression.split())}" for tile in tiles]
    draw_contact_sheet([tile.image for tile in tiles], captions, TILE_SIZE, OVERLAY_COLORS).save(path, compress_level=1)
