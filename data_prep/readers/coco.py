"""The reader for COCO instance files, as COCO itself, CVAT, Roboflow and Label Studio write them."""

import collections
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from refseg_jax.data.records import Record
from refseg_jax.errors import UserError, add_error_context
from refseg_jax.io.files import read_json

from ..annotations.coco_objects import build_coco_object
from ..annotations.images import ImageSize, SourceImage, parse_image_size, read_source_image
from ..annotations.records import UNLABELED_IMAGE, LabeledObject, build_labeled_record
from ..issues import IssueLog
from ..writer.jobs import Job
from .coco_annotations import get_axis_aligned_bbox, get_expressions
from .coco_labels import (
    Annotation,
    FileLabels,
    ImageLabels,
    assign_texts,
    find_text_categories,
    get_category_field,
    index_by_id,
    normalize_id,
)
from .paths import ImagePathResolver, canonicalize_path, list_files, split_path
from .split_names import infer_split

SHAPE_FIELDS = {"bbox", "segmentation"}
OTHER_TASK_BY_FIELD = {"segments_info": "panoptic segments", "caption": "captions", "keypoints": "keypoints"}
UNREADABLE_BACKGROUND = "dropped: an image without objects whose file is missing or invalid"

TextGetter = Callable[[dict[str, Any], dict[str, Any]], list[str]]  # takes an annotation and the category names by id
RecordBuilder = Callable[[SourceImage, str, Sequence[LabeledObject], IssueLog], Record | None]


class _AnnotatedImage(NamedTuple):
    path: Path
    name: str  # the prefix of its expressions' ids
    entry: dict[str, Any]  # its item in the file's `images`
    annotations: list[Annotation]
    labels: ImageLabels


def read_coco(
    source: Path,
    image_directory: Path | None,
    issues: IssueLog,
    get_texts: TextGetter | None = None,
    build_record: RecordBuilder | None = None,
    max_negatives: int = 0,
) -> list[Job]:
    """Return a job for each image that has an object or a negative.

    Args:
        source: A COCO file, or a directory of them. The names of the files or subdirectories may give their splits.
        image_directory: The directory of the images. By default, they are searched for near each file.
        issues: The log for dropped and skipped annotations.
        get_texts: Returns an annotation's labels. By default, those are its expressions or else its category's name.
        build_record: Combines an image's labeled objects into a record. By default, each text is an expression.
        max_negatives: The maximum number of absent expressions per image, in the default records.
    """
    paths = list_files(source, ".json")
    if not paths:
        raise UserError(f"{source} contains no .json file")
    paths = [path for path in paths if not path.name.startswith(("captions_", "person_keypoints_"))] or paths

    images: dict[tuple[str, Path], _AnnotatedImage] = {}  # several entries or files may annotate one image
    ignored_files = []
    for path in paths:
        content = read_json(path)
        if description := _describe_other_content(content):
            ignored_files.append(f"{path} is not a COCO file of object instances: it {description}")
            if len(ignored_files) == len(paths):
                raise UserError(ignored_files[0])
            issues.add_issue(f"ignored: a JSON file that {description}", path)
            continue
        relative_path = path.relative_to(source)
        split = _infer_file_split(relative_path)
        id_prefix = f"{relative_path.with_suffix('').as_posix()}/" if len(paths) > 1 else ""
        resolver = _make_resolver(path, source, image_directory)
        for image in _parse_file(path, content, resolver, id_prefix, get_texts or get_expressions, issues):
            with issues.guard_annotation(f"{path}: {image.entry['file_name']}"):
                size = _get_stated_size(image.entry)
                merged = images.setdefault((split, canonicalize_path(image.path)), image._replace(annotations=[]))
                if _get_stated_size(merged.entry) != size:
                    raise UserError("it is listed twice, with different sizes")
                merged.annotations.extend(image.annotations)
                merged.labels.update(image.labels)

    # A tool that splits only the annotations lists an image in several splits' files, each with some of its objects.
    present_texts = collections.defaultdict[Path, set[str]](set)  # by image path, from all splits
    for (_, image_path), image in images.items():
        present_texts[image_path] |= image.labels.present_texts
    jobs = []
    for (split, image_path), image in images.items():
        image.labels.present_texts = present_texts[image_path]
        is_annotated_elsewhere = not image.annotations and bool(present_texts[image_path])
        negatives = [] if is_annotated_elsewhere else image.labels.select_negatives(image_path.name, max_negatives)
        if image.annotations or negatives:
            jobs.append(Job(split, _make_loader(image, build_record, negatives, issues), image_path.name))
        else:
            issues.add_issue(UNLABELED_IMAGE, image.entry["file_name"])
    has_splits = len({job.split for job in jobs}) > 1
    return jobs if has_splits else [job._replace(split=None) for job in jobs]


def _describe_other_content(content: Any) -> str | None:
    """Return a predicate that says why `content` is not a file of object instances, or None if it is one."""
    if not (isinstance(content, dict) and content.keys() & {"images", "annotations"}):
        return "is not in COCO format"
    annotations = content.get("annotations")
    if annotations is None:
        return "lists images, but has no 'annotations'"
    if isinstance(annotations, list) and annotations:
        for field, task in OTHER_TASK_BY_FIELD.items():
            if all(isinstance(item, dict) and field in item and not item.keys() & SHAPE_FIELDS for item in annotations):
                return f"has {task}, with neither 'bbox' nor 'segmentation'"
    return None


def _infer_file_split(relative_path: Path) -> str:
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", relative_path.stem)
    return infer_split(relative_path.parent.parts) or infer_split(words) or "train"


def _make_resolver(path: Path, source: Path, image_directory: Path | None) -> ImagePathResolver:
    subset = path.stem.removeprefix("instances_")  # such as "val2017", or CVAT's "default"
    directory = path.parent
    defaults = [directory / name for name in (".", f"images/{subset}", "images")]
    defaults += [directory / subset, directory / "data"]
    if directory.resolve().name.lower() in ("annotations", "labels"):
        parent = directory / ".."
        defaults += [parent / "images" / subset, parent / "images", parent / subset, parent]
    if image_directory is None:
        return ImagePathResolver(defaults)
    subdirectories = [directory.name] if source.is_dir() and directory != source else []
    return ImagePathResolver(defaults, [image_directory / name for name in [*subdirectories, subset, "."]])


def _parse_file(
    path: Path,
    content: dict[str, Any],
    resolver: ImagePathResolver,
    id_prefix: str,
    get_texts: TextGetter,
    issues: IssueLog,
) -> Iterator[_AnnotatedImage]:
    with add_error_context(path):
        categories = index_by_id(content.get("categories") or [], "categories")
        category_names = {category_id: category["name"] for category_id, category in categories.items()}
        entries = index_by_id(content["images"], "images")
        named_annotations = [
            (annotation.get("id", f"number {number}"), annotation)
            for number, annotation in enumerate(content["annotations"], 1)
        ]

    annotations: dict[str, list[Annotation]] = {image_id: [] for image_id in entries}
    category_ids = collections.defaultdict(set)  # by image id, including those of skipped annotations
    names = {category_id: get_category_field(categories, category_id) for category_id in categories}
    for name, annotation in named_annotations:
        location = f"{path}: annotation {name}"
        with issues.guard_annotation(location):
            image_id, category_id = normalize_id(annotation["image_id"]), normalize_id(annotation.get("category_id"))
            if image_id not in entries:
                raise UserError(f"its image_id, {image_id}, is not in the images")
            category_ids[image_id].add(category_id)
            texts = get_texts(annotation, category_names)
            bbox, segmentation = get_axis_aligned_bbox(annotation, issues), annotation.get("segmentation")
            annotations[image_id].append(Annotation(location, bbox, segmentation, texts, names.get(category_id, "")))

    file_labels = FileLabels(categories, annotations.values())
    name_counts = collections.Counter(str(entry.get("file_name")) for entry in entries.values())
    for image_id, entry in entries.items():
        with issues.guard_annotation(f"{path}: image {image_id}"):
            try:
                file_name, stated_path = entry["file_name"], _get_stated_path(entry)
                image_path = resolver.resolve_path(stated_path)
            except KeyError, UserError:
                if annotations[image_id]:
                    raise
                issues.add_issue(UNREADABLE_BACKGROUND, entry.get("file_name"))
                continue
            image_name = id_prefix + "/".join(split_path(stated_path if name_counts[file_name] > 1 else file_name))
            labels = file_labels.describe_image(entry, category_ids[image_id], annotations[image_id])
            yield _AnnotatedImage(image_path, image_name, entry, annotations[image_id], labels)


def _get_stated_path(entry: dict[str, Any]) -> str:
    """Return the path of an image `entry`. COCO Annotator stores the directories only in `path`."""
    file_name, path = entry["file_name"], entry.get("path")
    name_parts = split_path(file_name)
    return path if isinstance(path, str) and split_path(path)[-len(name_parts) :] == name_parts else file_name


def _get_stated_size(entry: dict[str, Any]) -> ImageSize | None:
    return parse_image_size(entry.get("width"), entry.get("height"))


def _get_first_rle_size(annotations: Sequence[Annotation]) -> ImageSize | None:
    for annotation in annotations:
        if isinstance(annotation.segmentation, dict):
            return parse_image_size(*annotation.segmentation["size"][::-1])
    return None


def _make_loader(
    image: _AnnotatedImage, build_record: RecordBuilder | None, negatives: list[str], issues: IssueLog
) -> Callable[[IssueLog], Record | None]:
    annotations = image.annotations
    if build_record is None:
        annotations = assign_texts(annotations, image.labels.incomplete_categories, issues)
        categories = find_text_categories(annotations)
        build_record = functools.partial(build_labeled_record, categories=categories, negatives=negatives)
    return functools.partial(_load_record, image.path, image.name, image.entry, annotations, build_record)


def _load_record(
    path: Path,
    name: str,
    entry: dict[str, Any],
    annotations: Sequence[Annotation],
    build_record: RecordBuilder,
    issues: IssueLog,
) -> Record | None:
    with add_error_context(annotations[0].location if annotations else path):
        size = _get_stated_size(entry) or _get_first_rle_size(annotations)
    try:
        image = read_source_image(path, size, coco_entry=entry)
    except UserError as error:
        if annotations:
            raise
        issues.add_issue(UNREADABLE_BACKGROUND, error)
        return None
    builder = image.make_builder(issues)
    labeled_objects: list[LabeledObject] = []
    for location, bbox, segmentation, texts, _ in annotations:
        with issues.guard_annotation(location):
            labeled_objects.append((build_coco_object(bbox, segmentation, builder), texts))
    return build_record(image, name, labeled_objects, issues)
