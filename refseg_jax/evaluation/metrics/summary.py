"""Aggregates per-example scores into the metrics that papers report."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...models.best_model import PRIMARY_METRIC_LABELS, accepts_enough_targets
from ...runtime.counts import format_count
from ...structures.boxes import compute_iou
from ...structures.prediction import Prediction

IOU_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9)
# The main metrics, by key, with the names under which they are displayed.
METRIC_LABELS = {
    "giou": "gIoU",
    "ciou": "cIoU",
    "n_acc": "N-acc",
    "t_acc": "T-acc",
    "miou": "mIoU",
    "oiou": "oIoU",
    "precision@0.5": "P@0.5",
    "box_precision@0.5": "box P@0.5",
    "box_accuracy@0.5": "box accuracy",
    "candidate_recall": "candidate recall",
}


class ExampleScore(NamedTuple):
    """The comparison of one prediction with its ground truth."""

    box_iou: float
    overlap: tuple[int, int] | None  # pixel counts of the intersection and the union; None if there are only boxes
    truncated: bool = False  # decoding stopped at the token limit
    found: bool = True  # False if the model predicted that there is no target
    uncleared_union: int = 0  # if a target was rejected: the pixel count of its union with the model's best guess
    # The other fields describe the example, so that the report can group by them without reading the records again.
    has_target: bool = True
    expression: str = ""
    label: str = ""  # the category that the expression refers to, if the dataset states one
    word_count: int = 0
    area_fraction: float = 0.0  # the fraction of the image that the targets cover
    is_invisible: bool = False  # the target is out of view, as in some frames of a video
    has_holes: bool = False  # the ground-truth mask has holes
    candidate_iou: float | None = None  # the result of `compute_candidate_iou`

    @property
    def iou(self) -> float:
        """The IoU of the masks, or of the boxes if there are no masks. Without a target, it is 1 for a rejection."""
        if not self.has_target:
            return float(not self.found)
        if self.overlap is None:
            return self.box_iou
        intersection, union = self.overlap
        return intersection / max(union, 1)


def compute_candidate_iou(prediction: Prediction, target_boxes: Sequence[np.ndarray]) -> float | None:
    """Return the highest IoU of a box that the model proposed with one of `target_boxes`, each [4].

    The result is None if the model ranks no candidates. A returned instance counts as a candidate, ranked or not.
    """
    if prediction.candidates is None:
        return None
    instance_boxes = [instance.box for instance in (prediction.best_guess or prediction).instances]
    boxes = np.vstack([prediction.candidates.boxes, *instance_boxes])
    return float(compute_iou(boxes[:, None], np.reshape(target_boxes, (-1, 4))).max(initial=0))


def select_target_scores(scores: Sequence[ExampleScore]) -> list[ExampleScore]:
    """Return the `scores` of the examples with a visible target or, if there are none, with any target."""
    target_scores = [score for score in scores if score.has_target]
    return [score for score in target_scores if not score.is_invisible] or target_scores


def summarize_scores(scores: Sequence[ExampleScore], protocol: str, *, with_t_acc: bool = False) -> dict[str, Any]:
    """Return the metrics of `scores`, each in [0, 1], with the example counts and the name of their `protocol`.

    mIoU, oIoU and the precisions cover the examples that have a target. Mask metrics cover those that have a mask. A
    metric that covers no example is omitted. An invisible target is included in "count", but in no metric.
    Unless `with_t_acc` is set, T-acc is omitted if every example has a target and the model rejected none.
    """
    metrics: dict[str, Any] = {"count": len(scores), "protocol": protocol}
    target_scores = select_target_scores(scores)
    no_target_scores = [score for score in scores if not score.has_target]
    mask_scores = [score for score in target_scores if score.overlap is not None]
    if mask_scores:
        metrics |= _compute_mask_metrics(mask_scores)
    if target_scores:
        metrics["box_precision@0.5"] = float(np.mean([score.box_iou >= 0.5 for score in target_scores]))
    if candidate_ious := [score.candidate_iou for score in target_scores if score.candidate_iou is not None]:
        metrics["candidate_recall"] = float(np.mean(np.array(candidate_ious) >= 0.5))
    metrics["truncated"] = float(np.mean([score.truncated for score in target_scores + no_target_scores]))
    if no_target_scores:
        metrics |= _compute_no_target_metrics(target_scores, no_target_scores)
    if target_scores and (with_t_acc or no_target_scores or not all(score.found for score in target_scores)):
        metrics["t_acc"] = float(np.mean([score.found for score in target_scores]))
    return metrics


def _compute_no_target_metrics(
    target_scores: list[ExampleScore], no_target_scores: list[ExampleScore]
) -> dict[str, Any]:
    """Return N-acc, with gIoU and cIoU as gRefCOCO defines them or, if there are no masks, with the box accuracy."""
    rejection_count = sum(not score.found for score in no_target_scores)
    metrics = {"no_target_count": len(no_target_scores), "n_acc": rejection_count / len(no_target_scores)}
    # An example without a target has an empty mask even in a box-only dataset.
    if any(score.overlap is not None for score in target_scores or no_target_scores):
        mask_scores = [score for score in target_scores + no_target_scores if score.overlap is not None]
        intersections, unions = np.array([score.overlap for score in mask_scores]).T
        unions = np.maximum(unions, [score.uncleared_union for score in mask_scores])
        metrics["giou"] = float(np.mean([score.iou for score in mask_scores]))
        metrics["ciou"] = float(intersections.sum() / max(unions.sum(), 1))
    else:
        hit_count = rejection_count + sum(score.box_iou >= 0.5 for score in target_scores)
        metrics["box_accuracy@0.5"] = hit_count / (len(no_target_scores) + len(target_scores))
    return metrics


def _compute_mask_metrics(scores: Sequence[ExampleScore]) -> dict[str, Any]:
    intersections, unions = np.array([score.overlap for score in scores]).T
    ious = intersections / unions.clip(1)
    metrics = {
        "mask_count": len(scores),
        "miou": float(ious.mean()),
        "oiou": float(intersections.sum() / max(unions.sum(), 1)),
    }
    for threshold in IOU_THRESHOLDS:
        metrics[f"precision@{threshold}"] = float((ious >= threshold).mean())
    has_holes = np.array([score.has_holes for score in scores])
    if has_holes.any():
        if not has_holes.all():
            metrics["miou_without_holes"] = float(ious[~has_holes].mean())
        metrics["miou_with_holes"] = float(ious[has_holes].mean())
    return metrics


def get_primary_metric_key(metrics: dict[str, Any]) -> str:
    """Return the key of gIoU if there are no-target examples, and else of mIoU, or of their equivalents for boxes."""
    return next(key for key in PRIMARY_METRIC_LABELS if key in metrics)


def get_primary_metric(metrics: dict[str, Any]) -> float:
    """Return the entry of `metrics` by which checkpoints are compared."""
    return metrics[get_primary_metric_key(metrics)]


def get_selection_key(metrics: dict[str, Any]) -> tuple[bool, float]:
    """Return a sort key that is highest for the best model's `metrics`.

    The primary metric alone is insufficient: a model that rejects every expression has a gIoU equal to the fraction of
    no-target examples, which may exceed that of a useful model.
    """
    return accepts_enough_targets(metrics), get_primary_metric(metrics)


def format_metrics(metrics: dict[str, Any]) -> str:
    """Return the main `metrics`, the example count and the protocol as one line of text."""
    values = ", ".join(f"{label} {metrics[key]:.3f}" for key, label in METRIC_LABELS.items() if key in metrics)
    no_target_text = f", {metrics['no_target_count']} without a target" if "no_target_count" in metrics else ""
    return f"{values} ({format_count(metrics['count'], 'expression')}{no_target_text}, {metrics['protocol']} protocol)"
