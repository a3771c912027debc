"""Outputs of frozen networks on disk, so that training computes each of them once."""

import dataclasses
from pathlib import Path

import numpy as np
import safetensors.numpy

from ..errors import UserError
from ..io import files


@dataclasses.dataclass(frozen=True)
class FeatureCache:
    """One file for each entry, written atomically, so a killed job loses only the entry that it was computing.

    A key is a hexadecimal hash of the entry's inputs. Any number of processes may share a cache.
    """

    directory: Path

    @classmethod
    def open(cls, fingerprint: str) -> FeatureCache:
        """Return the user's cache for the extractor whose weights and preprocessing have this `fingerprint`."""
        return cls(files.get_cache_directory() / "features" / fingerprint)

    def has_entry(self, key: str) -> bool:
        """Return whether the cache has an entry for `key`."""
        return self._get_path(key).exists()

    def read(self, key: str) -> dict[str, np.ndarray]:
        """Return the arrays stored under `key`. A corrupt entry is deleted, and raises `UserError`."""
        path = self._get_path(key)
        try:
            return safetensors.numpy.load(path.read_bytes())
        except (safetensors.SafetensorError, FileNotFoundError) as error:
            path.unlink(missing_ok=True)
            raise UserError(
                f"the cached features {path} are corrupt or missing ({error}): run the command again"
            ) from None

    def write(self, key: str, arrays: dict[str, np.ndarray]) -> None:
        """Store `arrays` under `key`."""
        content = safetensors.numpy.save({name: np.ascontiguousarray(values) for name, values in arrays.items()})
        with files.write_atomically(self._get_path(key)) as temporary_path:
            temporary_path.write_bytes(content)

    def _get_path(self, key: str) -> Path:
        return self.directory / key[:2] / f"{key[2:]}.safetensors"
