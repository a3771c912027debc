"""Local and `gs://` paths, atomic writes, cached downloads and JSON files."""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import StorageUnavailableError, UserError

_STALE_COPY_SECONDS = 3600  # an outdated copy is retained this long, since another process may be about to open it

# The entries of a scratch directory during an atomic write.
_NEW_CONTENT, _OLD_CONTENT = "new", "old"


class _RemoteFileChangedError(Exception):
    """A remote file was replaced during its download."""


def parse_path(name: str | os.PathLike) -> Path:
    """Return the path for `name`, which is local or starts with `gs://`."""
    return import_gcs().open_bucket_path(os.fspath(name)) if is_remote(name) else Path(name).expanduser()


def is_remote(path: str | os.PathLike) -> bool:
    """Return whether `path` is in Google Cloud Storage."""
    return os.fspath(path).startswith("gs://")


def get_storage_error_type(path: Path) -> type[Exception]:
    """Return the exception type to raise if `path` cannot be read or written."""
    return StorageUnavailableError if is_remote(path) else UserError


def import_gcs() -> ModuleType:
    """Return the `gcs` module, which is imported on first use because its import is slow."""
    from . import gcs

    return gcs


def get_cache_directory() -> Path:
    """Return this package's directory in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "refseg-jax"


def _get_copy_directory(remote_path: Path) -> Path:
    """Return the local directory that has one subdirectory for each downloaded version of `remote_path`."""
    return get_cache_directory() / "buckets" / _hash_name(str(remote_path))


def _hash_name(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def get_local_copy(path: Path) -> Path:
    """Return `path` if it is local, or else a cached download of its current version. Do not write to the result."""
    if not is_remote(path):
        return path
    try:
        local_path = _download_current_version(path)
    except _RemoteFileChangedError:
        return get_local_copy(path)
    except FileNotFoundError:
        raise UserError(f"{path}: no such file") from None
    os.utime(local_path.parent)
    _delete_stale_copies(path)
    return local_path


def _download_current_version(remote_path: Path) -> Path:
    gcs = import_gcs()
    version = gcs.get_version(remote_path)
    local_path = _get_copy_directory(remote_path) / version / remote_path.name
    if not local_path.exists():
        with write_atomically(local_path) as temporary_path:
            gcs.download_file(remote_path, temporary_path)
            if gcs.get_version(remote_path) != version:
                raise _RemoteFileChangedError
    return local_path


def _delete_stale_copies(remote_path: Path) -> None:
    for version_directory in _get_copy_directory(remote_path).glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError):  # another process may be deleting it too
            if time.time() - version_directory.stat().st_mtime > _STALE_COPY_SECONDS:
                shutil.rmtree(version_directory)


def get_file_sizes(directory: Path) -> dict[str, int]:
    """Return the size in bytes of each file in `directory`, by name. A remote directory costs one listing."""
    if is_remote(directory):
        return import_gcs().get_file_sizes(directory)
    return {entry.name: entry.stat().st_size for entry in os.scandir(directory) if entry.is_file()}


def list_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of all files and symbolic links below `directory`, which may be missing."""
    if is_remote(directory):
        return import_gcs().list_files(directory)
    return sorted(
        (parent / name).relative_to(directory).as_posix() for parent, _, names in directory.walk() for name in names
    )


def is_missing_or_empty(directory: Path) -> bool:
    """Return whether `directory` can be replaced without loss: it is missing, empty or an interrupted upload."""
    if is_remote(directory) and (directory / import_gcs().UPLOAD_MARKER).exists():
        return True
    return not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))


@contextlib.contextmanager
def write_atomically(path: Path, *, is_owned: Callable[[str], bool] | None = None) -> Iterator[Path]:
    """Yield a local temporary path for a file or directory, which replaces `path` only if the block succeeds.

    Args:
        path: The local or remote destination.
        is_owned: For a directory, whether this package wrote the existing file with a given relative path, such as
            "config.json" or "tables/train.npy". Only those files are replaced or deleted, and all others are
            retained. It must accept every name that the block writes: replacing any other file raises `UserError`.
            By default, all files are owned.

    Example:
        with write_atomically(directory, is_owned={"config.json", "best.json"}.__contains__) as staging_directory:
            staging_directory.mkdir()
            write_json(staging_directory / "config.json", config)  # best.json is deleted, and README.md is retained
    """
    with reserve_staging_path(path) as temporary_path:
        yield temporary_path
        retained_names = [name for name in list_files(path) if not is_owned(name)] if is_owned else []
        _check_no_collision(path, retained_names, temporary_path)
        if is_remote(path):
            import_gcs().upload_path(temporary_path, path, is_owned)
            return
        _sync_to_disk(temporary_path)
        for name in retained_names:
            _link_or_copy(path / name, temporary_path / name)
        if path.is_dir():
            path.rename(temporary_path.with_name(_OLD_CONTENT))
        temporary_path.replace(path)


@contextlib.contextmanager
def reserve_staging_path(path: Path) -> Iterator[Path]:
    """Yield an unused local path for the new content of the local or remote `path`, and delete it afterwards."""
    with reserve_scratch_directory(_get_copy_directory(path) if is_remote(path) else path) as scratch_directory:
        yield scratch_directory / _NEW_CONTENT


def _check_no_collision(directory: Path, retained_names: list[str], new_directory: Path) -> None:
    for name in retained_names:
        if (new_directory / name).exists():
            raise UserError(f"{directory / name} would be replaced, but refseg-jax did not write it: move it first")


def _link_or_copy(source: Path, destination: Path) -> None:
    """Duplicate `source`. It is not moved, so that it stays at its path if the writer is killed."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError:  # some file systems have no hard links
        shutil.copy2(source, destination, follow_symlinks=False)
        _sync_to_disk(destination)


@contextlib.contextmanager
def reserve_scratch_directory(path: Path) -> Iterator[Path]:
    """Yield an empty, locked directory next to `path`, and delete it afterwards.

    Its name is deterministic, so the next writer cleans up after a writer that was killed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    for writer_index in itertools.count():
        scratch_directory = path.parent / f".unfinished-{_hash_name(path.name)}-{writer_index}"
        lock_path = scratch_directory.with_suffix(".lock")
        with lock_path.open("w") as lock_file:
            if not _try_lock(lock_file.fileno(), lock_path):
                continue
            try:
                _clean_up_scratch_directory(scratch_directory, path)
                scratch_directory.mkdir()
                yield scratch_directory
                return
            finally:
                _clean_up_scratch_directory(scratch_directory, path)
                lock_path.unlink()


def _try_lock(descriptor: int, lock_path: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The previous holder may have deleted the lock file after it was opened here.
        return os.path.samestat(os.fstat(descriptor), lock_path.stat())
    except BlockingIOError, FileNotFoundError:
        return False


def _clean_up_scratch_directory(scratch_directory: Path, path: Path) -> None:
    old_path, new_path = scratch_directory / _OLD_CONTENT, scratch_directory / _NEW_CONTENT
    if old_path.exists() and new_path.exists() and not path.exists():
        old_path.rename(path)  # the writer stopped between its two renames
    if scratch_directory.exists():
        shutil.rmtree(scratch_directory)


def _sync_to_disk(path: Path) -> None:
    """Call `fsync` on every file in `path`. Otherwise a power failure could leave empty files under the final name."""
    for file_path in filter(Path.is_file, [path, *path.rglob("*")]):
        with file_path.open("rb") as file:
            os.fsync(file.fileno())


def read_json(path: Path) -> Any:
    """Return the content of the JSON file at `path`. Every error names the file."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path}: No such file or directory") from None
    except OSError as error:
        raise get_storage_error_type(path)(f"{path}: {error.strerror or error}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be read as JSON") from None
    except ValueError as error:
        raise UserError(f"{path} is corrupt, or is not valid JSON: {error}") from None


def write_json(path: Path, content: Any, *, indent: int | None = 2) -> None:
    """Write `content` to `path` atomically. With `indent=None`, the file has one line."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=indent) + "\n", encoding="utf-8")
