"""Conversion of boxes, polygons and masks to objects that lie inside their image."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from refseg_jax.data.records import AnnotatedObject
from refseg_jax.errors import UserError
from refseg_jax.io.coco_fields import check_polygons, check_vertex_count, check_vertex_range
from refseg_jax.structures import boxes, masks, polygons

from ..issues import IssueLog

CLIPPED_POLYGON = "repaired: a polygon was clipped to the image"
FLIPPED_BOX = "repaired: a box with a negative width or height was flipped"
CLIPPING_TOLERANCE = 0.01  # in pixels; a smaller overhang is clipped without an issue
MIN_STATED_BOX_IOU = 0.5  # with the mask's bounding box


@dataclasses.dataclass(frozen=True)
class AnnotationBuilder:
    """Builds the objects of one image. A method that drops a shape logs the reason in `issues` and returns None."""

    height: int
    width: int
    issues: IssueLog

    def build_from_box(self, box: Sequence[float]) -> AnnotatedObject | None:
        """Return a box-only object for `box`, which is x0, y0, x1, y1, clipped to the image."""
        x0, y0, x1, y1 = box
        left, top, right, bottom = max(x0, 0), max(y0, 0), min(x1, self.width), min(y1, self.height)
        if not (left < right and top < bottom):
            self.issues.add_issue("dropped: a box with no area inside the image")
            return None
        if max(-x0, -y0, x1 - self.width, y1 - self.height) > CLIPPING_TOLERANCE:
            self.issues.add_issue("repaired: a box was clipped to the image")
        return AnnotatedObject(np.array([left, top, right, bottom], float))

    def build_from_polygons(self, rings: Sequence[np.ndarray]) -> AnnotatedObject | None:
        """Return the union of the polygons `rings`, each [n, 2].

        The mask is rasterized before the polygons are clipped, so that it equals pycocotools' mask.
        """
        rings = self.drop_degenerate_polygons(rings)
        if not rings:
            return None
        box = polygons.compute_bounding_box(rings)
        check_vertex_range(box, self.height, self.width)
        check_polygons(rings)
        rle = masks.rasterize_polygons(rings, self.height, self.width)
        if not masks.compute_area(rle):
            self.issues.add_issue("dropped: a polygon that covers no pixel of the image")
            return None
        overhang = max(-box[0], -box[1], box[2] - self.width, box[3] - self.height)
        if overhang > 0:
            clipped_rings = [polygons.clip_to_image(ring, self.height, self.width) for ring in rings]
            rings = [ring for ring in clipped_rings if len(ring) >= 3]
            box = polygons.compute_bounding_box(rings)
        if overhang > CLIPPING_TOLERANCE:
            self.issues.add_issue(CLIPPED_POLYGON)
        return AnnotatedObject(box, rle, tuple(rings))

    def build_from_mask(self, rle: masks.Rle) -> AnnotatedObject | None:
        """Return the object for the mask `rle`, with its contours as polygons."""
        self.check_mask_size(*rle["size"])
        if not masks.compute_area(rle):
            self.issues.add_issue("dropped: an empty mask")
            return None
        check_vertex_count(len(rle["counts"]) // 10)  # rejects noise before it is traced
        parts, holes = polygons.trace_contours(rle)
        check_vertex_count(sum(map(len, parts + holes)))
        return AnnotatedObject(masks.compute_bounding_box(rle), rle, tuple(parts), tuple(holes))

    def subtract_object(self, target: AnnotatedObject, removed: AnnotatedObject) -> AnnotatedObject | None:
        """Return `target` without the pixels of `removed`. Both must have a mask."""
        assert target.rle is not None
        assert removed.rle is not None
        intersection, _ = masks.compute_overlap(target.rle, removed.rle)
        if not intersection:
            return target
        return self.build_from_mask(masks.encode(masks.decode(target.rle) & ~masks.decode(removed.rle)))

    def apply_stated_box(self, target: AnnotatedObject, box: np.ndarray) -> AnnotatedObject:
        """Return `target` with the `box` [4] that its annotation states, unless that contradicts its mask."""
        box = box.clip(0, [self.width, self.height] * 2)
        if np.abs(box - target.box).max() <= 1 or boxes.compute_iou(box, target.box) >= MIN_STATED_BOX_IOU:
            return dataclasses.replace(target, box=box) if boxes.compute_area(box) else target
        self.issues.add_issue("repaired: a box that does not match its mask was recomputed from the mask")
        return target

    def drop_degenerate_polygons(self, rings: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the `rings` that have at least three vertices."""
        valid_rings = []
        for ring in rings:
            if len(ring) >= 3:
                valid_rings.append(ring)
            else:
                self.issues.add_issue("dropped: a polygon with fewer than three vertices")
        return valid_rings

    def check_mask_size(self, height: int, width: int) -> None:
        """Raise `UserError` unless a mask of `height` and `width` has the size of the image."""
        if (height, width) != (self.height, self.width):
            raise UserError(f"its mask is {width}×{height} pixels, but its image is {self.width}×{self.height}")

    def check_pixel_units(self, max_coordinate: float) -> None:
        """Raise `UserError` if a shape whose largest coordinate is `max_coordinate` is in fractions of the image."""
        is_single_pixel = self.width == self.height == 1  # where fractions and pixels are the same
        if max_coordinate > 0 and polygons.are_coordinates_normalized(max_coordinate) and not is_single_pixel:
            raise UserError(
                "its coordinates are fractions of the image size, but must be pixels: "
                "multiply x by the image's width and y by its height"
            )
