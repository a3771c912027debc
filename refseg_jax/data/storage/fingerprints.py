"""Hashes of a split's stored records, which identify its content."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..dataset import FINGERPRINT_LENGTH
from .shard_cache import compute_cached


def compute_record_digest(serialized_record: bytes) -> bytes:
    """Return the hash of one record, which covers its image, its annotations and its expressions."""
    return hashlib.sha256(serialized_record).digest()


def combine_digests(record_digests: Iterable[bytes]) -> str:
    """Return the fingerprint of the split whose records have `record_digests`, in this order."""
    return hashlib.sha256(b"".join(record_digests)).hexdigest()[:FINGERPRINT_LENGTH]


def compute_shard_fingerprint(shard_paths: Sequence[Path], serialized_records: Iterable[bytes]) -> str:
    """Return the fingerprint of `serialized_records`, which are stored in `shard_paths`.

    The result is cached until a shard changes, so a large split is read only once.
    """
    digests = map(compute_record_digest, serialized_records)
    return compute_cached("fingerprints", shard_paths, lambda: combine_digests(digests))
