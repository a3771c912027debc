"""Computation and storage of prior boxes."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from refseg_jax.data.records import MAX_PRIORS
from refseg_jax.data.storage.prior_store import ROW_DTYPE, PriorStore, make_rows
from refseg_jax.data.storage.schema import read_array
from refseg_jax.data.storage.stored_dataset import StoredDataset
from refseg_jax.errors import UserError
from refseg_jax.io import files
from refseg_jax.models.contrastive.config import ContrastConfig
from refseg_jax.structures.boxes import compute_iou

from ..chunked_job import ChunkedJob, Shard, run_jobs
from .sources import BoxSource


class PriorBoxJob(ChunkedJob[np.ndarray]):
    """Adds the boxes of `source` to one split. A result is rows [n] of `ROW_DTYPE`, which identify their expression."""

    chunk_suffix = ".npy"

    def __init__(self, dataset: StoredDataset, source: BoxSource, replace: bool) -> None:
        chunk_directory = PriorStore.get_directory(dataset.content_directory, f".{dataset.split}-{source.fingerprint}")
        super().__init__(dataset.name, chunk_directory, dataset.record_count)
        self.dataset, self._source, self._replace = dataset, source, replace

    def compute_results(self, image_indices: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield the rows of all expressions of each record."""
        for examples in map(self.dataset.read_examples, image_indices):
            rows = [
                make_rows(example.id, boxes[:MAX_PRIORS], scores[:MAX_PRIORS])
                for example, (boxes, scores) in zip(examples, self._source.find_boxes(examples), strict=True)
            ]
            yield np.concatenate([np.empty(0, ROW_DTYPE), *rows])

    def is_stored(self) -> bool:
        """Return whether the stored boxes are from this source. Another's raise `UserError`, unless `replace`."""
        store = PriorStore.open(self.dataset.content_directory, self.dataset.split)
        if store is None:
            return False
        is_same_source = store.source["fingerprint"] == self._source.fingerprint
        if not is_same_source and not self._replace:
            raise UserError(f"{self.name} already has boxes from {store.source['name']}: add --replace")
        return is_same_source

    def format_stored_message(self) -> str:
        """Return a line that says how to recompute the stored boxes."""
        box_directory = PriorStore.get_directory(self.dataset.content_directory, self.dataset.split)
        return f"{self.name} already has these boxes; to recompute them, remove {box_directory}"

    def store_results(self, results: Iterable[np.ndarray]) -> None:
        """Replace the split's prior boxes."""
        source = self._source
        identity = {"name": source.name, "fingerprint": source.fingerprint, "threshold": source.threshold}
        PriorStore.write(self.dataset.content_directory, self.dataset.split, identity, np.concatenate(list(results)))

    def write_chunk(self, path: Path, results: Sequence[np.ndarray]) -> None:
        """Write the rows of all `results` as one array."""
        with files.write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, np.concatenate(results))

    def read_chunk(self, path: Path, image_count: int) -> list[np.ndarray]:
        """Return the rows of all images of the chunk as one result."""
        return [read_array(path, ROW_DTYPE).copy()]  # copying lets the memory map close


def add_prior_boxes(datasets: Sequence[StoredDataset], source: BoxSource, shard: Shard, *, replace: bool) -> None:
    """Compute one shard of the prior boxes of each dataset. The shard that finds all chunks present stores the result.

    Args:
        datasets: The splits to add boxes to.
        source: The provider of the boxes.
        shard: The index of this shard, and the shard count.
        replace: Whether to replace stored boxes from another source, instead of raising `UserError`.
    """
    for job in run_jobs([PriorBoxJob(dataset, source, replace) for dataset in datasets], shard):
        fraction = _compute_negative_coverage(StoredDataset(job.dataset.directory, job.dataset.split))
        print(
            f"{job.name}: {fraction:.1%} of expressions with a target have a box that passes PAM's default "
            "score and IoU filters"
        )


def _compute_negative_coverage(dataset: StoredDataset) -> float:
    """Return the fraction of the expressions with a target for which a stored box is a negative of PAM."""
    covered_count = 0
    for example in dataset:
        if not example.is_present:
            continue
        assert example.priors is not None
        boxes, scores, threshold = example.priors
        target_ious = np.max([compute_iou(boxes, target.box) for target in example.targets], axis=0)
        is_negative = (scores > threshold) & (target_ious <= ContrastConfig.max_iou)
        covered_count += is_negative.any()
    return covered_count / max(1, int(np.count_nonzero(dataset.target_counts)))
