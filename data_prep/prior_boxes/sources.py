"""The sources of prior boxes: a detector, a detection file, or the dataset's own annotations."""

import collections
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from refseg_jax.data.phrases import find_noun_phrases
from refseg_jax.data.records import Example, PriorBoxes
from refseg_jax.data.storage.stored_dataset import StoredDataset
from refseg_jax.errors import UserError, add_error_context
from refseg_jax.io.coco_fields import parse_bbox
from refseg_jax.io.files import read_json
from refseg_jax.models.glip.config import SCORE_THRESHOLD as GLIP_THRESHOLD

ScoredBoxes = tuple[np.ndarray, np.ndarray]  # boxes [n, 4] in pixels and scores [n], by descending score


class BoxSource(NamedTuple):
    """A provider of prior boxes, and the identity that is stored with them."""

    name: str
    fingerprint: str  # equal for sources that return the same boxes
    threshold: float  # the default minimum score
    find_boxes: Callable[[Sequence[Example]], list[ScoredBoxes]]  # takes the examples of one image


def load_detector_source(detector_name: str, dtype: str) -> BoxSource:
    """Return a source that runs the detector `detector_name` in `dtype` on the noun phrases of each expression."""
    from refseg_jax.inference.detectors import load_detector  # imports JAX, which the other sources do not need

    if not detector_name:
        raise UserError("--detector is empty")
    detector = load_detector(detector_name, dtype)

    def find_boxes(examples: Sequence[Example]) -> list[ScoredBoxes]:
        captions = sorted({example.expression for example in examples if example.expression})
        queries = [(caption, find_noun_phrases(caption)) for caption in captions]
        results = detector.detect_queries(examples[0].record.open_image(), queries) if queries else []
        by_caption = {caption: (result.boxes, result.scores) for caption, result in zip(captions, results, strict=True)}
        no_boxes = np.empty((0, 4)), np.empty(0)
        return [by_caption.get(example.expression, no_boxes) for example in examples]

    return BoxSource(detector.name, f"{detector.compute_fingerprint()}-{dtype}", detector.threshold, find_boxes)


def make_annotation_source() -> BoxSource:
    """Return a source that gives each example the annotated boxes of the other objects in its image."""

    def find_boxes(examples: Sequence[Example]) -> list[ScoredBoxes]:
        return [(priors.boxes, priors.scores) for priors in map(PriorBoxes.from_annotations, examples)]

    return BoxSource("annotations", "annotations", 0.0, find_boxes)


def read_file_source(path: Path, datasets: Sequence[StoredDataset]) -> tuple[BoxSource, set[str]]:
    """Return a source for the COCO results file at `path`, and the names of the splits that it has detections for.

    The `id` of each detection must be that of an expression in `datasets`.
    """
    split_by_id = {dataset.get_id(index): dataset.split for dataset in datasets for index in range(len(dataset))}
    detections = _read_detections(path, split_by_id)

    def get_boxes(example: Example) -> ScoredBoxes:
        rows = np.array(sorted(detections.get(example.id, []), key=lambda row: -row[4])).reshape(-1, 5)
        return rows[:, :4], rows[:, 4]

    fingerprint = hashlib.sha256(repr(sorted(detections.items())).encode()).hexdigest()[:16]
    source = BoxSource(path.name, fingerprint, GLIP_THRESHOLD, lambda examples: list(map(get_boxes, examples)))
    return source, {split_by_id[expression_id] for expression_id in detections}


def _read_detections(path: Path, split_by_id: dict[str, str]) -> dict[str, list[list[float]]]:
    """Return the rows x0, y0, x1, y1, score by expression id."""
    entries = read_json(path)
    if not isinstance(entries, list) or not entries:
        raise UserError(f"{path} must contain a list of detections, each with an id, a bbox and a score")
    detections = collections.defaultdict(list)
    for number, entry in enumerate(entries, 1):
        with add_error_context(f"{path}: detection {number}"):
            if entry["id"] not in split_by_id:
                raise UserError(f"the dataset has no expression {entry['id']!r}; its ids are like {min(split_by_id)!r}")
            score = float(entry["score"])
            if not 0 <= score <= 1:
                raise UserError(f"score must be in [0, 1], got {score}")
            detections[entry["id"]].append([*parse_bbox(entry["bbox"]), score])
    return detections
