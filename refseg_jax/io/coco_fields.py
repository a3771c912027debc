"""Parsing the `bbox` and `segmentation` fields of COCO files, and validating them before pycocotools uses them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import UserError
from ..structures import masks, polygons

MAX_BOX_EXTENT = 1e7  # bounds |x| + |y| + width + height, in pixels
MAX_VERTICES = 1_000_000  # per object
# pycocotools samples every edge at steps of 0.2 pixels, so a distant vertex would exhaust the memory.
MAX_RELATIVE_COORDINATE = 10  # in multiples of the image's longer side
MAX_PERIMETER = 10_000_000  # per object, in pixels


def parse_bbox(bbox: Any) -> tuple[float, float, float, float]:
    """Validate COCO's `bbox` of x, y, width and height, and return it as x0, y0, x1, y1."""
    # Scalar arithmetic: readers call this for millions of boxes, and `boxes.xywh_to_xyxy` needs an array.
    if isinstance(bbox, list | tuple) and len(bbox) == 4:
        x, y, width, height = map(float, bbox)
        if width >= 0 and height >= 0 and abs(x) + abs(y) + width + height < MAX_BOX_EXTENT:
            return x, y, x + width, y + height
    raise UserError(f"its bbox must be [x, y, width, height], in or near the image, got {bbox!r:.80}")


def read_box(annotation: dict[str, Any]) -> np.ndarray:
    """Return the box [4] of `annotation` as x0, y0, x1, y1."""
    return np.array(parse_bbox(annotation["bbox"]))


def read_rle_or_polygons(segmentation: Any, height: int, width: int) -> masks.Rle | list[np.ndarray]:
    """Return the `segmentation` of a `height` x `width` image as it is stored: as an RLE, or as rings [n, 2]."""
    if not isinstance(segmentation, list | dict):
        raise UserError(f"its segmentation is neither polygons nor a run-length encoding: got {segmentation!r:.80}")
    if not segmentation:
        return []
    if isinstance(segmentation, dict) or not isinstance(segmentation[0], list | dict):
        segmentation = [segmentation]  # a single RLE, or one flat list of coordinates
    if isinstance(segmentation[0], dict):
        return masks.compute_union([_read_rle(part, height, width) for part in segmentation])
    if len(segmentation) == height and all(len(row) == width for row in segmentation):
        raise UserError("its segmentation is a bitmap: encode it with pycocotools.mask.encode")
    if all(np.shape(part[:3]) == (2,) for part in segmentation):
        segmentation = [segmentation]  # one polygon, as a list of points
    return [read_ring(part, height, width) for part in segmentation]


def read_segmentation(segmentation: Any, height: int, width: int) -> tuple[masks.Rle, list[np.ndarray] | None]:
    """Return the `height` x `width` mask of `segmentation`, and its rings [n, 2] or None if it is an RLE.

    A ring of fewer than 3 vertices covers no pixel.
    """
    rle_or_rings = read_rle_or_polygons(segmentation, height, width)
    if not isinstance(rle_or_rings, list):
        return rle_or_rings, None
    check_polygons(rle_or_rings)
    valid_rings = [ring for ring in rle_or_rings if len(ring) >= 3]
    return masks.rasterize_polygons(valid_rings, height, width), rle_or_rings


def read_ring(coordinates: list[float], height: int, width: int) -> np.ndarray:
    """Validate a polygon's `coordinates` in a `height` x `width` image, and return them as [n, 2]."""
    values = np.array(coordinates, np.float64)
    if values.size % 2:
        raise UserError("a polygon has an odd number of coordinates")
    check_vertex_range(values, height, width)
    return values.reshape(-1, 2)


def check_vertex_range(coordinates: np.ndarray, height: int, width: int) -> None:
    """Raise `UserError` if any of `coordinates` is NaN, or far outside a `height` x `width` image."""
    if not (np.abs(coordinates) <= MAX_RELATIVE_COORDINATE * max(height, width)).all():
        raise UserError("a polygon has a vertex that is far outside the image, or not a number")


def check_polygons(rings: Sequence[np.ndarray]) -> None:
    """Raise `UserError` if one object's `rings` [n, 2] are too complex to rasterize."""
    check_vertex_count(sum(map(len, rings)))
    if polygons.compute_perimeter(rings) > MAX_PERIMETER:
        raise UserError(f"the perimeter of its polygons is over {MAX_PERIMETER:,} pixels")


def check_vertex_count(vertex_count: int) -> None:
    """Raise `UserError` if one object's `vertex_count` exceeds `MAX_VERTICES`."""
    if vertex_count > MAX_VERTICES:
        raise UserError(f"its polygons have over {MAX_VERTICES:,} vertices")


def _read_rle(rle: dict[str, Any], height: int, width: int) -> masks.Rle:
    if [int(side) for side in rle["size"]] != [height, width]:
        raise UserError(f"its mask has size {rle['size']}, but the image has size {[height, width]} (height, width)")
    counts = rle["counts"]
    runs = masks.decode_runs(counts).tolist() if isinstance(counts, str) else counts
    if sum(runs) != height * width or min(runs) < 0 or any(run % 1 for run in runs):
        raise UserError(f"its mask's run lengths do not add up to the image's {height * width} pixels")
    return masks.encode_runs([int(run) for run in runs], height, width)
