"""The stored format of records and of the expression table. See `docs/reference/formats.md`."""

import functools
import hashlib
import itertools
import re
import threading
import tokenize
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...errors import UserError
from ...structures.masks import Rle
from ..records import AnnotatedObject, Expression, Record
from .migrations import migrate_record_fields

_TFDS_LOCK = threading.Lock()  # TFDS imports its submodules on first use, and deadlocks if two threads do so at once

MANIFEST_NAME = "refseg.json"
# While a remote dataset is being replaced, its manifest names one of these subdirectories as `content_directory`.
REPLACEMENT_DIRECTORY_NAMES = ".replacement-0", ".replacement-1"
SPLIT_NAME_PATTERN = re.compile(r"\w+", re.ASCII)  # a split's name becomes part of file names

# tables/<split>.npy has one row per expression. tables/<split>.txt concatenates each row's id and text.
TABLE_DTYPE = np.dtype(
    [
        ("record", "<u4"),  # the record's index
        ("string_start", "<u8"),  # the offset of the id in the text file
        ("id_bytes", "<u4"),
        ("text_bytes", "<u4"),
        ("rings", "<u4"),  # this field and the next two are those of `ExampleSummary`
        ("vertices", "<u4"),
        ("perimeter", "<f4"),
        ("source_hash", "<u8"),  # the hash of the record's source id
        ("content_hash", "<u8"),  # the hash of the record's image file
    ]
)

# Format 1 lacks these two tables. tables/<split>.targets.npy has the number of targets of each expression, and
# tables/<split>.sizes.npy the width and the height of each record's image.
TARGET_COUNT_DTYPE = np.dtype("<i4")
IMAGE_SIZE_DTYPE = np.dtype(("<i4", 2))

# The optional tables/<split>.aliases.npy has one row for each additional source id of a record's image.
ALIAS_DTYPE = np.dtype([("record", "<u4"), ("hash", "<u8")])


def compute_short_hash(content: bytes) -> int:
    """Return the first 64 bits of the SHA-256 of `content`, as an unsigned integer."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def read_array(path: Path, row_dtype: DTypeLike) -> np.ndarray:
    """Memory-map the local .npy file at `path`, whose rows must have `row_dtype`."""
    expected = np.dtype(row_dtype)
    try:
        array = np.lib.format.open_memmap(path, "r").view(np.ndarray)
        if not array.ndim or array.dtype != expected.base or array.shape[1:] != expected.shape:
            raise ValueError(f"expected rows of {expected}, got dtype {array.dtype} and shape {array.shape}")
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:  # NumPy parses the header as Python
        raise UserError(f"{path} is corrupt: {error}") from None
    return array


@functools.cache
def import_tfds() -> Any:
    """Import and return TensorFlow Datasets, with its requests to its own GCS bucket disabled."""
    import tensorflow_datasets

    tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled = True
    return tensorflow_datasets


@functools.cache
def get_features() -> Any:
    """Return the `tfds.features.FeaturesDict` of a record."""
    features = import_tfds().features

    def make_rows_feature(dtype: type, *row_shape: int) -> Any:
        return features.Tensor(shape=(None, *row_shape), dtype=dtype, encoding="bytes")

    return features.FeaturesDict(
        {
            "source_id": features.Text(),
            "image": features.Tensor(shape=(), dtype=np.str_),  # the original file, in any format that Pillow reads
            "height": np.int32,
            "width": np.int32,
            "upright": np.bool_,
            "boxes": make_rows_feature(np.float64, 4),
            "rles": features.Sequence(features.Text()),  # empty for a box-only object
            "rings": make_rows_feature(np.int32, 3),  # the object's index, the vertex count, and 1 for a hole
            "vertices": make_rows_feature(np.float64, 2),
            "ids": features.Sequence(features.Text()),
            "texts": features.Sequence(features.Text()),
            "labels": features.Sequence(features.Text()),
            "target_counts": make_rows_feature(np.int32),
            "targets": make_rows_feature(np.int32),  # the object indices of all expressions, concatenated
        }
    )


def _make_example_message() -> Any:
    """Return an empty `tf.train.Example`."""
    with _TFDS_LOCK:
        return import_tfds().proto.tf_example_pb2.Example()


def serialize_record(record: Record) -> bytes:
    """Return `record` as the serialized `tf.train.Example` that `get_features` describes."""
    ring_rows, rings = [], []
    for object_index, annotation in enumerate(record.objects):
        ring_rows += [(object_index, len(ring), 0) for ring in annotation.parts]
        ring_rows += [(object_index, len(ring), 1) for ring in annotation.holes]
        rings += [*annotation.parts, *annotation.holes]
    targets = [expression.targets for expression in record.expressions]
    bytes_features = {
        "source_id": [record.source_id.encode()],
        "image": [record.encoded_image],
        "boxes": [np.array([annotation.box for annotation in record.objects], "<f8").tobytes()],
        "rles": [annotation.rle["counts"].encode() if annotation.rle else b"" for annotation in record.objects],
        "rings": [np.array(ring_rows, "<i4").tobytes()],
        "vertices": [b"".join(np.asarray(ring, "<f8").tobytes() for ring in rings)],
        "ids": [expression.id.encode() for expression in record.expressions],
        "texts": [expression.text.encode() for expression in record.expressions],
        "labels": [expression.label.encode() for expression in record.expressions],
        "target_counts": [np.array([len(indices) for indices in targets], "<i4").tobytes()],
        "targets": [np.array([index for indices in targets for index in indices], "<i4").tobytes()],
    }
    integer_features = {"height": record.height, "width": record.width, "upright": record.upright}

    # `FeaturesDict.serialize_example` builds the same message, but is slower and does not sort the features.
    example = _make_example_message()
    for name, values in bytes_features.items():
        example.features.feature[name].bytes_list.value.extend(values)
    for name, value in integer_features.items():
        example.features.feature[name].int64_list.value.append(int(value))
    return example.SerializeToString(deterministic=True)


def deserialize_record(data: bytes) -> Record:
    """Return the record that is stored in `data`, in the current format or an older one."""
    example = _make_example_message()
    example.ParseFromString(data)
    features = example.features.feature.items()
    fields = migrate_record_fields({name: [*item.bytes_list.value, *item.int64_list.value] for name, item in features})
    [source_id], [image], [height], [width], [upright] = (
        fields[name] for name in ("source_id", "image", "height", "width", "upright")
    )
    objects = _parse_objects(fields, height, width)
    return Record(
        source_id=source_id.decode(),
        encoded_image=image,
        height=height,
        width=width,
        objects=objects,
        expressions=_parse_expressions(fields, len(objects)),
        upright=bool(upright),
    )


def _parse_rows(fields: dict[str, list], name: str, dtype: str, *row_shape: int) -> np.ndarray:
    """Return the field `name` as a writable array [n, *row_shape]."""
    [content] = fields[name]
    return np.frombuffer(bytearray(content), dtype).reshape(-1, *row_shape)


def _parse_objects(fields: dict[str, list], height: int, width: int) -> tuple[AnnotatedObject, ...]:
    boxes, vertices = _parse_rows(fields, "boxes", "<f8", 4), _parse_rows(fields, "vertices", "<f8", 2)
    parts_and_holes: list[tuple[list, list]] = [([], []) for _ in boxes]
    start = 0
    for object_index, vertex_count, is_hole in _parse_rows(fields, "rings", "<i4", 3).tolist():
        parts_and_holes[object_index][is_hole].append(vertices[start : start + vertex_count])
        start += vertex_count
    objects = []
    for box, counts, (parts, holes) in zip(boxes, fields["rles"], parts_and_holes, strict=True):
        rle = Rle(size=[height, width], counts=counts.decode()) if counts else None
        objects.append(AnnotatedObject(box, rle, tuple(parts), tuple(holes)))
    return tuple(objects)


def _parse_expressions(fields: dict[str, list], object_count: int) -> tuple[Expression, ...]:
    targets = _parse_rows(fields, "targets", "<i4").tolist()
    offsets = [0, *itertools.accumulate(_parse_rows(fields, "target_counts", "<i4").tolist())]
    if offsets[-1] != len(targets) or not all(0 <= index < object_count for index in targets):
        raise ValueError("a record's targets do not match its expressions and objects")
    rows = zip(fields["ids"], fields["texts"], fields["labels"], itertools.pairwise(offsets), strict=True)
    return tuple(
        Expression(expression_id.decode(), text.decode(), tuple(targets[start:end]), label.decode())
        for expression_id, text, label, (start, end) in rows
    )
