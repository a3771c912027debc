"""Computation and storage of masks for the box-only objects of a dataset."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter

from refseg_jax.data.records import Record, merge_objects
from refseg_jax.data.storage import mask_store
from refseg_jax.data.storage.fingerprints import combine_digests, compute_record_digest
from refseg_jax.data.storage.mask_store import MaskStore
from refseg_jax.data.storage.stored_dataset import StoredDataset
from refseg_jax.errors import UserError
from refseg_jax.io import files
from refseg_jax.io.manifests import compute_checksums, write_manifest
from refseg_jax.structures import masks, polygons

from ..chunked_job import ChunkedJob, Shard, run_jobs
from ..writer.serialization import measure_polygons
from ..writer.summary import SUMMARY_FILE_NAME
from .mask_source import MaskSource

RecordMasks = list[str]  # the RLE counts for each of a record's box-only targets


class MaskJob(ChunkedJob[RecordMasks]):
    """Adds masks from `source` to the box-only objects that an expression of one split refers to."""

    def __init__(self, dataset: StoredDataset, source: MaskSource, replace: bool) -> None:
        """`dataset` must have been opened without its model-labelled masks."""
        chunk_directory = MaskStore.get_directory(dataset.content_directory, f".{dataset.split}-{source.fingerprint}")
        super().__init__(dataset.name, chunk_directory, dataset.record_count)
        self.dataset, self._source, self._replace = dataset, source, replace
        self.mask_directory = MaskStore.get_directory(dataset.content_directory, dataset.split)

    def compute_results(self, image_indices: Sequence[int]) -> Iterator[RecordMasks]:
        """Yield the masks of each record, without the pixels outside their boxes."""
        for record in map(self.dataset.read_record, image_indices):
            boxes = [record.objects[index].box for index in _list_box_only_targets(record)]
            rles = self._source.segment_boxes(record, boxes)
            yield [_clip_to_box(rle, box)["counts"] for rle, box in zip(rles, boxes, strict=True)]

    def is_stored(self) -> bool:
        """Return whether the stored masks are from this source. Another's raise `UserError`, unless `replace`."""
        store = MaskStore.open(self.dataset.content_directory, self.dataset.split)
        if store is None:
            return False
        identity = store.source["fingerprint"], store.source["original_fingerprint"]
        is_same_source = identity == (self._source.fingerprint, self.dataset.compute_fingerprint())
        if not is_same_source and not self._replace:
            raise UserError(f"{self.name} already has masks from {store.source['name']}: add --replace")
        return is_same_source

    def format_stored_message(self) -> str:
        """Return a line with the location of the stored masks."""
        return f"{self.name} already has these masks, in {self.mask_directory}"

    def store_results(self, results: Iterable[RecordMasks]) -> None:
        """Replace the split's model-labelled masks, and mention them in the dataset's summary."""
        with files.write_atomically(self.mask_directory, is_owned=mask_store.FILE_NAMES.__contains__) as directory:
            directory.mkdir()
            try:
                mask_count = self._write_store(directory, results)
            except RuntimeError as error:  # how ArrayRecord reports a full disk
                raise UserError(f"cannot write {self.mask_directory}: {error}") from None
            self._update_summary(mask_count)  # first, because only a job without a store is run again

    def _write_store(self, directory: Path, results: Iterable[RecordMasks]) -> int:
        """Write the files of a `MaskStore` into `directory`, and return the number of masks that are not empty."""
        dataset, objects_path = self.dataset, directory / mask_store.OBJECTS_FILE_NAME
        table, mask_count = dataset.table.copy(), 0
        digests = [dataset.compute_fingerprint().encode()]
        writer = ArrayRecordWriter(str(objects_path), "group_size:1")
        for record_index, record_masks in enumerate(results):
            record = _add_record_masks(dataset.read_record(record_index), record_masks)
            mask_count += len(record_masks) - len(_list_box_only_targets(record))
            for index, expression in enumerate(record.expressions, int(dataset.record_offsets[record_index])):
                if expression.targets:
                    target = merge_objects([record.objects[target_index] for target_index in expression.targets])
                    table[["rings", "vertices", "perimeter"]][index] = measure_polygons(target)
            content = MaskStore.serialize_objects(record)
            writer.write(content)
            digests.append(compute_record_digest(content))
        writer.close()
        np.save(directory / mask_store.TABLE_FILE_NAME, table)
        source = {
            "name": self._source.name,
            "fingerprint": self._source.fingerprint,
            "mask_count": mask_count,
            "original_fingerprint": dataset.compute_fingerprint(),
            "split_fingerprint": combine_digests(digests),
            "byte_count": objects_path.stat().st_size,
            "checksums": compute_checksums(directory, [directory / mask_store.TABLE_FILE_NAME]),
        }
        write_manifest(directory / mask_store.SOURCE_FILE_NAME, "masks", source)
        return mask_count

    def _update_summary(self, mask_count: int) -> None:
        path = self.dataset.content_directory / SUMMARY_FILE_NAME
        prefix = f"Model-labelled in {self.dataset.split}: "
        lines = path.read_text("utf-8", "replace").splitlines() if path.exists() else []
        lines = [line for line in lines if not line.startswith(prefix)]
        lines.append(f"{prefix}masks for {mask_count:,} of the box-only objects, by {self._source.name}.")
        with files.write_atomically(path) as temporary_path:
            temporary_path.write_text("\n".join(lines) + "\n", "utf-8", "backslashreplace")


def add_masks(datasets: Sequence[StoredDataset], source: MaskSource, shard: Shard, *, replace: bool) -> None:
    """Compute one shard of the masks of each dataset. The shard that finds all chunks present stores the result.

    Args:
        datasets: The splits, opened without their model-labelled masks.
        source: The provider of the masks.
        shard: The index of this shard, and the shard count.
        replace: Whether to replace stored masks from another source, instead of raising `UserError`.
    """
    for job in run_jobs([MaskJob(dataset, source, replace) for dataset in datasets], shard):
        dataset = StoredDataset(job.dataset.directory, job.dataset.split)
        print(f"{job.name}: model-labelled: {dataset.model_labels}")
        if box_only_count := count_box_only_expressions(dataset):
            print(f"  expressions that remain box-only, because a mask was empty: {box_only_count:,}")


def count_box_only_expressions(dataset: StoredDataset) -> int:
    """Return the number of expressions of `dataset` that have a target without a mask."""
    if dataset.is_video:  # its expressions without polygons refer to hidden objects
        return 0
    return int(np.count_nonzero((dataset.table["rings"] == 0) & (dataset.target_counts > 0)))


def _list_box_only_targets(record: Record) -> list[int]:
    """Return the sorted indices of the objects of `record` that have an expression and no mask."""
    target_indices = {index for expression in record.expressions for index in expression.targets}
    return sorted(index for index in target_indices if record.objects[index].rle is None)


def _clip_to_box(rle: masks.Rle, box: np.ndarray) -> masks.Rle:
    """Return `rle` without the pixels that `box` [4] does not touch."""
    x0, y0, x1, y1 = box.clip(min=0)
    region = np.s_[math.floor(y0) : math.ceil(y1), math.floor(x0) : math.ceil(x1)]
    mask = np.zeros(rle["size"], bool, order="F")
    mask[region] = masks.decode(rle)[region]
    return masks.encode(mask)


def _add_record_masks(record: Record, record_masks: RecordMasks) -> Record:
    """Return `record` with those of `record_masks` that are not empty. The boxes do not change."""
    objects = list(record.objects)
    for index, counts in zip(_list_box_only_targets(record), record_masks, strict=True):
        rle = masks.Rle(size=[record.height, record.width], counts=counts)
        if masks.compute_area(rle):
            parts, holes = polygons.trace_contours(rle)
            objects[index] = dataclasses.replace(objects[index], rle=rle, parts=tuple(parts), holes=tuple(holes))
    return dataclasses.replace(record, objects=tuple(objects))
