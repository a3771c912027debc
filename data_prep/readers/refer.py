"""The reader for RefCOCO, RefCOCO+, RefCOCOg, gRefCOCO and ReferIt, in the layout of the `refer` toolkit."""

import collections
import functools
from pathlib import Path
from typing import Any, NamedTuple

from refseg_jax.data.records import AnnotatedObject, Expression, Record
from refseg_jax.errors import UserError, add_error_context
from refseg_jax.io.files import read_json

from ..annotations.coco_objects import build_coco_object
from ..annotations.images import parse_image_size, read_source_image
from ..annotations.records import build_record
from ..issues import IssueLog
from ..writer.jobs import Job, JobSource
from .coco_labels import get_category_field, index_by_id, normalize_id
from .refer_sentences import Sentence, list_refs_paths, read_sentences

COCO_IMAGE_DIRECTORIES = ("images/mscoco/images/train2014", "images/train2014", "train2014", "images")
SAIAPR_IMAGE_DIRECTORIES = ("images/saiapr_tc-12", "saiapr_tc-12", "images")
# The image collection of each published dataset, which is the prefix of its images' source ids.
IMAGE_COLLECTIONS = {"refcoco": "coco", "refcoco+": "coco", "refcocog": "coco", "grefcoco": "coco", "refclef": "saiapr"}
DEFAULT_PARTITIONS = {"refcocog": "umd", "refclef": "berkeley"}  # otherwise "unc"
# The server that the toolkit links to has been offline since 2022.
ARCHIVE_URL = "https://web.archive.org/web/{}/https://bvisionweb1.cs.unc.edu/licheng/referit/data/{}.zip"
ARCHIVE_TIMESTAMPS = {
    "refcoco": "20220413011718",
    "refcoco+": "20220413011656",
    "refcocog": "20220413012904",
    "refclef": "20220413011817",
}
IMAGE_URLS = {
    "coco": "http://images.cocodataset.org/zips/train2014.zip",
    "saiapr": "https://web.archive.org/web/20220515000000/"
    "http://bvisionweb1.cs.unc.edu/licheng/referit/data/images/saiapr_tc-12.zip",
}


class _Annotation(NamedTuple):
    bbox: Any
    segmentation: Any
    category: str
    is_excluded: bool  # from the targets of its sentences, as gRefCOCO's crowds are


class _AnnotatedImage(NamedTuple):
    id: str
    entry: dict[str, Any] | None  # its item in the `images` of instances.json
    annotations: dict[str, _Annotation]  # by id, which is a string because some tools quote it
    sentences: list[Sentence]


def read_refer(source: Path, name: str, split_by: str | None = None, image_directory: Path | None = None) -> JobSource:
    """Return a job for each image of each split.

    Args:
        source: The directory that contains `name`/instances.json and `name`/refs(`split_by`).p. For
            gRefCOCO, the second file is grefs(`split_by`).json or .p.
        name: The dataset, such as "refcoco".
        split_by: The partition into splits, such as "unc". The default is the one that papers use.
        image_directory: The directory of the images. By default, they are searched for in `source`.
    """
    name = "refclef" if name.lower() == "referit" else name.lower()
    split_by = (split_by or DEFAULT_PARTITIONS.get(name, "unc")).lower()
    refs_paths = list_refs_paths(source, name, split_by)
    refs_path = next((path for path in refs_paths if path.is_file()), refs_paths[-1])
    instances_path = source / name / "instances.json"
    if not refs_path.is_file():
        available = ", ".join(str(path.relative_to(source)) for path in sorted(source.glob("*/*refs(*).*")))
        hint = f"; {source} has {available}" if available else ""
        if name in ARCHIVE_TIMESTAMPS and not instances_path.is_file():
            hint += f"; the annotations are archived at {ARCHIVE_URL.format(ARCHIVE_TIMESTAMPS[name], name)}"
        raise UserError(f"{refs_path} does not exist{hint}")
    image_directory = image_directory or _find_image_directory(source, name)

    sentences = read_sentences(refs_path, name)
    referred_ids = set().union(*(sentence.annotation_ids for group in sentences.values() for sentence in group))
    instances = read_json(instances_path)
    annotations: dict[str, dict[str, _Annotation]] = collections.defaultdict(dict)
    with add_error_context(instances_path):
        entries = {normalize_id(entry["id"]): entry for entry in instances["images"]}
        categories = index_by_id(instances.get("categories") or [], "categories")
        category_names = {category_id: get_category_field(categories, category_id) for category_id in categories}
        for annotation in instances["annotations"]:
            annotation_id, bbox = normalize_id(annotation["id"]), annotation.get("bbox")
            # An object that no sentence refers to is stored as box-only.
            segmentation = annotation.get("segmentation") if annotation_id in referred_ids or not bbox else None
            category = category_names.get(normalize_id(annotation.get("category_id")), "")
            is_excluded = name == "grefcoco" and bool(int(annotation.get("iscrowd") or 0))
            annotations[normalize_id(annotation["image_id"])][annotation_id] = _Annotation(
                bbox, segmentation, category, is_excluded
            )

    load_record = functools.partial(_load_record, instances_path, image_directory, IMAGE_COLLECTIONS.get(name))
    jobs = []
    for (split, image_id), image_sentences in sentences.items():
        image = _AnnotatedImage(image_id, entries.get(image_id), annotations[image_id], image_sentences)
        jobs.append(Job(split, functools.partial(load_record, image)))
    return JobSource(
        jobs,
        len(jobs),
        splits_share_images=(name, split_by) == ("refcocog", "google"),
        source_name=name if name in IMAGE_COLLECTIONS else "",
    )


def _find_image_directory(source: Path, name: str) -> Path:
    candidates = SAIAPR_IMAGE_DIRECTORIES if name == "refclef" else COCO_IMAGE_DIRECTORIES
    for candidate in candidates:
        if (source / candidate).is_dir():
            return source / candidate
    hint = f", or download {IMAGE_URLS[IMAGE_COLLECTIONS[name]]}" if name in IMAGE_COLLECTIONS else ""
    raise UserError(f"{source / candidates[0]} does not exist: give the image directory with --images{hint}")


def _load_record(
    instances_path: Path,
    image_directory: Path,
    collection: str | None,
    annotated_image: _AnnotatedImage,
    issues: IssueLog,
) -> Record | None:
    image_id, entry, annotations, sentences = annotated_image
    if entry is None:
        raise UserError(f"{instances_path} lacks image {image_id}, which an expression refers to")
    with add_error_context(f"{instances_path}: image {image_id}"):
        image_path = image_directory / entry["file_name"]
        size = parse_image_size(entry.get("width"), entry.get("height"))
    ids = [f"{collection}:{image_id}"] if collection else []
    image = read_source_image(image_path, size, ids=ids, coco_entry=entry)

    for missing_id in sorted(set().union(*(sentence.annotation_ids for sentence in sentences)) - annotations.keys()):
        with issues.skip_invalid():
            raise UserError(
                f"{instances_path} lacks annotation {missing_id} of image {image_id}, which an expression refers to"
            )

    builder = image.make_builder(issues)
    objects: list[AnnotatedObject] = []
    targets_by_id: dict[str, tuple[int, ...]] = {}  # of each valid annotation: its object's index, if it is a target
    for annotation_id, annotation in annotations.items():
        with issues.guard_annotation(f"{instances_path}: annotation {annotation_id}"):
            target = build_coco_object(annotation.bbox, annotation.segmentation, builder)
            targets_by_id[annotation_id] = (len(objects),) if target and not annotation.is_excluded else ()
            if target:
                objects.append(target)

    expressions = []
    for sentence_id, text, annotation_ids in sentences:
        targets = tuple(index for annotation_id in annotation_ids for index in targets_by_id.get(annotation_id, ()))
        # Such a sentence would have a wrong answer: only some of its objects, or none.
        if annotation_ids and not (targets and all(map(targets_by_id.__contains__, annotation_ids))):
            issues.add_issue(
                "dropped: an expression with a skipped object, or only dropped ones or crowds", sentence_id
            )
            continue
        categories = {annotations[annotation_id].category for annotation_id in annotation_ids}
        expressions.append(Expression(sentence_id, text, targets, categories.pop() if len(categories) == 1 else ""))
        if not text:
            issues.add_issue("kept: an empty expression, which the published counts include", sentence_id)
    return build_record(image, image_path.name, objects, expressions, issues)
