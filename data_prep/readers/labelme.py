"""The reader for LabelMe, which writes one JSON file per image.

It has no list of classes, and its labels are free text, so a label that an image lacks is not a negative.
"""

import base64
import functools
from pathlib import Path
from typing import Any

import numpy as np

from refseg_jax.data.records import AnnotatedObject, Record, merge_objects
from refseg_jax.errors import UserError, add_error_context
from refseg_jax.io.coco_fields import check_vertex_range
from refseg_jax.io.files import read_json
from refseg_jax.io.images import IMAGE_SUFFIXES
from refseg_jax.structures import masks, polygons

from ..annotations.builder import CLIPPED_POLYGON, AnnotationBuilder
from ..annotations.images import parse_image_size, read_source_image
from ..annotations.mask_files import read_mask
from ..annotations.records import UNLABELED_IMAGE, build_labeled_record
from ..annotations.texts import parse_text
from ..issues import IssueLog
from ..writer.jobs import Job
from .paths import ImagePathResolver, find_image_by_stem, list_files
from .split_names import infer_split

IGNORED_LABEL = "__ignore__"
BACKGROUND_LABEL = "_background_"
POLYGON_SHAPE_TYPES = ("polygon", "quadrilateral", "oriented_rectangle", "rotation")
ZERO_AREA_SHAPE_TYPES = ("point", "points", "line", "linestrip")
CIRCLE_VERTEX_COUNT = 64


def read_labelme(source: Path, image_directory: Path | None, issues: IssueLog) -> list[Job]:
    """Return a job for each JSON file. `source` is one file, or a directory whose subdirectories may give splits."""
    paths = list_files(source, ".json")
    if not paths:
        raise UserError(f"{source} contains no .json file")
    root = source if source.is_dir() else source.parent
    jobs = []
    for path in paths:
        split = infer_split(path.parent.relative_to(root).parts)
        jobs.append(Job(split, functools.partial(_load_record, path, root, image_directory), path.name))
    return jobs


def _load_record(path: Path, root: Path, image_directory: Path | None, issues: IssueLog) -> Record | None:
    content = read_json(path)
    name = path.relative_to(root).as_posix()
    if not isinstance(content, dict) or "shapes" not in content:
        issues.add_issue("ignored: a JSON file that is not in LabelMe format", path)
        return None
    if not content["shapes"]:
        issues.add_issue(UNLABELED_IMAGE, name)
        return None
    with add_error_context(path):
        size = parse_image_size(content.get("imageWidth"), content.get("imageHeight"))
        shapes = list(content["shapes"])
        embedded = base64.b64decode(content["imageData"]) if content.get("imageData") else None
        image_path = path if embedded else _find_image(content.get("imagePath") or "", path, root, image_directory)
    image = read_source_image(image_path, size, encoded=embedded)
    builder = image.make_builder(issues)

    groups: dict[tuple[str, str], list[AnnotatedObject]] = {}  # the parts of each object, by label and group id
    for number, shape in enumerate(shapes, 1):
        with issues.guard_annotation(f"{path}: shape {number}"):
            label = parse_text(shape["label"])
            if not label:
                raise UserError("its label is empty")
            if label == IGNORED_LABEL:
                issues.add_issue(f"dropped: a shape labeled {label}")
            elif label == BACKGROUND_LABEL:  # LabelMe paints shapes in order, so this one erases the earlier ones
                if background := _build_object(shape, builder):
                    for parts in groups.values():
                        parts[:] = filter(None, [builder.subtract_object(part, background) for part in parts])
            elif part := _build_object(shape, builder):
                group_id = f"shape {number}" if shape.get("group_id") is None else str(shape["group_id"])
                groups.setdefault((label, group_id), []).append(part)
    labeled_objects = [(merge_objects(parts), [label]) for (label, _), parts in groups.items() if parts]
    return build_labeled_record(image, name, labeled_objects, issues)


def _find_image(stated_path: str, json_path: Path, root: Path, image_directory: Path | None) -> Path:
    """Return the image at `stated_path`, or else the one with the JSON file's stem: both may have been renamed."""
    directory = json_path.parent
    subdirectory = directory.relative_to(root)
    defaults = [
        directory,
        directory / "images",
        root / ".." / "images" / subdirectory,
        directory / ".." / "images",
        root / "images" / subdirectory,
    ]
    resolver = ImagePathResolver(defaults, [image_directory / subdirectory, image_directory] if image_directory else [])
    resolution_error = None
    try:
        path = resolver.resolve_path(stated_path)
        if path.suffix.lower() != ".json":
            return path
    except UserError as error:
        resolution_error = error
    if same_stem_path := find_image_by_stem(json_path.stem, resolver.existing_directories):
        return same_stem_path
    if resolution_error and stated_path.lower().endswith(IMAGE_SUFFIXES):
        raise resolution_error
    raise UserError(f"it has no imageData, and its imagePath, {stated_path!r}, is not an image")


def _build_object(shape: dict[str, Any], builder: AnnotationBuilder) -> AnnotatedObject | None:
    shape_type = shape.get("shape_type") or "polygon"
    if shape_type in ZERO_AREA_SHAPE_TYPES:
        builder.issues.add_issue("dropped: a point or a line, which has no area")
        return None
    points = np.array(shape["points"] or np.empty((0, 2)), np.float64)
    if points.shape[1:] != (2,) or not np.isfinite(points).all():
        raise UserError("its points are not pairs of numbers")
    check_vertex_range(points, builder.height, builder.width)
    if shape_type != "mask":
        builder.check_pixel_units(points.max(initial=0))
    if shape_type in POLYGON_SHAPE_TYPES:
        return builder.build_from_polygons([points])
    if shape_type not in ("rectangle", "circle", "mask"):
        raise UserError(f"its shape_type, {shape_type!r}, is not a LabelMe shape type")
    if len(points) < 2:
        raise UserError(f"a {shape_type} needs two points, got {len(points)}")
    if shape_type == "circle":
        center = points[0]
        radius = np.hypot(*(points[1] - center))
        angles = np.linspace(0, 2 * np.pi, CIRCLE_VERTEX_COUNT, endpoint=False)
        return builder.build_from_polygons([center + radius * np.stack([np.cos(angles), np.sin(angles)], 1)])
    x0, y0, x1, y1 = polygons.compute_bounding_box([points])
    if shape_type == "rectangle":
        return builder.build_from_polygons([np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]])])
    cropped_mask = read_mask(base64.b64decode(shape["mask"]), "of its mask")
    return _build_from_cropped_mask(cropped_mask, round(x0), round(y0), builder)


def _build_from_cropped_mask(
    cropped_mask: np.ndarray, left: int, top: int, builder: AnnotationBuilder
) -> AnnotatedObject | None:
    y, x = np.nonzero(cropped_mask) + np.array([[top], [left]])
    is_inside = (x >= 0) & (x < builder.width) & (y >= 0) & (y < builder.height)
    if not is_inside.all():
        builder.issues.add_issue(CLIPPED_POLYGON)
    mask = np.zeros((builder.height, builder.width), bool, order="F")
    mask[y[is_inside], x[is_inside]] = True
    return builder.build_from_mask(masks.encode(mask))
