"""Google Cloud Storage through gcsfs. Writing one object is atomic, but a directory cannot be renamed."""

import base64
import contextlib
import errno
import functools
import hashlib
import logging
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Self, cast

from etils.epath import gpath

from ..errors import StorageUnavailableError, UserError

UPLOAD_MARKER = ".unfinished"  # a marker object that exists in a directory while it is being uploaded
ABSENT_GENERATION = 0  # as a precondition, it requires that the object does not exist
_OPTIONAL_METADATA_NAMES = {"best.json"}  # they describe a directory's content, which is usable without them


class BucketPath(gpath.PosixGPath):
    """A gs:// path with the interface of `pathlib.Path`."""

    def resolve(self, strict: bool = False) -> Self:
        """Return the path unchanged. The base class would convert it to a local path."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return open_bucket_path, (str(self),)  # the process that unpickles the path must configure its own client


def open_bucket_path(url: str) -> Path:
    """Return the path for a gs:// `url`, after checking that its bucket is accessible."""
    _check_bucket_access(url.removeprefix("gs://").partition("/")[0])
    return cast(Path, BucketPath(url))


def get_version(path: Path) -> str:
    """Return the generation of the object at `path`, which changes with each write, or raise `FileNotFoundError`."""
    with _use_filesystem(path) as filesystem:
        metadata = filesystem.info(str(path))
    if metadata["type"] != "file":
        raise FileNotFoundError(str(path))
    return str(metadata["generation"])


def download_file(path: Path, local_path: Path) -> None:
    """Copy the object at `path` to `local_path`."""
    with _use_filesystem(path) as filesystem:
        filesystem.get_file(str(path), str(local_path))


def get_file_sizes(directory: Path) -> dict[str, int]:
    """Return the size in bytes of each entry of `directory`, by name."""
    with _use_filesystem(directory) as filesystem:
        entries = filesystem.ls(str(directory), detail=True)
    return {entry["name"].rpartition("/")[2]: entry["size"] for entry in entries}


def list_files(directory: Path) -> list[str]:
    """Return the sorted relative names of all objects below `directory`."""
    with _use_filesystem(directory) as filesystem:
        return sorted(_list_md5_hashes(filesystem, directory))


def synchronize_files(local_directory: Path, directory: Path, names: Collection[str]) -> None:
    """Upload each of `names` to `directory` if it differs, and delete it there if `local_directory` lacks it."""
    with _use_filesystem(directory) as filesystem:
        remote_hashes = _list_md5_hashes(filesystem, directory)
        for name in sorted(names):
            local_path = local_directory / name
            if local_path.is_file():
                if name not in remote_hashes or remote_hashes[name] != _compute_md5(local_path):
                    filesystem.put_file(str(local_path), str(directory / name))
            elif name in remote_hashes:
                filesystem.rm_file(str(directory / name))


def upload_path(local_path: Path, path: Path, is_owned: Callable[[str], bool] | None = None) -> None:
    """Make `path` equal to the file or directory at `local_path`.

    A directory's unchanged files are skipped, and those whose relative name `is_owned` rejects are retained.
    """
    with _use_filesystem(path) as filesystem:
        if local_path.is_dir():
            _upload_directory(filesystem, local_path, path, is_owned or (lambda _: True))
        else:
            filesystem.put_file(str(local_path), str(path))


def get_generation(path: Path) -> int:
    """Return the generation of the object at `path`, or `ABSENT_GENERATION` if there is none."""
    try:
        return int(get_version(path))
    except FileNotFoundError:
        return ABSENT_GENERATION


def read_generation(path: Path, generation: int) -> bytes | None:
    """Return the content of one `generation` of the object at `path`, or None if that generation does not exist."""
    if generation == ABSENT_GENERATION:
        return None
    with _use_filesystem(path) as filesystem:
        try:
            return filesystem.cat_file(str(path), generation=str(generation))
        except FileNotFoundError:
            return None


def write_if_generation_matches(path: Path, content: bytes, generation: int) -> int | None:
    """Atomically write a small `content` to `path` if the object's current generation is `generation`.

    Returns:
        The new generation, or None if the precondition failed.
    """
    with _use_filesystem(path) as filesystem:
        from gcsfs.retry import GenerationMismatchError

        try:
            metadata = filesystem.pipe_file(str(path), content, if_generation_match=generation)
        except FileExistsError, GenerationMismatchError:  # HTTP 412, for generation 0 and for any other
            return None
    return int(metadata["generation"])


def delete_if_generation_matches(path: Path, generation: int) -> None:
    """Atomically delete the object at `path` if its current generation is `generation`."""
    bucket, _, object_name = str(path).removeprefix("gs://").partition("/")
    # `rm_file` accepts no precondition. gcsfs raises `FileExistsError` for HTTP 412.
    with _use_filesystem(path) as filesystem, contextlib.suppress(FileExistsError, FileNotFoundError):
        filesystem.call("DELETE", "b/{}/o/{}", bucket, object_name, ifGenerationMatch=str(generation))


@functools.cache
def _get_filesystem() -> Any:
    """Configure and return the gcsfs client. This must run before epath creates its own, which uses these settings."""
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
    os.environ.setdefault("EPATH_USE_TF", "false")
    try:
        import fsspec
        import gcsfs
    except ImportError:
        raise UserError("gs:// paths need gcsfs: run pip install -e '.[gcs]' in your clone of refseg-jax") from None
    logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)  # it logs the errors that it raises
    # A cached listing would hide later writes by other hosts and by TensorStore.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return gcsfs.GCSFileSystem(finalize_on_close=True)


@functools.cache
def _check_bucket_access(bucket: str) -> None:
    if not bucket:
        raise UserError("a gs:// path needs a bucket: write gs://BUCKET/DIRECTORY")
    filesystem = _get_filesystem()
    try:
        filesystem.call("GET", "b/{}/o", bucket, maxResults=1)
    except FileNotFoundError:
        raise UserError(f"gs://{bucket}: no such bucket") from None
    except Exception as error:  # gcsfs raises the types of aiohttp, requests and google-auth, besides its own
        raise _convert_error(f"gs://{bucket}", error) from None


@contextlib.contextmanager
def _use_filesystem(path: Path) -> Iterator[Any]:
    """Yield the gcsfs client, and convert its errors to ones that name `path`."""
    try:
        yield _get_filesystem()
    except Exception as error:
        if isinstance(error, FileNotFoundError) or getattr(error, "errno", None) == errno.ENOSPC:
            raise
        raise _convert_error(str(path), error) from None


def _convert_error(url: str, error: Exception) -> Exception:
    """Return a `UserError` if access was denied, and otherwise a `StorageUnavailableError`, which is retryable."""
    if getattr(error, "code", None) == 401 or str(error).startswith("Forbidden"):
        return UserError(
            f"{url}: access denied ({str(error).splitlines()[-1]}). Run `gcloud auth application-default login`, "
            "or give this machine's service account the role Storage Object User on the bucket"
        )
    return StorageUnavailableError(f"{url} cannot be reached: {error}")


def _upload_directory(filesystem: Any, local_directory: Path, directory: Path, is_owned: Callable[[str], bool]) -> None:
    """Readers accept a directory only if it has its manifest, so that is absent while old and new files are mixed."""
    local_hashes = {
        str(path.relative_to(local_directory)): _compute_md5(path)
        for path in local_directory.rglob("*")
        if path.is_file()
    }
    remote_hashes = {
        name: md5
        for name, md5 in _list_md5_hashes(filesystem, directory).items()
        if name == UPLOAD_MARKER or is_owned(name)
    }
    changed_names = {name for name in local_hashes | remote_hashes if local_hashes.get(name) != remote_hashes.get(name)}

    def apply_changes(names: set[str]) -> None:
        for name in sorted(names):
            if name in local_hashes:
                filesystem.put_file(str(local_directory / name), str(directory / name))
            else:
                filesystem.rm_file(str(directory / name))

    # One changed file, such as a run's new weights, is replaced atomically, so the directory stays valid throughout.
    if len(changed_names - _OPTIONAL_METADATA_NAMES) <= 1:
        apply_changes(changed_names - _OPTIONAL_METADATA_NAMES)
        apply_changes(changed_names & _OPTIONAL_METADATA_NAMES)
        return

    manifest_names = {name for name in local_hashes if "/" not in name and _is_manifest(local_directory / name)}
    deferred_names = manifest_names | _OPTIONAL_METADATA_NAMES
    for name in sorted(deferred_names & remote_hashes.keys()):
        filesystem.rm_file(str(directory / name))
    filesystem.pipe_file(str(directory / UPLOAD_MARKER), b"")
    apply_changes(changed_names - deferred_names - {UPLOAD_MARKER})
    # The marker is deleted before the manifest is written, because a directory that has it may be overwritten.
    filesystem.rm_file(str(directory / UPLOAD_MARKER))
    apply_changes(manifest_names)
    apply_changes(_OPTIONAL_METADATA_NAMES & local_hashes.keys())


def _list_md5_hashes(filesystem: Any, directory: Path) -> dict[str, str]:
    prefix = f"{directory}/".removeprefix("gs://")
    return {
        name.removeprefix(prefix): metadata.get("md5Hash", "unknown")
        for name, metadata in filesystem.find(f"{directory}/", detail=True).items()
        if name.startswith(prefix) and not name.endswith("/")
    }


def _compute_md5(path: Path) -> str:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
    return base64.b64encode(digest.digest()).decode()


def _is_manifest(path: Path) -> bool:
    with path.open("rb") as file:
        return path.name == "metrics.json" or (path.suffix == ".json" and b'"format": "refseg-' in file.read(32))
