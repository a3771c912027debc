"""The work of a worker process: running a job, and serializing its record."""

import contextlib
import dataclasses
from typing import NamedTuple

import numpy as np

from refseg_jax.data.records import AnnotatedObject, Record, merge_objects, summarize_example
from refseg_jax.data.storage import schema
from refseg_jax.data.storage.fingerprints import compute_record_digest
from refseg_jax.data.thumbnails import THUMBNAIL_DTYPE, make_thumbnail
from refseg_jax.errors import UserError
from refseg_jax.io.file_names import parse_roboflow_source
from refseg_jax.models.polyformer import sequence
from refseg_jax.structures import masks

from ..issues import IssueLog
from .jobs import Job

POLYFORMER_MAX_VERTICES, POLYFORMER_MAX_TOKENS = 200, 210


@dataclasses.dataclass
class Statistics:
    """The totals of a record or a split. Only the objects that an expression refers to count."""

    image_count: int = 0
    object_count: int = 0
    box_only_count: int = 0  # of those objects
    expression_count: int = 0
    plural_count: int = 0  # expressions with several targets
    absent_count: int = 0  # expressions without a target
    mask_count: int = 0  # distinct unions of an expression's targets that are not box-only
    polygon_iou_sum: float = 0.0  # over those unions

    def update(self, other: Statistics) -> None:
        """Add the totals of `other`."""
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


class SerializedRecord(NamedTuple):
    """A record in its stored form. Its table rows have record index 0, and offsets relative to `strings`."""

    content: bytes
    digest: bytes  # the hash of `content`
    table_rows: bytes  # one `schema.TABLE_DTYPE` row per expression
    strings: bytes  # the id and the text of each expression
    id_hashes: bytes  # uint64, one per expression
    target_counts: bytes  # one `schema.TARGET_COUNT_DTYPE` value per expression
    image_size: tuple[int, int]  # width, height
    alias_hashes: list[int]
    content_hash: int
    group_hash: int  # equal for copies of an image, which the automatic split keeps together
    thumbnail: bytes  # one `THUMBNAIL_DTYPE` value; empty in the training split of a published dataset
    statistics: Statistics


class JobResult(NamedTuple):
    """The outcome of a job. `record` is None if the image was dropped or skipped."""

    split: str | None
    record: SerializedRecord | None
    issues: IssueLog


def run_job(job: Job, skip_bad: bool, is_published: bool = False) -> JobResult:
    """Load and serialize the record of `job`. With `skip_bad`, invalid input is logged instead of raised."""
    issues = IssueLog(skip_bad)
    record = None
    with issues.skip_invalid():
        record = job.load_record(issues)
    if record is None:
        return JobResult(job.split, None, issues)
    # Training never excludes near-duplicates from a published dataset, so most of its images need no decoding.
    thumbnail = b"" if is_published and job.split in (None, "train") else _serialize_thumbnail(record)
    return JobResult(job.split, _serialize_record(record, job, thumbnail), issues)


def _serialize_thumbnail(record: Record) -> bytes:
    """Return the thumbnail of `record`. The reader decides whether an image is valid, so this raises no error."""
    with contextlib.suppress(UserError):
        return make_thumbnail(record.encoded_image, record.source_id).tobytes()
    return bytes(THUMBNAIL_DTYPE.itemsize)  # a flat image matches no other


def _serialize_record(record: Record, job: Job, thumbnail: bytes) -> SerializedRecord:
    source_hash = schema.compute_short_hash(record.source_id.encode())
    content_hash = schema.compute_short_hash(record.encoded_image)
    group_hash = content_hash
    if source_name := parse_roboflow_source(job.file_name):
        group_hash = schema.compute_short_hash(source_name.encode())

    target_groups = dict.fromkeys(expression.targets for expression in record.expressions if expression.targets)
    unions = {indices: merge_objects([record.objects[index] for index in indices]) for indices in target_groups}
    polygon_sizes = {indices: measure_polygons(union) for indices, union in unions.items()} | {(): (0, 0, 0)}
    rows, id_hashes, strings = [], [], bytearray()
    for expression in record.expressions:
        encoded_id, encoded_text = expression.id.encode(), expression.text.encode()
        string_span = len(strings), len(encoded_id), len(encoded_text)
        rows.append((0, *string_span, *polygon_sizes[expression.targets], source_hash, content_hash))
        id_hashes.append(schema.compute_short_hash(encoded_id))
        strings += encoded_id + encoded_text

    target_counts = [len(expression.targets) for expression in record.expressions]
    content = schema.serialize_record(record)
    return SerializedRecord(
        content=content,
        digest=compute_record_digest(content),
        table_rows=np.array(rows, schema.TABLE_DTYPE).tobytes(),
        strings=bytes(strings),
        id_hashes=np.array(id_hashes, np.uint64).tobytes(),
        target_counts=np.array(target_counts, schema.TARGET_COUNT_DTYPE).tobytes(),
        image_size=(record.width, record.height),
        alias_hashes=[*job.alias_hashes, *(schema.compute_short_hash(alias.encode()) for alias in record.aliases)],
        content_hash=content_hash,
        group_hash=group_hash,
        thumbnail=thumbnail,
        statistics=_compute_statistics(record, unions),
    )


def _compute_statistics(record: Record, unions: dict[tuple[int, ...], AnnotatedObject]) -> Statistics:
    """Return the totals of `record`. `unions` has the union of each expression's targets, by their indices."""
    targets = [record.objects[index] for index in set().union(*unions)]
    ious = [_compute_polygon_iou(union) for union in unions.values() if union.parts]
    return Statistics(
        image_count=1,
        object_count=len(targets),
        box_only_count=sum(not target.parts for target in targets),
        expression_count=len(record.expressions),
        plural_count=sum(len(expression.targets) > 1 for expression in record.expressions),
        absent_count=sum(not expression.targets for expression in record.expressions),
        mask_count=len(ious),
        polygon_iou_sum=sum(ious),
    )


def measure_polygons(target: AnnotatedObject) -> tuple[int, int, float]:
    """Return the ring count, the vertex count and the perimeter of `target`."""
    return summarize_example("", target.parts + target.holes)[1:] if target.parts else (0, 0, 0)


def _compute_polygon_iou(target: AnnotatedObject) -> float:
    """Return the IoU between the mask of `target` and PolyFormer's training polygons for it, which have no holes."""
    assert target.rle is not None
    parts = sequence.simplify_to_limits(target.parts, POLYFORMER_MAX_VERTICES, POLYFORMER_MAX_TOKENS)
    intersection, union = masks.compute_overlap(masks.rasterize_polygons(parts, *target.rle["size"]), target.rle)
    return intersection / union if union else 1.0
