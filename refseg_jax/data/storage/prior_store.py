"""The prior boxes of a split. They are stored apart from the records, so adding them rewrites no image."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import wrap_corruption_errors
from ...io import files
from ...io.manifests import compute_checksums, get_verified_copy, read_manifest, write_manifest
from ..dataset import FINGERPRINT_LENGTH
from ..records import PriorBoxes
from .schema import compute_short_hash, read_array

# One row per box. The key is the hash of the expression's id.
ROW_DTYPE = np.dtype([("key", "<u8"), ("box", "<f4", 4), ("score", "<f4")])
FILE_NAMES = frozenset({"source.json", "keys.npy", "values.npy"})


def make_rows(expression_id: str, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return rows [n] of `ROW_DTYPE` for `expression_id`, from its `boxes` [n, 4] and `scores` [n], best first."""
    rows = np.empty(len(boxes), ROW_DTYPE)
    rows["key"] = compute_short_hash(expression_id.encode())
    rows["box"] = boxes
    rows["score"] = scores
    return rows


@dataclasses.dataclass(frozen=True)
class PriorStore:
    """Memory-mapped boxes that are sorted by key, and best first within a key."""

    source: dict[str, Any]  # describes the detector: at least its name, fingerprint and default threshold
    keys: np.ndarray  # [n]; separate from `values`, since a binary search needs a contiguous array
    values: np.ndarray  # [n, 5]: the box, then the score

    @staticmethod
    def get_directory(dataset_directory: Path, split: str) -> Path:
        """Return the directory of the prior boxes of `split` in `dataset_directory`."""
        return dataset_directory / "boxes" / split

    @classmethod
    def open(cls, dataset_directory: Path, split: str) -> PriorStore | None:
        """Return the store of `split` in `dataset_directory`, or None if it has no prior boxes."""
        directory = cls.get_directory(dataset_directory, split)
        if files.is_missing_or_empty(directory) or not any((directory / name).exists() for name in FILE_NAMES):
            return None
        source = read_manifest(directory / "source.json", "boxes")
        with wrap_corruption_errors(directory):
            keys = read_array(get_verified_copy(directory, "keys.npy", source), "<u8")
            values = read_array(get_verified_copy(directory, "values.npy", source), ("<f4", 5))
            if len(keys) != len(values):
                raise ValueError(f"keys.npy has {len(keys)} rows, but values.npy has {len(values)}")
            if missing_keys := {"name", "fingerprint", "threshold"} - source.keys():
                raise ValueError(f"source.json lacks {', '.join(sorted(missing_keys))}")
        return cls(source, keys, values)

    @classmethod
    def write(cls, dataset_directory: Path, split: str, source: dict[str, Any], rows: np.ndarray) -> None:
        """Atomically replace the store of `split` with `rows` of `ROW_DTYPE`, from the detector `source`."""
        rows = rows[np.argsort(rows["key"], kind="stable")]
        with files.write_atomically(
            cls.get_directory(dataset_directory, split), is_owned=FILE_NAMES.__contains__
        ) as directory:
            directory.mkdir()
            np.save(directory / "keys.npy", rows["key"])
            np.save(directory / "values.npy", np.column_stack([rows["box"], rows["score"]]))
            checksums = compute_checksums(directory, sorted(directory.iterdir()))
            write_manifest(directory / "source.json", "boxes", source | {"checksums": checksums})

    def compute_fingerprint(self) -> str:
        """Return a hash of the boxes, their scores and the default threshold."""
        digest = hashlib.sha256(repr(float(self.source["threshold"])).encode())
        digest.update(np.ascontiguousarray(self.keys))
        digest.update(np.ascontiguousarray(self.values))
        return digest.hexdigest()[:FINGERPRINT_LENGTH]

    def get_priors(self, expression_id: str) -> PriorBoxes:
        """Return the prior boxes of `expression_id`. There are none if the id is not in the store."""
        key = np.uint64(compute_short_hash(expression_id.encode()))
        start, end = self.keys.searchsorted(key), self.keys.searchsorted(key, side="right")
        values = np.array(self.values[start:end])
        return PriorBoxes(values[:, :4], values[:, 4], self.source["threshold"])
