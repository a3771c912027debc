"""Selects the examples that the report shows, and draws each with its prediction and its ground truth."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from ...data.dataset import Dataset
from ...data.records import Example
from ...structures.prediction import Prediction
from ...visualization.overlays import (
    GROUND_TRUTH_COLOR,
    PREDICTION_COLOR,
    draw_instances,
    draw_overlay,
    encode_jpeg_data_url,
)
from ..metrics.summary import ExampleScore

TILE_SIZE = 320  # the long side of a tile's image, in pixels
EXTREME_COUNT = 8  # examples in each gallery except "Evenly sampled"
SAMPLE_COUNT = 12  # examples in the gallery "Evenly sampled"


class Tile(NamedTuple):
    """One example in a gallery."""

    image: Image.Image  # with the prediction and the ground truth drawn on it
    id: str
    expression: str
    outcome: str  # the IoU, or how the model's `found` relates to the ground truth

    @property
    def data_url(self) -> str:
        """The image as a `data:` URL."""
        return encode_jpeg_data_url(self.image)


def make_galleries(
    dataset: Dataset, predictions: Sequence[Prediction], scores: Sequence[ExampleScore]
) -> dict[str, list[Tile]]:
    """Return the galleries by title, reading only the records that they show. A gallery may be empty.

    "Worst" and "Best" have examples with a target, and "Wrongly accepted" has those without one, the most confident
    first. `predictions` and `scores` have one entry for each example of `dataset`.
    """
    visible_indices = [index for index, score in enumerate(scores) if not score.is_invisible] or range(len(scores))
    target_indices = [index for index in visible_indices if scores[index].has_target]
    ranked_indices = sorted(target_indices, key=lambda index: scores[index].iou)
    midpoint = (len(ranked_indices) + 1) // 2  # no example may be among both the worst and the best
    accepted_indices = [index for index, score in enumerate(scores) if score.found and not score.has_target]
    accepted_indices.sort(key=lambda index: predictions[index].presence or predictions[index].score, reverse=True)
    sample_positions = np.unique(np.linspace(0, len(visible_indices) - 1, SAMPLE_COUNT).astype(int))
    indices_by_title = {
        "Worst": select_one_per_image(dataset, ranked_indices[:midpoint]),
        "Wrongly accepted": select_one_per_image(dataset, accepted_indices),
        "Best": select_one_per_image(dataset, reversed(ranked_indices[midpoint:])),
        "Evenly sampled": [visible_indices[position] for position in sample_positions],
    }
    return {
        title: [make_tile(dataset[index], predictions[index], scores[index]) for index in indices]
        for title, indices in indices_by_title.items()
    }


def select_one_per_image(dataset: Dataset, example_indices: Iterable[int]) -> list[int]:
    """Return the first `EXTREME_COUNT` of `example_indices` that belong to distinct images.

    The expressions for one object tend to score alike, and would otherwise fill a gallery with one image.
    """
    first_by_record: dict[int, int] = {}
    for example_index in example_indices:
        record_index, _ = dataset.locate_example(example_index)
        first_by_record.setdefault(record_index, example_index)
        if len(first_by_record) == EXTREME_COUNT:
            break
    return list(first_by_record.values())


def make_tile(example: Example, prediction: Prediction, score: ExampleScore) -> Tile:
    image = example.record.open_image()
    overlay = draw_instances(image, prediction.instances, [PREDICTION_COLOR], TILE_SIZE)
    scale = TILE_SIZE / max(image.size)
    for target in example.targets:
        target_rings = [ring * scale for ring in target.parts + target.holes]
        overlay = draw_overlay(overlay, target.box * scale, None, target_rings, GROUND_TRUTH_COLOR)
    return Tile(overlay, example.id, example.expression, _format_outcome(score))


def _format_outcome(score: ExampleScore) -> str:
    if score.has_target:
        return f"IoU {score.iou:.2f}" if score.found else "Wrongly rejected"
    return "Wrongly accepted" if score.found else "Correctly rejected"
