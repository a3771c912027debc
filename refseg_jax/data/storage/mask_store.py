"""The model-labelled masks of a split. They are stored apart from the records, so adding them rewrites nothing."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UserError, wrap_corruption_errors
from ...io import files
from ...io.manifests import get_verified_copy, read_manifest
from ..records import Record
from . import schema

SOURCE_FILE_NAME, TABLE_FILE_NAME, OBJECTS_FILE_NAME = "source.json", "table.npy", "objects.array_record"
FILE_NAMES = frozenset({SOURCE_FILE_NAME, TABLE_FILE_NAME, OBJECTS_FILE_NAME})
_SOURCE_KEYS = {"name", "fingerprint", "mask_count", "original_fingerprint", "split_fingerprint"}


@dataclasses.dataclass(frozen=True)
class MaskStore:
    """The objects of each record after a model gave masks to the box-only ones."""

    source: dict[str, Any]  # the model's name and fingerprint, the mask count, and the split's fingerprints
    table: np.ndarray  # the split's expression table, with the sizes of the new polygons
    serialized_records: Any  # by record index: the record without its image and its expressions

    @staticmethod
    def get_directory(dataset_directory: Path, split: str) -> Path:
        """Return the directory of the masks of `split` in `dataset_directory`."""
        return dataset_directory / "masks" / split

    @classmethod
    def open(cls, dataset_directory: Path, split: str) -> MaskStore | None:
        """Return the store of `split` in `dataset_directory`, or None if it has no model-labelled masks."""
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        directory = cls.get_directory(dataset_directory, split)
        if files.is_missing_or_empty(directory) or not any((directory / name).exists() for name in FILE_NAMES):
            return None
        source = read_manifest(directory / SOURCE_FILE_NAME, "masks")
        with wrap_corruption_errors(directory):
            if missing_keys := _SOURCE_KEYS - source.keys():
                raise ValueError(f"{SOURCE_FILE_NAME} lacks {', '.join(sorted(missing_keys))}")
            table = schema.read_array(get_verified_copy(directory, TABLE_FILE_NAME, source), schema.TABLE_DTYPE)
            if files.get_file_sizes(directory).get(OBJECTS_FILE_NAME) != source["byte_count"]:
                raise UserError(f"{directory / OBJECTS_FILE_NAME} is missing or truncated")
            record_count = int(table["record"][-1]) + 1
        return cls(source, table, ArrayRecordDataSource([f"{directory / OBJECTS_FILE_NAME}[0:{record_count}]"]))

    @staticmethod
    def serialize_objects(record: Record) -> bytes:
        """Return the entry of `serialized_records` for `record`."""
        return schema.serialize_record(dataclasses.replace(record, encoded_image=b"", expressions=()))

    @staticmethod
    def apply_masks(record: Record, serialized_record: bytes) -> Record:
        """Return `record` with the objects of `serialized_record`, or raise `ValueError` if that is another's."""
        labelled_record = schema.deserialize_record(serialized_record)
        if (labelled_record.source_id, len(labelled_record.objects)) != (record.source_id, len(record.objects)):
            raise ValueError(f"the stored masks are not those of the image {record.source_id}")
        return dataclasses.replace(record, objects=labelled_record.objects)
