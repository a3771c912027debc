"""A cache of the values that require reading all records of a split, because its older format does not state them."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

from ...io import files

MIN_CACHED_BYTES = 2**23  # a smaller local shard is read in milliseconds


def compute_cached[Value](name: str, shard_paths: Sequence[Path], compute_value: Callable[[], Value]) -> Value:
    """Return `compute_value()`, which is a JSON value that depends only on the files `shard_paths`.

    The result is cached in the directory `name` until a shard changes, unless there is only one small local shard.
    """
    first_path, *other_paths = shard_paths
    if not (other_paths or files.is_remote(first_path)) and first_path.stat().st_size < MIN_CACHED_BYTES:
        return compute_value()
    cache_key = hashlib.sha256(ascii([_get_file_version(path) for path in shard_paths]).encode()).hexdigest()
    cache_path = files.get_cache_directory() / name / f"{cache_key}.json"
    if not cache_path.exists():
        files.write_json(cache_path, compute_value())
    return files.read_json(cache_path)


def _get_file_version(path: Path) -> tuple[object, ...]:
    if files.is_remote(path):
        return str(path), files.import_gcs().get_version(path)
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
