"""The texts and the box of a COCO annotation, including the attributes that CVAT adds."""

import math
from typing import Any

import numpy as np

from refseg_jax.errors import UserError

from ..annotations.coco_objects import parse_signed_bbox
from ..annotations.texts import parse_texts
from ..issues import IssueLog
from .coco_labels import normalize_id


def get_category_names(annotation: dict[str, Any], category_names: dict[str, Any]) -> list[str]:
    """Return the names that `category_names` has for the `category_id` of `annotation`."""
    category_id = normalize_id(annotation.get("category_id"))
    names = parse_texts(category_names.get(category_id))
    if not names:
        raise UserError(f"it has no expressions, and its category_id, {category_id}, has no name in the categories")
    return names


def get_expressions(annotation: dict[str, Any], category_names: dict[str, Any]) -> list[str]:
    """Return the own expressions of `annotation`, or else the names of its category."""
    for fields in (annotation, _get_cvat_attributes(annotation)):
        for key, value in fields.items():
            if key.lower() in ("expressions", "expression") and (texts := parse_texts(value)):
                return texts
    return get_category_names(annotation, category_names)


def get_axis_aligned_bbox(annotation: dict[str, Any], issues: IssueLog) -> Any:
    """Return the bbox of `annotation`. For a rotated rectangle, CVAT stores the unrotated one and the angle."""
    bbox = annotation.get("bbox")
    degrees = _get_cvat_attributes(annotation).get("rotation")
    if not (bbox and degrees and isinstance(degrees, int | float)) or annotation.get("segmentation"):
        return bbox
    top_left, bottom_right = np.reshape(parse_signed_bbox(bbox, issues), (2, 2))
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    size = np.array([[cos, sin], [sin, cos]]) @ (bottom_right - top_left)
    return [*(top_left + bottom_right - size) / 2, *size]


def _get_cvat_attributes(annotation: dict[str, Any]) -> dict[str, Any]:
    attributes = annotation.get("attributes")
    return attributes if isinstance(attributes, dict) else {}
