"""Writes results as an annotation directory, with copies of the images, in COCO, LabelMe or Ultralytics YOLO format."""

import abc
import base64
import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from ..errors import UserError
from ..io.file_names import FileNameAllocator, generate_numbered_names
from ..io.files import write_json
from ..io.images import encode_png, get_orientation, mask_to_image, open_image_header, wrap_image_errors
from ..structures import masks, polygons
from ..structures.boxes import compute_iou, xyxy_to_xywh
from ..structures.prediction import Instance
from .result import Result

PROVENANCE = "model-labelled by refseg-jax"
MARKER_FILE = ".refseg-labels"  # distinguishes a directory written here from a user's own `coco` or `yolo`
# Decoded polygons are exported only if their bounding box has this IoU with that of their mask.
MIN_POLYGON_BOX_IOU = 0.7

type LabeledInstance = tuple[str, Instance]  # with the expression that refers to it


class AnnotationWriter(abc.ABC):
    """Writes annotations in which each expression is a class, and each instance with a non-empty mask is an object.

    Attributes:
        directory: The directory that is written to.
        source_path: The file or directory to give to `refseg-prep` to read the annotations.
        class_indices: The 0-based class index of each distinct expression.
    """

    image_subdirectory: ClassVar[str] = "images"

    def __init__(self, directory: Path, expressions: Sequence[str]) -> None:
        self.directory = directory
        self.source_path = directory
        self.class_indices = {expression: index for index, expression in enumerate(dict.fromkeys(expressions))}
        self._image_allocator = FileNameAllocator(directory / self.image_subdirectory)

    def add_image(self, image_path: Path, results: Sequence[Result]) -> None:
        """Copy the image at `image_path` into the directory, and annotate the copy with its `results`."""
        image = results[0].image
        copy_path = self._copy_image(image_path, image)
        results_by_expression = {result.expression: result for result in results}
        objects = [
            (expression, _ensure_valid_polygons(instance))
            for expression, result in results_by_expression.items()
            for instance in result.instances
            if masks.compute_area(instance.rle)
        ]
        self._add_annotations(copy_path, image.width, image.height, objects)

    def close(self) -> None:  # noqa: B027 (a format with only per-image files need not override it)
        """Write the files that cover all the images."""

    @abc.abstractmethod
    def _add_annotations(self, image_path: Path, width: int, height: int, objects: list[LabeledInstance]) -> None:
        """Record the `objects` of the copied image at `image_path`."""

    def _copy_image(self, image_path: Path, image: Image.Image) -> Path:
        """Copy an unrotated RGB or grayscale JPEG or PNG file byte for byte, and re-encode `image` for any other.

        Annotation tools disagree on EXIF rotation, and read few formats.
        """
        image_format, is_portable = None, False
        # If the file is no longer readable, the decoded `image` replaces it.
        with contextlib.suppress(UserError), wrap_image_errors(image_path), open_image_header(image_path) as header:
            image_format = header.format
            is_portable = (
                image_format in ("JPEG", "PNG") and header.mode in ("RGB", "L") and get_orientation(header) == 1
            )
        suffix = ".jpg" if image_format in ("JPEG", "MPO", "HEIF") else ".png"
        copy_path = self._image_allocator.create_file(suffix, image_path.stem)
        if is_portable:
            shutil.copyfile(image_path, copy_path)
        else:
            image.save(copy_path, quality=95, compress_level=1, icc_profile=None)
        return copy_path


def _ensure_valid_polygons(instance: Instance) -> Instance:
    """Return `instance`, with polygons that are traced from its mask if a reader would have to repair the decoded ones.

    A decoded polygon may leave the image, cover no pixel, or have a spike that is too thin to appear in the mask.
    """
    if instance.rings is None:
        return instance
    height, width = instance.rle["size"]
    box = polygons.compute_bounding_box(instance.polygons)
    is_valid = (
        np.array_equal(box, box.clip(0, (width, height) * 2))
        and compute_iou(box, masks.compute_bounding_box(instance.rle)) >= MIN_POLYGON_BOX_IOU
        and all(masks.compute_area(masks.rasterize_polygons([part], height, width)) for part in instance.polygons)
    )
    return instance if is_valid else dataclasses.replace(instance, rings=None)


class CocoWriter(AnnotationWriter):
    """Writes `annotations.json` and `images/`. A segmentation is RLE, except for decoded polygons without holes."""

    def __init__(self, directory: Path, expressions: Sequence[str]) -> None:
        super().__init__(directory, expressions)
        self.source_path = directory / "annotations.json"
        self._images: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []

    def _add_annotations(self, image_path: Path, width: int, height: int, objects: list[LabeledInstance]) -> None:
        image_id = len(self._images) + 1
        self._images.append({"id": image_id, "file_name": image_path.name, "width": width, "height": height})
        for expression, instance in objects:
            flat_polygons = []
            if instance.rings and not instance.holes:
                flat_polygons = [polygon.ravel().tolist() for polygon in instance.polygons]
            annotation = {
                "id": len(self._annotations) + 1,
                "image_id": image_id,
                "category_id": self.class_indices[expression] + 1,
                "expressions": [expression],
                "bbox": xyxy_to_xywh(masks.compute_bounding_box(instance.rle)).tolist(),
                "area": masks.compute_area(instance.rle),
                "iscrowd": 0,
                "segmentation": flat_polygons or instance.rle,
                "score": instance.score,
            }
            self._annotations.append(annotation)

    def close(self) -> None:
        """Write `annotations.json`."""
        content = {
            "info": {"description": PROVENANCE},
            "licenses": [],
            "categories": [{"id": index + 1, "name": name} for name, index in self.class_indices.items()],
            "images": self._images,
            "annotations": self._annotations,
        }
        write_json(self.source_path, content, indent=None)


class LabelMeWriter(AnnotationWriter):
    """Writes a JSON file beside each image. The shapes of one object share a `group_id`."""

    image_subdirectory = ""

    def _add_annotations(self, image_path: Path, width: int, height: int, objects: list[LabeledInstance]) -> None:
        shapes = []
        for group_id, (expression, instance) in enumerate(objects, 1):
            attributes = {
                "label": expression,
                "group_id": group_id,
                "description": f"{PROVENANCE}, score {instance.score:.3f}",
                "score": instance.score,
                "flags": {},
            }
            shapes += [attributes | geometry for geometry in _make_labelme_geometries(instance)]
        content: dict[str, Any] = {
            "version": "5.5.0",
            "flags": {},
            "shapes": shapes,
            "imagePath": image_path.name,
            "imageData": None,
            "imageHeight": height,
            "imageWidth": width,
        }
        write_json(image_path.with_suffix(".json"), content, indent=None)


def _make_labelme_geometries(instance: Instance) -> list[dict[str, Any]]:
    """Return polygon shapes, which LabelMe can edit, or a single mask shape if the mask has holes."""
    if not instance.holes:
        return [{"shape_type": "polygon", "points": polygon.tolist(), "mask": None} for polygon in instance.polygons]
    x0, y0, x1, y1 = masks.compute_bounding_box(instance.rle).astype(int).tolist()
    png = encode_png(mask_to_image(instance.mask[y0:y1, x0:x1]))
    inclusive_corners = [[x0, y0], [x1 - 1, y1 - 1]]
    return [{"shape_type": "mask", "points": inclusive_corners, "mask": base64.b64encode(png).decode()}]


class YoloWriter(AnnotationWriter):
    """Writes `data.yaml`, `images/`, `labels/` and `scores.json`. Each object is one line with a single polygon."""

    def __init__(self, directory: Path, expressions: Sequence[str]) -> None:
        super().__init__(directory, expressions)
        (directory / "labels").mkdir()
        # By label file. They are stored separately, since Ultralytics cannot train on a line that ends with a score.
        self._scores: dict[str, list[float]] = {}

    def _add_annotations(self, image_path: Path, width: int, height: int, objects: list[LabeledInstance]) -> None:
        lines = []
        for expression, instance in objects:
            normalized_vertices = (_merge_rings(instance) / (width, height)).clip(0, 1)
            coordinates = " ".join(f"{value:.7f}" for value in normalized_vertices.ravel())
            lines.append(f"{self.class_indices[expression]} {coordinates}\n")
        label_file = f"labels/{image_path.stem}.txt"
        (self.directory / label_file).write_text("".join(lines), encoding="ascii")
        self._scores[label_file] = [instance.score for _, instance in objects]

    def close(self) -> None:
        """Write `data.yaml` and `scores.json`."""
        import yaml

        config = {"train": self.image_subdirectory, "val": None, "names": dict(enumerate(self.class_indices))}
        text = f"# {PROVENANCE}\n{yaml.safe_dump(config, allow_unicode=True, sort_keys=False)}"
        (self.directory / "data.yaml").write_text(text, encoding="utf-8")
        write_json(self.directory / "scores.json", self._scores, indent=None)


def _merge_rings(instance: Instance) -> np.ndarray:
    """Return one polygon [vertices, 2] that joins all parts and holes with zero-width bridges.

    The rings are traced from the mask, since predicted parts that overlap would cancel under the even-odd rule.
    """
    if len(instance.polygons) == 1 and not instance.holes:
        return instance.polygons[0]
    parts, holes = polygons.trace_contours(instance.rle)
    merged, *other_rings = parts + holes
    for ring in other_rings:
        nearby_vertex = merged[_find_nearest_vertex(merged, ring[0])]
        ring_index = _find_nearest_vertex(ring, nearby_vertex)
        bridge_index = _find_nearest_vertex(merged, ring[ring_index])
        closed_ring = np.concatenate([ring[ring_index:], ring[: ring_index + 1]])
        merged = np.concatenate([merged[: bridge_index + 1], closed_ring, merged[bridge_index:]])
    return merged


def _find_nearest_vertex(vertices: np.ndarray, point: np.ndarray) -> int:
    """Return the index of the row of `vertices` [n, 2] that is closest to `point` [2]."""
    return int(((vertices - point) ** 2).sum(1).argmin())


WRITERS: dict[str, type[CocoWriter | LabelMeWriter | YoloWriter]] = {
    "coco": CocoWriter,
    "labelme": LabelMeWriter,
    "yolo": YoloWriter,
}


@contextlib.contextmanager
def open_annotation_writer(
    format_name: str, output_directory: Path, expressions: Sequence[str]
) -> Iterator[AnnotationWriter]:
    """Yield a writer, and close it even after an error or an interrupt, so that the images added so far are usable.

    Args:
        format_name: A key of `WRITERS`.
        output_directory: Gets a new subdirectory, such as `coco` or `coco_2`. An existing one is never reused, since
            its annotations may have been corrected.
        expressions: The class names.
    """
    for name in generate_numbered_names(format_name):
        directory = output_directory / name
        with contextlib.suppress(FileExistsError):
            directory.mkdir(parents=True)
            break
    (directory / MARKER_FILE).touch()
    with contextlib.closing(WRITERS[format_name](directory, expressions)) as writer:
        yield writer
