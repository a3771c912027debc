"""Per-image work in chunk files, which shards can share and from which a killed job resumes."""

import abc
import itertools
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import filelock

from refseg_jax.errors import UserError, wrap_corruption_errors
from refseg_jax.io import files

from .writer.progress import report_progress

IMAGES_PER_CHUNK = 4  # the most finished images that a killed job loses
LOCK_FILE_NAME = ".lock"  # next to the chunk directories

Shard = tuple[int, int]  # the index of a shard, and the shard count


class ChunkedJob[Result](abc.ABC):
    """Computes a result for each image. The shard that finds all chunks present stores the results.

    Attributes:
        name: The name of the job in messages.
        chunk_directory: The job's own directory. Its name must identify everything that determines the results.
        image_count: The number of images.
    """

    chunk_suffix: ClassVar[str] = ".json"

    def __init__(self, name: str, chunk_directory: Path, image_count: int) -> None:
        self.name, self.chunk_directory, self.image_count = name, chunk_directory, image_count

    @abc.abstractmethod
    def compute_results(self, image_indices: Sequence[int]) -> Iterator[Result]:
        """Lazily yield the result for each of `image_indices`."""

    @abc.abstractmethod
    def is_stored(self) -> bool:
        """Return whether the results are in their final location, where another process may have put them."""

    @abc.abstractmethod
    def store_results(self, results: Iterable[Result]) -> None:
        """Atomically store the content of all chunks, which arrives in order."""

    @abc.abstractmethod
    def format_stored_message(self) -> str:
        """Return the line that tells the user that an earlier run has stored the results."""

    def write_chunk(self, path: Path, results: Sequence[Result]) -> None:
        """Write `results` to `path` atomically."""
        files.write_json(path, results, indent=None)

    def read_chunk(self, path: Path, image_count: int) -> list[Result]:
        """Return the results of `image_count` images that `write_chunk` wrote to `path`."""
        results = files.read_json(path)
        if not isinstance(results, list) or len(results) != image_count:
            raise UserError(f"{path} is corrupt: expected a list of {image_count} results")
        return results

    def run_shard(self, shard: Shard) -> bool:
        """Compute the missing chunks of `shard`, and return whether the results of all shards are stored."""
        image_indices = range(self.image_count)
        chunks = {
            self.chunk_directory / f"{start}{self.chunk_suffix}": image_indices[start : start + IMAGES_PER_CHUNK]
            for start in image_indices[::IMAGES_PER_CHUNK]
        }
        shard_index, shard_count = shard
        shard_chunks = list(chunks.items())[shard_index::shard_count]
        if pending_chunks := {path: indices for path, indices in shard_chunks if not path.exists()}:
            self._compute_chunks(pending_chunks)

        self.chunk_directory.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.chunk_directory.parent / LOCK_FILE_NAME):
            if not self.is_stored():
                if missing_count := sum(not path.exists() for path in chunks):
                    pending = f"{missing_count} of {len(chunks)} chunks in {self.chunk_directory} are pending"
                    print(f"{self.name}: this shard is done; {pending}")
                    return False
                with wrap_corruption_errors(self.chunk_directory):
                    self.store_results(self._read_chunks(chunks))
            shutil.rmtree(self.chunk_directory, ignore_errors=True)
        return True

    def _compute_chunks(self, chunks: dict[Path, range]) -> None:
        image_indices = [index for indices in chunks.values() for index in indices]
        results = report_progress(self.compute_results(image_indices), self.name, len(image_indices))
        for path, chunk_results in zip(chunks, itertools.batched(results, IMAGES_PER_CHUNK, strict=False), strict=True):
            self.write_chunk(path, chunk_results)

    def _read_chunks(self, chunks: dict[Path, range]) -> Iterator[Result]:
        for path, image_indices in chunks.items():
            try:
                yield from self.read_chunk(path, len(image_indices))
            except UserError as error:
                raise UserError(f"{error}\nRemove that chunk, and run the command again to recompute it.") from None


def run_jobs[Job: ChunkedJob](jobs: Sequence[Job], shard: Shard) -> Iterator[Job]:
    """Run `shard` of each of `jobs` that is not stored yet, and yield each job whose results are then stored.

    All jobs are checked first, so that a conflict with stored results raises `UserError` before any work is done.
    """
    for job in jobs:
        job.is_stored()
    for job in jobs:
        if job.is_stored():
            print(job.format_stored_message())
        elif job.run_shard(shard):
            yield job
