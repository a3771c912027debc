"""The protocols by which a predicted mask is compared with the ground truth. Every result records its protocol.

"native" compares masks at the image's own size. "polyformer" reproduces the evaluation code of PolyFormer's authors,
which re-encodes the image as a JPEG and compares masks on a 512×512 grid.
"""

import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..data.records import AnnotatedObject
from ..structures import masks, polygons
from ..structures.prediction import Prediction

SQUARE_SIZE = 512  # the side length at which the "polyformer" protocol compares masks


class Protocol(NamedTuple):
    """How an image is presented to a model, and how the model's prediction is compared with the ground truth."""

    preprocess_image: Callable[[Image.Image], Image.Image]
    # Returns the pixel counts of the intersection and the union.
    compute_overlap: Callable[[Prediction, AnnotatedObject], tuple[int, int]]
    scores_polygons: bool = False  # if a prediction has polygons, they are scored instead of its mask


def _compute_native_overlap(prediction: Prediction, target: AnnotatedObject) -> tuple[int, int]:
    assert target.rle is not None
    return masks.compute_overlap(prediction.rle, target.rle)


def _reencode_as_jpeg(image: Image.Image) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=75)
    return Image.open(buffer).convert("RGB")


def _resize_nearest(rle: masks.Rle, size: int) -> np.ndarray:
    """Return `rle` as bool [size, size] in column-major order. Output pixel i is input pixel i * length // size.

    The rows are resized by moving the ends of the runs, which is much faster than indexing the decoded mask.
    """
    height, width = rle["size"]
    columns, rows = np.divmod(masks.decode_runs(rle["counts"]).cumsum(), height)
    runs = columns * size + (rows * size + height - 1) // height
    runs[1:] -= runs[:-1]
    is_foreground = np.zeros(len(runs), bool)
    is_foreground[1::2] = True
    return is_foreground.repeat(runs).reshape(width, size).take(np.arange(size) * width // size, 0).T


def make_square_target_mask(target: AnnotatedObject, size: int) -> np.ndarray:
    """Return the mask of `target` as PolyFormer's authors prepare it, bool [size, size].

    Their preparation drops the pixels that several parts cover.
    """
    assert target.rle is not None
    mask = _resize_nearest(target.rle, size)
    if len(target.parts) > 1 and not target.holes:
        part_rles = [masks.rasterize_polygons([part], *target.rle["size"]) for part in target.parts]
        if sum(map(masks.compute_area, part_rles)) > masks.compute_area(masks.compute_union(part_rles)):
            mask &= sum(_resize_nearest(part_rle, size) for part_rle in part_rles) < 2
    return mask


def scale_rings_to_square(prediction: Prediction, size: int) -> list[np.ndarray]:
    """Return the rings of `prediction`, each [n, 2], in pixels of the image resized to `size` by `size`."""
    height, width = prediction.rle["size"]
    return [ring / (width, height) * size for ring in prediction.rings or ()]


def make_square_predicted_mask(prediction: Prediction, size: int) -> np.ndarray:
    """Return the mask of `prediction` as PolyFormer's authors compute it, bool [size, size].

    The vertices are truncated to integers and the polygons are filled. Their code does not support holes, so if
    `prediction` has holes, or no polygons, its mask is resized instead.
    """
    if prediction.rings is None or prediction.holes:
        return _resize_nearest(prediction.rle, size)
    mask = np.zeros((size, size), bool)
    for ring in scale_rings_to_square(prediction, size):
        if len(ring):
            # Rounding before truncating preserves a coordinate that was an integer before it was scaled to the image.
            mask |= polygons.fill_ring(ring.round(8).astype(int), size)
    return mask


def compute_square_overlap(prediction: Prediction, target: AnnotatedObject, size: int = SQUARE_SIZE) -> tuple[int, int]:
    """Return the pixel counts of the intersection and the union of `prediction` and `target` at `size` by `size`."""
    predicted_mask = make_square_predicted_mask(prediction, size)
    target_mask = make_square_target_mask(target, size)
    # The masks may differ in memory order, which is slow, so they are intersected only where both can be set.
    rows, columns = predicted_mask.any(1), target_mask.any(0)
    window = np.s_[rows.argmax() : size - rows[::-1].argmax(), columns.argmax() : size - columns[::-1].argmax()]
    intersection = int(np.count_nonzero(predicted_mask[window] & target_mask[window]))
    return intersection, int(np.count_nonzero(predicted_mask) + np.count_nonzero(target_mask)) - intersection


PROTOCOLS = {
    "native": Protocol(lambda image: image, _compute_native_overlap),
    "polyformer": Protocol(_reencode_as_jpeg, compute_square_overlap, scores_polygons=True),
}
