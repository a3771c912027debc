"""Computes the results of an evaluation from its predictions, and saves them to a directory."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..data.dataset import Dataset
from ..data.records import Example
from ..errors import UserError
from ..io import files
from ..io.file_names import generate_numbered_names
from ..structures import boxes, masks
from ..structures.prediction import Instance, Prediction
from .metrics import davis, summary
from .metrics.summary import ExampleScore
from .protocols import PROTOCOLS
from .report.page import write_report
from .validation_log import get_comparison_key, iterate_validations

RESULT_FILENAMES = {"metrics.json", "predictions.json", "report.html", "examples.png"}
NAME_KEYS = ("model", "dataset")  # the entries of metrics.json that are paths, and so identify nothing


class Evaluation(NamedTuple):
    """The results on one dataset. Each list has one entry for each example, in the dataset's order."""

    metrics: dict[str, Any]
    ids: list[str]
    predictions: list[Prediction]
    scores: list[ExampleScore]


def score_example(prediction: Prediction, example: Example, protocol: str) -> ExampleScore:
    """Compare `prediction` with the ground truth of `example` under `protocol`, a key of `PROTOCOLS`."""
    target = example.target
    overlap, uncleared_union = None, 0
    if target.rle is None:
        area = float(boxes.compute_area(target.box))
    else:
        area = masks.compute_area(target.rle)
        compute_overlap = PROTOCOLS[protocol].compute_overlap
        overlap = compute_overlap(prediction, target)
        if example.is_present and prediction.best_guess:
            _, uncleared_union = compute_overlap(prediction.best_guess, target)
    return ExampleScore(
        box_iou=boxes.compute_pair_iou(prediction.box, target.box),
        overlap=overlap,
        truncated=prediction.truncated,
        found=prediction.found,
        uncleared_union=uncleared_union,
        has_target=example.is_present,
        expression=example.expression,
        label=example.label,
        word_count=len(example.expression.split()),
        area_fraction=area / (example.record.height * example.record.width),
        is_invisible=example.is_present and target.rle is not None and area == 0,
        has_holes=bool(target.holes),
        candidate_iou=summary.compute_candidate_iou(prediction, [member.box for member in example.targets]),
    )


def compute_metrics(
    dataset: Dataset, protocol: str, ids: list[str], predictions: list[Prediction], scores: list[ExampleScore]
) -> dict[str, Any]:
    """Return the summary of `scores`, with J and F of `predictions` if they are masks for a video `dataset`."""
    metrics = summary.summarize_scores(scores, protocol)
    if "miou" in metrics:
        metrics |= davis.compute_video_metrics(dataset, ids, predictions)
    if dataset.model_labels:
        metrics["model_labels"] = dataset.model_labels
    return metrics


def format_label_notice(metrics: dict[str, Any]) -> str:
    """Return a sentence that says which of the labels behind `metrics` a model made, or "" if there are none."""
    if not metrics.get("model_labels"):
        return ""
    return (
        f"The ground truth is model-labelled ({metrics['model_labels']}): "
        "metrics against those labels measure agreement with that model, not accuracy"
    )


def format_results(metrics: dict[str, Any]) -> str:
    """Return the main `metrics` as text for the terminal. Video metrics and notes each get an indented line."""
    notes = metrics.get("note"), format_label_notice(metrics)
    lines = [summary.format_metrics(metrics), davis.format_video_metrics(metrics), *notes]
    return "\n  ".join(line for line in lines if line)


def save_evaluation(
    evaluation: Evaluation,
    dataset: Dataset,
    directory: Path,
    log: Sequence[dict] = (),
    *,
    with_predictions: bool = True,
) -> Path:
    """Write the files in `RESULT_FILENAMES` atomically, and return the directory that holds them.

    Args:
        evaluation: The results to save.
        dataset: The dataset that was evaluated, from which the report reads its example images.
        directory: The output directory. It is replaced only if it holds nothing but results on the same dataset and
            protocol, of the same model or of a validation in `log`. Otherwise a number is appended to its name.
        log: The entries of the run's `metrics.jsonl`, for the report's training curves.
        with_predictions: Whether to write `predictions.json`.
    """
    candidates = (directory.with_name(name) for name in generate_numbered_names(directory.name))
    filenames = RESULT_FILENAMES if with_predictions else RESULT_FILENAMES - {"predictions.json"}
    output_directory = next(path for path in candidates if _is_replaceable(path, filenames, evaluation.metrics, log))
    with files.write_atomically(output_directory) as staging_directory:
        staging_directory.mkdir()
        files.write_json(staging_directory / "metrics.json", evaluation.metrics)
        if with_predictions:
            files.write_json(staging_directory / "predictions.json", _make_coco_results(evaluation), indent=None)
        write_report(
            staging_directory,
            dataset,
            evaluation.metrics,
            evaluation.predictions,
            evaluation.scores,
            log,
            directory.name,
            format_label_notice(evaluation.metrics),
        )
    return output_directory


def get_directory_names(datasets: Sequence[Dataset]) -> list[str]:
    """Return a distinct name for the results of each of `datasets`, such as "refcoco_val"."""
    names: list[str] = []
    for dataset in datasets:
        base_name = re.sub(r"[^\w+-]+", "_", Path(dataset.name).name).strip("_")
        names.append(next(name for name in generate_numbered_names(base_name) if name not in names))
    return names


def _is_replaceable(directory: Path, filenames: set[str], metrics: dict[str, Any], log: Sequence[dict]) -> bool:
    """Return whether `directory` is missing or empty, or has only `filenames`, of a result that `metrics` supersede."""
    if files.is_missing_or_empty(directory):
        return True
    if not directory.is_dir() or any(path.name not in filenames for path in directory.iterdir()):
        return False
    try:
        stored_metrics = files.read_json(directory / "metrics.json")
    except UserError:
        return False
    return isinstance(stored_metrics, dict) and _is_superseded(stored_metrics, metrics, log)


def _is_superseded(stored_metrics: dict[str, Any], metrics: dict[str, Any], log: Sequence[dict]) -> bool:
    """Return whether `metrics` repeat the evaluation of `stored_metrics`, for its model or a later step of its run."""
    is_comparable = get_comparison_key(stored_metrics) == get_comparison_key(metrics)
    if is_comparable and stored_metrics.get("model_fingerprint") == metrics.get("model_fingerprint"):
        return True
    if "dataset_fingerprint" not in stored_metrics:
        is_comparable = all(stored_metrics.get(key) == metrics.get(key) for key in ("dataset", "count", "protocol"))
    values = {key: value for key, value in stored_metrics.items() if key not in NAME_KEYS}
    return is_comparable and any(values.items() <= entry.metrics.items() for entry in iterate_validations(log))


def _make_coco_results(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Return the content of `predictions.json`, from which `refseg score` computes the same metrics."""
    with_polygons = PROTOCOLS[evaluation.metrics["protocol"]].scores_polygons
    results = []
    for example_id, prediction in zip(evaluation.ids, evaluation.predictions, strict=True):
        result = {"id": example_id, **_make_coco_fields(prediction, with_polygons), "truncated": prediction.truncated}
        if "n_acc" in evaluation.metrics or prediction.presence is not None or not prediction.found:
            result |= {"found": prediction.found, "presence": prediction.presence}
        if len(prediction.instances) > 1:
            result["instances"] = [_make_coco_fields(instance, with_polygons) for instance in prediction.instances]
        if prediction.best_guess:
            result["best_guess"] = _make_coco_fields(prediction.best_guess, with_polygons)
        results.append(result)
    return results


def _make_coco_fields(instance: Instance, with_polygons: bool) -> dict[str, Any]:
    # Subtracting in float64 lets a reader recover the corners of a float32 box exactly.
    fields = {"bbox": boxes.xyxy_to_xywh(instance.box.astype(float)).tolist(), "segmentation": instance.rle}
    if with_polygons and instance.rings is not None and not instance.holes:
        fields["outline"] = [ring.ravel().tolist() for ring in instance.rings]
    return fields | {"score": instance.score}
