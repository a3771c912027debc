"""The reader for SeqTR's instances.json, which PolyFormer is pre-trained on.

The file has an unordered list of objects for each split.
"""

import contextlib
import functools
import itertools
import marshal
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from refseg_jax.data.records import AnnotatedObject, Expression, Record
from refseg_jax.errors import UserError, add_error_context

from ..annotations.coco_objects import build_coco_object, parse_signed_bbox
from ..annotations.images import parse_image_size, read_source_image
from ..annotations.records import build_record
from ..annotations.texts import EMPTY_EXPRESSION, parse_texts
from ..issues import IssueLog
from ..writer.jobs import Job, JobSource
from . import visual_genome
from .json_stream import iterate_split_items
from .paths import ImagePathResolver
from .visual_genome import METADATA_FILE_NAME, ImageMetadata, list_image_directories, read_image_metadata


class _Collection(NamedTuple):
    id_prefix: str
    image_subdirectory: str


COLLECTIONS = {  # by the `data_source` of an object
    "coco": _Collection("coco", "mscoco/train2014"),
    "vg": _Collection("vg", "visual-genome"),
    "flickr": _Collection("flickr", "flickr30k"),
    "saiaprtc12": _Collection("saiapr", "saiaprtc12"),
}
# Only the mixed file states a `data_source`. The other files are in directories such as refcoco-unc.
DATA_SOURCE_BY_DIRECTORY_PREFIX = {"refcoco": "coco", "flickr": "flickr", "referit": "saiaprtc12"}

ImageKey = tuple[str, str, int]  # split, data source, image id
Entry = tuple[int, bytes]  # an object's index in its split, and its marshaled fields


def read_seqtr(source: Path, image_root: Path | None, metadata_path: Path | None, issues: IssueLog) -> JobSource:
    """Return a lazy stream with a job for each image of each split.

    Args:
        source: The directory annotations/NAME, or its instances.json.
        image_root: The directory that contains mscoco/ and the other collections. By default, it is searched for.
        metadata_path: Visual Genome's image_data.json. By default, it is searched for if an object needs it.
        issues: The log for dropped and skipped annotations.
    """
    path = source / "instances.json" if source.is_dir() else source
    if not path.is_file():
        raise UserError(f"{path} does not exist")
    jobs = _SeqTrReader(path, image_root, metadata_path).generate_jobs(issues)
    splits_share_images = path.absolute().parent.name.lower() == "refcocog-google"
    return JobSource(jobs, splits_share_images=splits_share_images, source_name="seqtr")


class _SeqTrReader:
    def __init__(self, path: Path, image_root: Path | None, metadata_path: Path | None) -> None:
        self._path = path
        self._directory = path.absolute().parent
        self._image_root = image_root or _find_image_root(self._directory)
        self._default_data_source = _infer_data_source(self._directory.name)
        self._resolvers = {data_source: self._make_resolver(data_source) for data_source in COLLECTIONS}
        self._metadata_path = metadata_path
        self._metadata: dict[int, ImageMetadata] | None = None

    def generate_jobs(self, issues: IssueLog) -> Iterator[Job]:
        for (split, data_source, image_id), entries in _group_by_image(self._read_rows(), self._path):
            with issues.skip_invalid():
                ids = self._get_image_ids(data_source, image_id)
                if image_path := self._resolve_image(data_source, image_id, issues):
                    is_visual_genome = data_source == "vg"
                    arguments = self._path, split, image_path, ids, entries, is_visual_genome
                    yield Job(split, functools.partial(_load_record, *arguments))

    def _resolve_image(self, data_source: str, image_id: int, issues: IssueLog) -> Path | None:
        resolver = self._resolvers[data_source]
        if data_source == "vg":
            return visual_genome.resolve_image(resolver, image_id, issues)
        file_name = f"COCO_train2014_{image_id:012}.jpg" if data_source == "coco" else f"{image_id}.jpg"
        return resolver.resolve_path(file_name)

    def _read_rows(self) -> Iterator[tuple[*ImageKey, int, bytes]]:
        for split, index, fields in iterate_split_items(self._path):
            with add_error_context(f"{self._path}: {split}[{index}]"):
                data_source = fields.get("data_source", self._default_data_source)
                if data_source not in COLLECTIONS:
                    raise UserError(
                        f"its data_source must be one of {', '.join(COLLECTIONS)}, or else the file's directory must "
                        "have its SeqTR name, such as refcoco-unc"
                    )
                row = split, data_source, int(fields["image_id"]), index, marshal.dumps(fields)
            if data_source == "vg":
                self._load_metadata()  # a missing file fails here: before the sort, and even with --skip-bad
            yield row

    def _make_resolver(self, data_source: str) -> ImagePathResolver:
        directories = [self._image_root / COLLECTIONS[data_source].image_subdirectory]
        if data_source == "vg":
            directories += reversed(list_image_directories(directories[0]))
        # File names collide across collections, so only a file with one collection may have its images in the root.
        if data_source == self._default_data_source:
            directories.append(self._image_root)
        return ImagePathResolver(directories)

    def _get_image_ids(self, data_source: str, image_id: int) -> list[str]:
        if data_source != "vg":
            return [f"{COLLECTIONS[data_source].id_prefix}:{image_id}"]
        metadata = self._load_metadata()
        if image_id not in metadata:
            raise UserError(f"{METADATA_FILE_NAME} lacks image {image_id}")
        return metadata[image_id].ids

    def _load_metadata(self) -> dict[int, ImageMetadata]:
        if self._metadata is None:
            self._metadata = read_image_metadata(self._metadata_path or self._find_metadata_file())
        return self._metadata

    def _find_metadata_file(self) -> Path:
        root = self._image_root
        for directory in (self._directory, self._directory.parent, root / "visual-genome", root, root.parent):
            if (directory / METADATA_FILE_NAME).is_file():
                return directory / METADATA_FILE_NAME
        raise UserError(
            f"{self._path} does not state which of its Visual Genome images are in RefCOCO's test sets: "
            f"give Visual Genome's {METADATA_FILE_NAME} with --image-data"
        )


def _find_image_root(annotation_directory: Path) -> Path:
    for parent in (annotation_directory, annotation_directory.parent):
        if (parent / "images").is_dir():
            return parent / "images"
    return annotation_directory.parent.parent / "images"


def _infer_data_source(directory_name: str) -> str | None:
    for prefix, data_source in DATA_SOURCE_BY_DIRECTORY_PREFIX.items():
        if directory_name.lower().startswith(prefix):
            return data_source
    return None


def _group_by_image(rows: Iterator[tuple], path: Path) -> Iterator[tuple[ImageKey, list[Entry]]]:
    """Sort `rows` in a temporary database, because six million objects do not fit in memory, and group them."""
    with contextlib.closing(sqlite3.connect("")) as database:
        try:
            database.execute("CREATE TABLE objects (split, data_source, image_id, position, fields)")
            database.executemany("INSERT INTO objects VALUES (?, ?, ?, ?, ?)", rows)
            sorted_rows = database.execute("SELECT * FROM objects ORDER BY split, data_source, image_id, position")
            for key, group in itertools.groupby(sorted_rows, lambda row: row[:3]):
                yield key, [row[3:] for row in group]
        except OverflowError:
            raise UserError(f"{path} has an image_id of over 18 digits") from None
        except sqlite3.Error as error:
            raise UserError(f"cannot sort {path} in the temporary directory (TMPDIR): {error}") from None


def _load_record(
    json_path: Path,
    split: str,
    image_path: Path,
    ids: list[str],
    entries: list[Entry],
    is_visual_genome: bool,
    issues: IssueLog,
) -> Record | None:
    first_index, first_marshaled = entries[0]
    with add_error_context(f"{json_path}: {split}[{first_index}]"):
        fields = marshal.loads(first_marshaled)
        size = parse_image_size(fields.get("width"), fields.get("height"))
    if is_visual_genome:
        image = visual_genome.read_image(image_path, size, ids, issues)
    else:
        image = read_source_image(image_path, size, ids=ids)
    if image is None:
        return None
    builder = image.make_builder(issues)
    objects: list[AnnotatedObject] = []
    expressions = []
    for index, marshaled in entries:
        with issues.guard_annotation(f"{json_path}: {split}[{index}]"):
            fields = marshal.loads(marshaled)
            texts = parse_texts(fields["expressions"])
            if not texts:
                issues.add_issue(EMPTY_EXPRESSION)
                continue
            if is_visual_genome:  # its boxes are in pixels, even if they are as small as [0, 0, 1, 1]
                target = builder.build_from_box(parse_signed_bbox(fields["bbox"], issues))
            else:
                target = build_coco_object(fields.get("bbox"), fields.get("mask"), builder)
            if target:
                for number, text in enumerate(texts):
                    expression_id = f"seqtr:{split}:{index}:{number}"
                    expressions.append(Expression(expression_id, " ".join(text.split()), (len(objects),)))
                objects.append(target)
    return build_record(image, image_path.name, objects, expressions, issues)
