"""Reading a dataset that `refseg-prep` wrote."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UserError, wrap_corruption_errors
from ...io import files
from ...io.manifests import get_verified_copy, read_manifest
from ..dataset import Dataset
from ..prefetch import prefetch_map
from ..records import ExampleSummary, PriorBoxes, Record
from ..thumbnails import THUMBNAIL_DTYPE
from . import schema
from .fingerprints import compute_shard_fingerprint
from .mask_store import MaskStore
from .migrations import migrate_manifest
from .prior_store import PriorStore
from .shard_cache import compute_cached

CORPUS_CHUNK_ROWS = 2**16  # bounds the memory of `get_corpus`
REMOTE_READ_THREADS = 32  # for reading a complete split from a bucket


def _read_dataset_manifest(directory: Path) -> dict[str, Any]:
    if not directory.is_dir():
        raise UserError(f"{directory}: no such dataset; `refseg-prep` creates one")
    manifest = read_manifest(directory / schema.MANIFEST_NAME, "dataset")
    with wrap_corruption_errors(directory / schema.MANIFEST_NAME):
        if not all(map(schema.SPLIT_NAME_PATTERN.fullmatch, manifest["splits"].keys())):
            raise ValueError("a split has a name that is not allowed")
        if manifest.get("content_directory") not in (None, *schema.REPLACEMENT_DIRECTORY_NAMES):
            raise ValueError(f"content_directory must be one of {schema.REPLACEMENT_DIRECTORY_NAMES}")
    return manifest


def list_split_files(directory: Path) -> dict[str, list[str]]:
    """Return the names of the record files of each split of the dataset in `directory`."""
    return _read_dataset_manifest(directory)["splits"]


class StoredDataset(Dataset):
    """One split of a dataset in a local or `gs://` directory.

    Remote records are read on demand. Remote tables and prior boxes are downloaded once.

    Attributes:
        directory: The dataset's directory.
        content_directory: The directory of its files, which differs only during a replacement in a bucket.
        manifest: The content of its manifest, migrated to the current format.
        table: One row of `schema.TABLE_DTYPE` for each example.
        aliases: One row of `schema.ALIAS_DTYPE` for each additional source id of an image.
        prior_store: The split's prior boxes, or None if it has none.
        mask_store: The masks that a model gave to its box-only objects, or None if it has none.
    """

    def __init__(self, directory: Path, split: str, with_model_masks: bool = True) -> None:
        """Without `with_model_masks`, the split is as it was before `refseg-prep masks`."""
        self.manifest = _read_dataset_manifest(directory)
        if split not in self.manifest["splits"]:
            raise UserError(f"{directory} has no split {split!r}; it has {', '.join(self.manifest['splits'])}")
        self.directory, self.split, self.name = directory, split, f"{directory}:{split}"
        subdirectory_name = self.manifest.get("content_directory")
        self.content_directory = directory / subdirectory_name if subdirectory_name else directory
        try:
            with wrap_corruption_errors(self.name):
                self._open_tables()
                self._records = self._open_records()
            self.prior_store = PriorStore.open(self.content_directory, split)
            self.mask_store = MaskStore.open(self.content_directory, split) if with_model_masks else None
        except OSError as error:
            raise files.get_storage_error_type(directory)(f"{self.name} is incomplete or corrupt: {error}") from None
        if len(self._records) != self.record_count:
            raise UserError(f"{self.name} is corrupt: expected {self.record_count} records, got {len(self._records)}")
        self.manifest = migrate_manifest(self.manifest, self.get_id(0))
        self.source_name = self.manifest["source_name"]
        with wrap_corruption_errors(self.name):
            self._apply_model_labels()

    def _apply_model_labels(self) -> None:
        descriptions = [self.manifest.get("model_labels")]
        if self.mask_store:
            source = self.mask_store.source
            if source["original_fingerprint"] != self._compute_original_fingerprint():
                mask_directory = MaskStore.get_directory(self.content_directory, self.split)
                raise UserError(f"{mask_directory} has the masks of another dataset: remove it")
            self.table = self.mask_store.table
            descriptions.append(f"{source['mask_count']:,} of the masks by {source['name']}")
        self.model_labels = "; ".join(filter(None, descriptions))

    def _open_tables(self) -> None:
        table_name, strings_name, aliases_name = (
            f"tables/{self.split}.{suffix}" for suffix in ("npy", "txt", "aliases.npy")
        )
        checksums = self.manifest.get("checksums", ())
        self.table = schema.read_array(self._get_local_path(table_name), schema.TABLE_DTYPE)
        self._strings = np.memmap(self._get_local_path(strings_name), mode="r").data
        self.record_offsets = np.flatnonzero(np.diff(self.table["record"].astype(np.int64), prepend=-1, append=-1))
        target_counts = self._read_optional_table("targets", schema.TARGET_COUNT_DTYPE, len(self))
        self.target_counts = np.broadcast_to(np.int32(1), len(self)) if target_counts is None else target_counts
        self._image_sizes: np.ndarray | None = None
        if aliases_name in checksums or (self.content_directory / aliases_name).exists():
            self.aliases = schema.read_array(self._get_local_path(aliases_name), schema.ALIAS_DTYPE)
        else:
            self.aliases = np.empty(0, schema.ALIAS_DTYPE)
        if table_name not in checksums:  # release 0.1.0 wrote none
            self._check_table_consistency()

    def _get_local_path(self, name: str) -> Path:
        return get_verified_copy(self.content_directory, name, self.manifest)

    def _read_optional_table(self, kind: str, row_dtype: np.dtype, row_count: int) -> np.ndarray | None:
        """Return the `row_count` rows of tables/<split>.<kind>.npy, or None if the manifest does not list that file."""
        name = f"tables/{self.split}.{kind}.npy"
        if name not in self.manifest.get("checksums", ()):
            return None
        try:
            rows = schema.read_array(self._get_local_path(name), row_dtype)
        except FileNotFoundError:
            raise UserError(f"{self.name} is incomplete or corrupt: {name} is missing") from None
        if len(rows) != row_count:
            raise UserError(f"{self.name} is corrupt: expected {row_count} rows in {name}, got {len(rows)}")
        return rows

    def _get_shard_paths(self) -> list[Path]:
        return [self.content_directory / name for name in self.manifest["splits"][self.split]]

    def _map_records[Result](self, read: Callable[[int], Result]) -> Iterator[Result]:
        """Lazily apply `read` to each record index in order, concurrently if the records are remote."""
        if files.is_remote(self.directory):
            return prefetch_map(read, range(self.record_count), REMOTE_READ_THREADS)
        return map(read, range(self.record_count))

    def _check_table_consistency(self) -> None:
        starts = self.table["string_start"]
        ends = starts + self.table["id_bytes"] + self.table["text_bytes"]
        if starts[0] or ends[-1] != len(self._strings) or (ends[:-1] != starts[1:]).any():
            raise ValueError("the expression table does not match the text file")
        if not np.isfinite(self.table["perimeter"]).all():
            raise ValueError("the expression table has a perimeter that is not finite")
        if (self.aliases["record"] >= self.record_count).any():
            raise ValueError("the alias table has a record index that is out of range")

    def _open_records(self) -> Any:
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        directory = self.content_directory
        file_names, file_sizes = self.manifest["splits"][self.split], files.get_file_sizes(directory)
        split_infos = {info["name"]: info for info in files.read_json(directory / "dataset_info.json")["splits"]}
        split_info = split_infos[self.split]
        for name in file_names:
            if name not in file_sizes:
                raise UserError(f"{self.name} is incomplete or corrupt: {name} is missing")
        expected_size, actual_size = int(split_info["numBytes"]), sum(file_sizes[name] for name in file_names)
        if actual_size != expected_size:
            raise UserError(f"{self.name} is incomplete or corrupt: expected {expected_size} bytes, got {actual_size}")
        # With explicit ranges from the TFDS metadata, ArrayRecord need not open thousands of files to count records.
        shards = zip(file_names, split_info["shardLengths"], strict=True)
        return ArrayRecordDataSource([f"{directory / name}[0:{int(length)}]" for name, length in shards])

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker maps the files again instead of copying them. It must not see masks that were added since.
        return StoredDataset, (self.directory, self.split, self.mask_store is not None)

    def compute_fingerprint(self) -> str:
        """Return a hash of the split's records and model-labelled masks."""
        return self.mask_store.source["split_fingerprint"] if self.mask_store else self._compute_original_fingerprint()

    def _compute_original_fingerprint(self) -> str:
        """Return a hash of the split's records. They are read only if the manifest is too old to state it."""
        fingerprints = self.manifest.setdefault("fingerprints", {})
        if self.split not in fingerprints:
            serialized_records = self._map_records(self._read_serialized_record)
            fingerprints[self.split] = compute_shard_fingerprint(self._get_shard_paths(), serialized_records)
        return fingerprints[self.split]

    def compute_prior_fingerprint(self) -> str:
        """Return a hash of the split's prior boxes, or "" if it has none."""
        return self.prior_store.compute_fingerprint() if self.prior_store else ""

    def read_thumbnails(self) -> np.ndarray | None:
        """Return uint8 [records, 16, 16, 3], or None for an older dataset or a published training split."""
        return self._read_optional_table("thumbnails", THUMBNAIL_DTYPE, self.record_count)

    def _read_serialized_record(self, record_index: int, store: MaskStore | None = None) -> bytes:
        try:
            return (store.serialized_records if store else self._records)[record_index]
        except RuntimeError as error:
            error_type = files.get_storage_error_type(self.directory)
            raise error_type(f"{self.name}: record {record_index} is corrupt or unavailable: {error}") from None

    def read_record(self, record_index: int) -> Record:
        """Return the record at `record_index`, after checking it against the expression table."""
        data = self._read_serialized_record(record_index)
        with wrap_corruption_errors(self.name):
            record = schema.deserialize_record(data)
            target_counts = self.target_counts[
                self.record_offsets[record_index] : self.record_offsets[record_index + 1]
            ]
            if [len(expression.targets) for expression in record.expressions] != target_counts.tolist():
                raise ValueError(f"record {record_index} does not match the expression table")
            if self.mask_store:
                record = MaskStore.apply_masks(record, self._read_serialized_record(record_index, self.mask_store))
        return record

    def get_image_sizes(self) -> np.ndarray:
        """Return int [record_count, 2]: each image's width and height. Format 1 requires reading all records once."""
        if self._image_sizes is None:
            self._image_sizes = self._read_optional_table("sizes", schema.IMAGE_SIZE_DTYPE, self.record_count)
        if self._image_sizes is None:
            sizes = ((record.width, record.height) for record in self._map_records(self.read_record))
            self._image_sizes = np.array(compute_cached("image-sizes", self._get_shard_paths(), lambda: list(sizes)))
        return self._image_sizes

    def get_id_and_text(self, index: int) -> tuple[str, str]:
        """Return the id and the expression of the example at `index`, without reading its record."""
        _, id_start, id_bytes, text_bytes, *_ = self.table[index].item()
        text_start = id_start + id_bytes
        try:
            example_id = str(self._strings[id_start:text_start], "utf-8")
            return example_id, str(self._strings[text_start : text_start + text_bytes], "utf-8")
        except UnicodeDecodeError:
            raise UserError(f"{self.name} is corrupt: expression {index} is not UTF-8") from None

    def get_id(self, index: int) -> str:
        """Return the id of the example at `index`, without reading its record."""
        return self.get_id_and_text(index)[0]

    def find_long_expressions(self, min_bytes: int) -> Iterator[tuple[str, str]]:
        """Return the id and text of each expression that has at least `min_bytes` in UTF-8."""
        return map(self.get_id_and_text, np.flatnonzero(self.table["text_bytes"] >= min_bytes).tolist())

    def get_summary(self, index: int) -> ExampleSummary:
        """Return the summary of the example at `index`, from the expression table."""
        row = self.table[index]
        _, text = self.get_id_and_text(index)
        return ExampleSummary(text, int(row["rings"]), int(row["vertices"]), float(row["perimeter"]))

    def get_priors(self, index: int) -> PriorBoxes | None:
        """Return the prior boxes of the example at `index`, or None if the split has none."""
        return self.prior_store.get_priors(self.get_id(index)) if self.prior_store else None

    def get_corpus(self) -> list[str]:
        """Return one text for each distinct word. This needs no Python loop over the millions of expressions."""
        words: set[bytes] = set()
        for start in range(0, len(self), CORPUS_CHUNK_ROWS):
            rows = self.table[start : start + CORPUS_CHUNK_ROWS]
            string_lengths = np.column_stack([rows["id_bytes"], rows["text_bytes"]]).ravel()
            is_text = np.tile([False, True], len(rows)).repeat(string_lengths)
            strings = np.frombuffer(self._strings, np.uint8, len(is_text), int(rows["string_start"][0]))
            words.update(np.where(is_text, strings, np.uint8(ord(" "))).tobytes().split())
        with wrap_corruption_errors(self.name):
            # Each word occurs twice, since a prompt may treat its first word differently.
            return [f"{word} {word}" for word in map(bytes.decode, words)]
