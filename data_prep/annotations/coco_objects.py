"""Conversion of COCO's `bbox` and `segmentation` fields, which several formats use, to objects."""

from typing import Any

import numpy as np

from refseg_jax.data.records import AnnotatedObject
from refseg_jax.errors import UserError
from refseg_jax.io.coco_fields import parse_bbox, read_rle_or_polygons

from ..issues import IssueLog
from .builder import FLIPPED_BOX, AnnotationBuilder


def build_coco_object(bbox: Any, segmentation: Any, builder: AnnotationBuilder) -> AnnotatedObject | None:
    """Return the object for a `bbox` and a `segmentation`, or None if `builder` drops it.

    The object is box-only if `segmentation` has neither a mask nor a valid polygon.
    """
    box = parse_signed_bbox(bbox, builder.issues) if bbox else None
    rle_or_rings = read_rle_or_polygons(segmentation or [], builder.height, builder.width)
    if isinstance(rle_or_rings, list):
        nonempty_rings = [ring for ring in rle_or_rings if ring.size]
        rings = builder.drop_degenerate_polygons(nonempty_rings)
        if rings:
            builder.check_pixel_units(max(ring.max() for ring in rings))
            target = builder.build_from_polygons(rings)
        elif box:
            builder.check_pixel_units(max(box))
            return builder.build_from_box(box)
        elif nonempty_rings:
            return None
        else:
            raise UserError("it has neither a segmentation nor a bbox")
    else:
        target = builder.build_from_mask(rle_or_rings)
    return builder.apply_stated_box(target, np.array(box)) if target and box else target


def parse_signed_bbox(bbox: Any, issues: IssueLog) -> tuple[float, float, float, float]:
    """Return `bbox` as x0, y0, x1, y1. A box that was dragged up or to the left may have a negative size."""
    if isinstance(bbox, list | tuple) and len(bbox) == 4:
        x, y, width, height = map(float, bbox)
        if width < 0 or height < 0:
            issues.add_issue(FLIPPED_BOX)
            bbox = [x + min(width, 0), y + min(height, 0), abs(width), abs(height)]
    return parse_bbox(bbox)
