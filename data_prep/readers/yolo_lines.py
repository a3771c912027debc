"""The lines of a YOLO label file: boxes and polygons, and the predictions that resemble them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from refseg_jax.data.records import AnnotatedObject
from refseg_jax.errors import UserError
from refseg_jax.structures.polygons import are_coordinates_normalized

from ..annotations.builder import FLIPPED_BOX, AnnotationBuilder
from .paths import read_text_file

PREDICTION_HINT = "remove any confidence or track id from the end of the line"
BOX_TOLERANCE = 0.01  # by which a predicted box may extend outside the image, in fractions of its size


def read_label_lines(path: Path) -> dict[int, list[str]]:
    """Return the fields of each line of `path` that is neither empty nor a comment, by line number."""
    lines = enumerate(read_text_file(path).splitlines(), 1)
    return {number: line.split() for number, line in lines if line.strip() and not line.lstrip().startswith("#")}


def get_class_name(class_field: str, class_names: dict[str, str]) -> str:
    """Return the item of `class_names` for `class_field`, which is the first field of a line."""
    class_index = float(class_field)
    class_name = class_names.get(f"{class_index:g}")
    if not class_name:
        raise UserError(f"class {class_index:g} has no name; there are {len(class_names)}, indexed from 0")
    return class_name


def read_class_labels(path: Path, class_names: dict[str, str]) -> set[str] | None:
    """Return the `class_names` that occur in the label file `path`, or None if the class of a line is unknown."""
    try:
        return {get_class_name(fields[0], class_names) for fields in read_label_lines(path).values()}
    except ValueError:  # the job that reads this file reports the error, with its line
        return None


def have_track_ids(label_paths: Iterable[Path]) -> bool:
    """Return whether there are several lines in `label_paths`, all of which end in a confidence and a track id.

    One such line may be a polygon whose last vertex is on the image's border.
    """
    line_count = 0
    for path in label_paths:
        try:
            for _, *fields in read_label_lines(path).values():
                coordinates = [float(field) for field in fields]
                if len(coordinates) % 2:  # a prediction without a track id, which is always rejected
                    continue
                if not _may_have_track_id(coordinates):
                    return False
                line_count += 1
        except ValueError:  # the job that reads this file reports the error, with its line
            continue
    return line_count > 1


def build_object(fields: Sequence[str], builder: AnnotationBuilder, is_tracked: bool) -> AnnotatedObject | None:
    """Return the object for the `fields` that follow a line's class. `is_tracked` is the result of `have_track_ids`."""
    coordinates = [float(field) for field in fields]
    if len(coordinates) < 4 or len(coordinates) % 2:
        raise UserError(
            f"it has {len(coordinates)} numbers after the class: a box has 4, and a polygon 2 per vertex; "
            + PREDICTION_HINT
        )
    if _may_have_track_id(coordinates):
        if is_tracked or coordinates[-1] > 1:
            raise UserError("it ends in a confidence and a track id: remove them from each line")
        if _is_tracked_box(coordinates) and fields[-1] == "1":
            raise UserError(
                "it is a box with a confidence and track id 1, or a triangle: "
                "remove the last two numbers from a box, or write the last number of a triangle as 1.0"
            )
    if not are_coordinates_normalized(coordinates):  # also rejects NaN
        raise UserError("its coordinates are not fractions of the image size in [0, 1]")
    points = np.reshape(coordinates, (-1, 2)) * (builder.width, builder.height)
    if len(points) > 2:
        return builder.build_from_polygons([points])
    center, size = points
    if size.min() < 0:
        builder.issues.add_issue(FLIPPED_BOX)
    return builder.build_from_box([*(center - abs(size) / 2), *(center + abs(size) / 2)])


def _may_have_track_id(numbers: Sequence[float]) -> bool:
    """Return whether `numbers` can be a shape, a confidence and a track id. An edge along the border is not one."""
    if len(numbers) < 6:
        return False
    *coordinates, confidence, track_id = numbers
    is_border_edge = track_id in (coordinates[1], coordinates[-1])
    return 0 < confidence < 1 and track_id >= 0 and track_id.is_integer() and not is_border_edge


def _is_tracked_box(numbers: Sequence[float]) -> bool:
    center, size = np.reshape(numbers[:4], (2, 2))
    return len(numbers) == 6 and bool((np.abs(center - 0.5) + size / 2 <= 0.5 + BOX_TOLERANCE).all())
