"""The streaming writer of one split's record shards and tables."""

import contextlib
from pathlib import Path

import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter

from refseg_jax.data.storage import schema
from refseg_jax.data.thumbnails import THUMBNAIL_DTYPE

from .serialization import SerializedRecord, Statistics

RECORDS_PER_SHARD = 2048
SHARD_OPTIONS = "group_size:1,uncompressed"  # the images are already compressed
TFDS_NAME = "refseg"


class SplitWriter:
    """Writes the records of `split` into the dataset `directory` as they arrive."""

    def __init__(self, directory: Path, split: str) -> None:
        self.directory = directory
        self.split = split
        self.statistics = Statistics()
        self.id_hashes = bytearray()  # uint64, one per expression
        self.record_digests: list[bytes] = []
        self.content_hashes: list[int] = []  # one per record
        self.shard_lengths: dict[str, int] = {}  # the record count by file name, set by `finalize_files`
        self._aliases: list[tuple[int, int]] = []  # record index and alias hash
        self._thumbnails = bytearray()
        self._target_counts = bytearray()
        self._image_sizes: list[tuple[int, int]] = []
        self._table_file = self._get_table_path("npy").open("wb")
        self._string_file = self._get_table_path("txt").open("wb")
        self._shard_writer: ArrayRecordWriter | None = None
        self._write_table_header()

    def add_record(self, record: SerializedRecord) -> None:
        """Append `record` to the split."""
        record_index = self.statistics.image_count
        if self._shard_writer is None or record_index % RECORDS_PER_SHARD == 0:
            self._close_shard()
            path = self._get_shard_path(record_index // RECORDS_PER_SHARD)
            self._shard_writer = ArrayRecordWriter(str(path), SHARD_OPTIONS)
        self._shard_writer.write(record.content)

        rows = np.frombuffer(bytearray(record.table_rows), schema.TABLE_DTYPE)
        rows["record"] = record_index
        rows["string_start"] += self._string_file.tell()
        self._table_file.write(rows.tobytes())
        self._string_file.write(record.strings)

        self._aliases += [(record_index, alias_hash) for alias_hash in record.alias_hashes]
        self.id_hashes += record.id_hashes
        self.record_digests.append(record.digest)
        self.content_hashes.append(record.content_hash)
        self._thumbnails += record.thumbnail
        self._target_counts += record.target_counts
        self._image_sizes.append(record.image_size)
        self.statistics.update(record.statistics)

    def get_thumbnails(self) -> np.ndarray | None:
        """Return uint8 [records, 16, 16, 3], or None unless every record has a thumbnail."""
        is_complete = len(self._thumbnails) == self.statistics.image_count * THUMBNAIL_DTYPE.itemsize
        return np.frombuffer(self._thumbnails, THUMBNAIL_DTYPE) if is_complete else None

    def finalize_files(self) -> None:
        """Complete and close the files, and add the shard count to the shards' names, as TFDS expects."""
        self._write_table_header()
        self._close_shard()
        self._table_file.close()
        self._string_file.close()
        np.save(self._get_table_path("targets.npy"), np.frombuffer(self._target_counts, schema.TARGET_COUNT_DTYPE))
        np.save(self._get_table_path("sizes.npy"), np.array(self._image_sizes, schema.IMAGE_SIZE_DTYPE.base))
        if self._aliases:
            np.save(self._get_table_path("aliases.npy"), np.array(self._aliases, schema.ALIAS_DTYPE))
        if (thumbnails := self.get_thumbnails()) is not None:
            np.save(self._get_table_path("thumbnails.npy"), thumbnails)
        record_count = self.statistics.image_count
        starts = range(0, record_count, RECORDS_PER_SHARD)
        for shard_index, start in enumerate(starts):
            path = self._get_shard_path(shard_index)
            path = path.rename(f"{path}-of-{len(starts):05d}")
            self.shard_lengths[path.name] = min(RECORDS_PER_SHARD, record_count - start)

    def close(self) -> None:
        """Close any open file and ignore errors, to clean up after a failure."""
        for close_file in (self._close_shard, self._table_file.close, self._string_file.close):
            with contextlib.suppress(OSError, RuntimeError):
                close_file()

    def find_id(self, id_hash: int) -> str | None:
        """Return the first expression id that has the hash `id_hash`, or None. Call this after `finalize_files`."""
        row_indices = np.flatnonzero(np.frombuffer(self.id_hashes, np.uint64) == id_hash)
        if not row_indices.size:
            return None
        _, start, length, *_ = np.load(self._get_table_path("npy"), mmap_mode="r")[row_indices[0]].item()
        return np.fromfile(self._get_table_path("txt"), np.uint8, length, offset=start).tobytes().decode()

    def _write_table_header(self) -> None:
        """Write the header with the current row count. NumPy pads it, so a larger count can overwrite it."""
        shape = (self.statistics.expression_count,)
        header = {"descr": schema.TABLE_DTYPE.descr, "fortran_order": False, "shape": shape}
        self._table_file.seek(0)
        np.lib.format.write_array_header_1_0(self._table_file, header)

    def _close_shard(self) -> None:
        shard_writer, self._shard_writer = self._shard_writer, None
        if shard_writer is not None:
            shard_writer.close()

    def _get_table_path(self, suffix: str) -> Path:
        return self.directory / "tables" / f"{self.split}.{suffix}"

    def _get_shard_path(self, shard_index: int) -> Path:
        return self.directory / f"{TFDS_NAME}-{self.split}.array_record-{shard_index:05d}"
