"""The reader for Visual Genome's region descriptions, which are box-only."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from refseg_jax.data.records import AnnotatedObject, Expression, Record
from refseg_jax.errors import UserError, add_error_context
from refseg_jax.io.images import open_image, wrap_image_errors

from ..annotations.coco_objects import parse_signed_bbox
from ..annotations.images import ImageSize, ImageSizeError, SourceImage, parse_image_size, read_source_image
from ..annotations.records import UNLABELED_IMAGE, build_record
from ..annotations.texts import EMPTY_EXPRESSION, parse_text
from ..issues import IssueLog
from ..writer.jobs import Job, JobSource
from .json_stream import iterate_items
from .paths import ImagePathResolver

METADATA_FILE_NAME = "image_data.json"
CORRUPT_IMAGE_IDS = (1592, 1722, 4616, 4617)  # in the official archives; many copies omit these files
CORRUPT_IMAGE = "dropped: a corrupt Visual Genome image"


class ImageMetadata(NamedTuple):
    """An image's item in image_data.json."""

    ids: list[str]  # the COCO id is first, if there is one
    size: ImageSize | None


def read_visual_genome(source: Path, image_directory: Path | None, val_fraction: float, issues: IssueLog) -> JobSource:
    """Return a lazy stream with a job for each image. `source` is region_descriptions.json or its directory."""
    path = source / "region_descriptions.json" if source.is_dir() else source
    if not path.is_file():
        raise UserError(f"{path} does not exist")
    metadata = read_image_metadata(path.with_name(METADATA_FILE_NAME))
    user_directories = list_image_directories(image_directory) if image_directory else []
    resolver = ImagePathResolver(list_image_directories(path.parent), user_directories)
    return JobSource(_generate_jobs(path, metadata, resolver, issues), len(metadata), val_fraction, source_name="vg")


def read_image_metadata(path: Path) -> dict[int, ImageMetadata]:
    """Return the image_data.json at `path` by Visual Genome id. It shows that half of the images are COCO's."""
    if not path.is_file():
        raise UserError(f"{path} does not exist, and without it RefCOCO's test images cannot be excluded from training")
    metadata = {}
    for entry in iterate_items(path):
        with add_error_context(path):
            image_id = int(entry["image_id" if "image_id" in entry else "id"])
            numbers = {"coco": entry["coco_id"], "vg": image_id, "flickr": entry.get("flickr_id")}
            ids = [f"{collection}:{int(number)}" for collection, number in numbers.items() if number is not None]
            metadata[image_id] = ImageMetadata(ids, parse_image_size(entry.get("width"), entry.get("height")))
    return metadata


def list_image_directories(root: Path) -> list[Path]:
    """Return the directories in `root` that Visual Genome's image archives may have been unpacked to."""
    parents = [root, root / "images", root / "images2"]
    return [parent / name for parent in parents for name in ("VG_100K", "VG_100K_2")] + parents


def resolve_image(resolver: ImagePathResolver, image_id: int, issues: IssueLog) -> Path | None:
    """Return the file of the Visual Genome image `image_id`, or None if it is a corrupt one that was deleted."""
    try:
        return resolver.resolve_path(f"{image_id}.jpg")
    except UserError:
        if image_id not in CORRUPT_IMAGE_IDS:
            raise
        issues.add_issue(CORRUPT_IMAGE, f"{image_id}.jpg")
        return None


def read_image(path: Path, stated_size: ImageSize | None, ids: list[str], issues: IssueLog) -> SourceImage | None:
    """Return a Visual Genome image, or None if it is corrupt or lacks `stated_size`, as a few official ones do."""
    with wrap_image_errors(path):
        encoded = path.read_bytes()
    try:
        image = read_source_image(path, stated_size, ids=ids, encoded=encoded)
        if int(path.stem) in CORRUPT_IMAGE_IDS:  # `read_source_image` does not decode a public dataset's JPEG
            open_image(encoded, name=str(path))
    except ImageSizeError as error:
        issues.add_issue("dropped: a Visual Genome image whose stated size is wrong", error)
        return None
    except UserError as error:
        issues.add_issue(CORRUPT_IMAGE, error)
        return None
    return image


def _generate_jobs(
    path: Path, metadata: dict[int, ImageMetadata], resolver: ImagePathResolver, issues: IssueLog
) -> Iterator[Job]:
    for number, entry in enumerate(iterate_items(path), 1):
        with issues.guard_annotation(f"{path}: entry {number}"):
            regions = list(entry["regions"] or [])
            if not regions:
                issues.add_issue(UNLABELED_IMAGE)
                continue
            image_id = int(entry.get("id") or regions[0]["image_id"])
            if image_id not in metadata:
                raise UserError(f"{METADATA_FILE_NAME} lacks image {image_id}")
            if image_path := resolve_image(resolver, image_id, issues):
                yield Job(None, functools.partial(_load_record, path, image_path, metadata[image_id], regions))


def _load_record(
    json_path: Path, image_path: Path, metadata: ImageMetadata, regions: list[Any], issues: IssueLog
) -> Record | None:
    image = read_image(image_path, metadata.size, metadata.ids, issues)
    if image is None:
        return None
    builder = image.make_builder(issues)
    objects: list[AnnotatedObject] = []
    expressions = []
    location_prefix = f"{json_path}: image {image_path.stem}, region"
    for number, region in enumerate(regions, 1):
        with issues.guard_annotation(f"{location_prefix} {number}"):
            region_id = int(region["region_id" if "region_id" in region else "id"])
            text = parse_text(region["phrase"])
            if not text:
                issues.add_issue(EMPTY_EXPRESSION)
                continue
            box = parse_signed_bbox([region["x"], region["y"], region["width"], region["height"]], issues)
            if target := builder.build_from_box(box):
                expressions.append(Expression(f"vg:{region_id}", text, (len(objects),)))
                objects.append(target)
    return build_record(image, image_path.name, objects, expressions, issues)
