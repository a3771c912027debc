"""Boxes as (x0, y0, x1, y1) on the last axis. Every function accepts both NumPy and JAX arrays."""

from typing import Any

Array = Any  # a NumPy or a JAX array

_MIN_AREA = 1e-12  # prevents a division by zero


def compute_area(boxes: Array) -> Array:
    """Return the areas [...] of `boxes` [..., 4]. A box with swapped corners has area 0."""
    return (boxes[..., 2] - boxes[..., 0]).clip(0) * (boxes[..., 3] - boxes[..., 1]).clip(0)


def compute_overlap(boxes: Array, other_boxes: Array) -> tuple[Array, Array]:
    """Return the intersection and union areas [...] of `boxes` and `other_boxes` [..., 4], which are broadcast."""
    xp = boxes.__array_namespace__()
    # One coordinate at a time, because NumPy is several times slower along an axis of length 2.
    width, height = (
        xp.minimum(boxes[..., axis + 2], other_boxes[..., axis + 2])
        - xp.maximum(boxes[..., axis], other_boxes[..., axis])
        for axis in (0, 1)
    )
    intersection = width.clip(0) * height.clip(0)
    return intersection, compute_area(boxes) + compute_area(other_boxes) - intersection


def compute_iou(boxes: Array, other_boxes: Array) -> Array:
    """Return the IoU [...] of `boxes` and `other_boxes` [..., 4], which are broadcast."""
    intersection, union = compute_overlap(boxes, other_boxes)
    return intersection / union.clip(_MIN_AREA)


def compute_pair_iou(box: Array, other_box: Array) -> float:
    """Return the IoU of `box` and `other_box` [4]. With Python floats, it takes a tenth of `compute_iou`'s time."""
    (x0, y0, x1, y1), (other_x0, other_y0, other_x1, other_y1) = box.tolist(), other_box.tolist()
    intersection = max(min(x1, other_x1) - max(x0, other_x0), 0) * max(min(y1, other_y1) - max(y0, other_y0), 0)
    area, other_area = max(x1 - x0, 0) * max(y1 - y0, 0), max(other_x1 - other_x0, 0) * max(other_y1 - other_y0, 0)
    return intersection / max(area + other_area - intersection, _MIN_AREA)


def compute_giou(boxes: Array, other_boxes: Array) -> Array:
    """Return the generalized IoU [...] of `boxes` and `other_boxes` [..., 4], which are broadcast.

    It is the IoU minus the fraction of the enclosing box that neither box covers.
    """
    xp = boxes.__array_namespace__()
    intersection, union = compute_overlap(boxes, other_boxes)
    top_left = xp.minimum(boxes[..., :2], other_boxes[..., :2])
    bottom_right = xp.maximum(boxes[..., 2:], other_boxes[..., 2:])
    enclosing_area = (bottom_right - top_left).prod(-1)
    return intersection / union.clip(_MIN_AREA) - (enclosing_area - union) / enclosing_area.clip(_MIN_AREA)


def xyxy_to_cxcywh(boxes: Array) -> Array:
    """Convert `boxes` [..., 4] from corners to center x, center y, width and height."""
    top_left, bottom_right = boxes[..., :2], boxes[..., 2:]
    return boxes.__array_namespace__().concat([(top_left + bottom_right) / 2, bottom_right - top_left], axis=-1)


def cxcywh_to_xyxy(boxes: Array) -> Array:
    """Convert `boxes` [..., 4] from center x, center y, width and height to corners."""
    center, half_size = boxes[..., :2], boxes[..., 2:] / 2
    return boxes.__array_namespace__().concat([center - half_size, center + half_size], axis=-1)


def xyxy_to_xywh(boxes: Array) -> Array:
    """Convert `boxes` [..., 4] from corners to COCO's x, y, width and height."""
    return boxes.__array_namespace__().concat([boxes[..., :2], boxes[..., 2:] - boxes[..., :2]], axis=-1)


def xywh_to_xyxy(boxes: Array) -> Array:
    """Convert `boxes` [..., 4] from COCO's x, y, width and height to corners."""
    return boxes.__array_namespace__().concat([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=-1)
