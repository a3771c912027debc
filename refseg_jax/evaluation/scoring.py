"""Scores a file of predictions in COCO's result format, which any tool may have written."""

import collections
import dataclasses
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ..data.dataset import Dataset
from ..errors import UserError, add_error_context
from ..io import files
from ..io.coco_fields import check_polygons, check_vertex_range, read_box, read_ring, read_segmentation
from ..structures import boxes, masks
from ..structures.polygons import are_coordinates_normalized
from ..structures.prediction import Prediction
from .protocols import PROTOCOLS, SQUARE_SIZE, scale_rings_to_square
from .results import Evaluation, compute_metrics, score_example

type CocoResult = dict[str, Any]

MIN_BOXES_FOR_FORMAT_CHECK = 10  # fewer boxes could resemble another format by chance
MAX_LISTED_IDS = 3  # in an error message


def score_file(path: Path, dataset: Dataset, protocol: str = "native") -> Evaluation:
    """Score the JSON list of COCO results at `path` against `dataset` under `protocol`.

    An example without a result counts as a miss, even if it has no target. If no result has a segmentation, only box
    metrics are computed. If `dataset` has no-target examples and no result has "found", an empty result is a rejection.
    """
    results = _read_results(path)
    _check_ids(results, dataset, path)
    accepted_results = [result for result in results.values() if result.get("found", True)]
    is_box_only = bool(accepted_results) and not any(result.get("segmentation") for result in results.values())
    has_no_target_examples = not dataset.target_counts.all()
    is_found_implicit = has_no_target_examples and not any("found" in result for result in results.values())
    ids, predictions, scores = [], [], []
    fraction_flags = collections.defaultdict(list)  # by field: whether each result's value seems to be in fractions
    for example in tqdm(dataset, desc=dataset.name, unit=" expressions", leave=False, disable=None):
        with add_error_context(f"{path}: id {example.id!r}"):
            result = results.get(example.id)
            prediction, shapes = _parse_result(result, example.record.height, example.record.width)
            for field, coordinates in shapes.items():
                fraction_flags[field].append(are_coordinates_normalized(coordinates))
            if PROTOCOLS[protocol].scores_polygons:
                _check_square_polygons(prediction.best_guess or prediction)
        if result and is_found_implicit and "bbox" not in shapes and not masks.compute_area(prediction.rle):
            prediction = dataclasses.replace(prediction, found=False)
        score = score_example(prediction, example, protocol)
        if result is None and example.is_present and has_no_target_examples:
            score = score._replace(found=False)  # a miss in T-acc, as a missing no-target example is in N-acc
        ids.append(example.id)
        predictions.append(prediction)
        scores.append(score._replace(overlap=None) if is_box_only else score)
    _check_pixel_units(fraction_flags, path)
    _check_box_format(predictions, path)
    metrics = compute_metrics(dataset, protocol, ids, predictions, scores)
    metrics |= {
        "missing": len(ids) - len(results),
        "dataset": dataset.name,
        "dataset_fingerprint": dataset.compute_fingerprint(),
        "model": str(path),
        "model_fingerprint": hashlib.sha256(path.read_bytes()).hexdigest()[:16],
    }
    return Evaluation(metrics, ids, predictions, scores)


def _read_results(path: Path) -> dict[str, CocoResult]:
    """Return the results in the file at `path`, by expression id."""
    results = files.read_json(path)
    if not isinstance(results, list):
        raise UserError(f'{path} is not a list of results, such as [{{"id": ..., "segmentation": ...}}]')
    for number, result in enumerate(results, 1):
        if not isinstance(result, dict) or not isinstance(result.get("id"), str | int):
            raise UserError(f'{path}: result {number} has no "id", which must be the id of its expression')
    id_counts = collections.Counter(str(result["id"]) for result in results)
    duplicate_ids = [result_id for result_id, count in id_counts.items() if count > 1]
    if duplicate_ids:
        raise UserError(f"{path} has several results for {_format_ids(duplicate_ids)}: keep one for each expression")
    return {str(result["id"]): result for result in results}


def _check_ids(result_ids: Iterable[str], dataset: Dataset, path: Path) -> None:
    known_ids = {dataset.get_id(index) for index in range(len(dataset))}
    unknown_ids = [result_id for result_id in result_ids if result_id not in known_ids]
    if unknown_ids:
        raise UserError(
            f"{path} has results for {_format_ids(unknown_ids)}, which {dataset.name} does not contain; "
            f"its ids look like {dataset.get_id(0)!r}"
        )


def _check_square_polygons(prediction: Prediction) -> None:
    """Apply the limits on polygons at the size at which the "polyformer" protocol fills them."""
    if scaled_rings := scale_rings_to_square(prediction, SQUARE_SIZE):
        check_vertex_range(np.concatenate(scaled_rings), SQUARE_SIZE, SQUARE_SIZE)
        check_polygons(scaled_rings)


def _check_pixel_units(fraction_flags: dict[str, list[bool]], path: Path) -> None:
    """Reject a file in which most values of a field are in fractions of the image, which would otherwise score 0."""
    for field, flags in fraction_flags.items():
        if 2 * sum(flags) >= len(flags):
            raise UserError(
                f'{path}: "{field}" seems to be in fractions of the image in {sum(flags)} of {len(flags)} results; '
                "expected pixels: multiply x by the image's width and y by its height"
            )


def _check_box_format(predictions: list[Prediction], path: Path) -> None:
    """Reject a file whose boxes are all in corner format, which would otherwise just score badly."""
    with_boxes = [prediction for prediction in predictions if prediction.box.any()]
    if len(with_boxes) < MIN_BOXES_FOR_FORMAT_CHECK:
        return
    corners = np.array([prediction.box for prediction in with_boxes], float)
    image_sizes = np.array([prediction.rle["size"][::-1] for prediction in with_boxes])  # width, height
    origins, sizes = np.split(boxes.xyxy_to_xywh(corners), 2, axis=1)
    is_valid_as_corners = ((origins <= sizes) & (sizes <= image_sizes + 1)).all()
    outside_fraction = (corners[:, 2:] > 1.1 * image_sizes).any(axis=1).mean()
    if is_valid_as_corners and outside_fraction > 0.1:
        raise UserError(f"{path}: every bbox seems to be two corners; expected x, y, width and height inside the image")


def _format_ids(ids: list[str]) -> str:
    text = ", ".join(f"{result_id!r:.80}" for result_id in ids[:MAX_LISTED_IDS])
    return f"{text} and {len(ids) - MAX_LISTED_IDS} more" if len(ids) > MAX_LISTED_IDS else text


def _parse_result(result: CocoResult | None, height: int, width: int) -> tuple[Prediction, dict[str, np.ndarray]]:
    """Convert `result` to a prediction for an image of this size. None gives an empty prediction.

    Returns:
        The prediction, and the coordinates in each field of `result` that describes a shape.
    """
    if result is None:
        return Prediction(np.zeros(4), masks.rasterize_polygons([], height, width), score=0.0), {}
    found, truncated = result.get("found", True), result.get("truncated") is True
    if found not in (True, False):
        raise UserError(f'"found" must be true or false, got {found!r:.80}')
    if found and "bbox" not in result and "segmentation" not in result:
        raise UserError('the result has neither "bbox" nor "segmentation", and no "found": false')
    if not found and result.get("best_guess") is not None:
        result = result["best_guess"]  # `Prediction` clears it
        if not isinstance(result, dict):
            raise UserError(f'"best_guess" must be an object with a "segmentation", got {result!r:.80}')
    rle, rings = read_segmentation(result.get("segmentation") or [], height, width)
    shapes = {"segmentation": np.concatenate(rings)} if rings else {}
    if result.get("outline") is not None:
        rings = [read_ring(ring, height, width) for ring in result["outline"]]
        shapes |= {"outline": np.concatenate(rings)} if rings else {}
    box = read_box(result) if result.get("bbox") else masks.compute_bounding_box(rle)
    if result.get("bbox") and box.tolist() != [0, 0, 1, 1]:  # some tools write that box if they find nothing
        shapes["bbox"] = boxes.xyxy_to_xywh(box)
    score = float(result.get("score") or 0)  # in a video, overlapping pixels go to the mask with the higher score
    prediction = Prediction(box, rle, score, truncated, rings=rings, found=found)
    return prediction, {field: coordinates for field, coordinates in shapes.items() if coordinates.any()}
