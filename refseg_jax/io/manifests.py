"""Manifests: the JSON file that states the kind, format version and checksums of a stored directory."""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import UserError
from .files import get_local_copy, import_gcs, is_remote, read_json, write_json

# The current version of each kind of directory.
FORMAT_VERSIONS = {"dataset": 2, "boxes": 1, "masks": 1, "model": 1, "run": 1, "export": 1, "network": 1}
_CHUNK_BYTES = 2**20


def write_manifest(path: Path, kind: str, content: dict[str, Any]) -> None:
    """Write `content` to `path`, together with the format name and the current format version of `kind`."""
    write_json(path, {"format": f"refseg-{kind}", "version": FORMAT_VERSIONS[kind], **content})


def is_manifest(path: Path, kind: str) -> bool:
    """Return whether `path` is the manifest of a directory of this `kind`."""
    content = read_json(path) if path.is_file() else None
    return isinstance(content, dict) and content.get("format") == f"refseg-{kind}"


def read_manifest(path: Path, kind: str) -> dict[str, Any]:
    """Return the content that was given to `write_manifest`, after checking the `kind` and version of `path`."""
    if not is_manifest(path, kind):
        if is_remote(path) and (path.parent / import_gcs().UPLOAD_MARKER).exists():
            raise UserError(f"{path.parent} is incomplete: its upload is in progress, or was interrupted")
        if kind == "model" and is_manifest(path, "export"):
            raise UserError(
                f"{path.parent} is an export, which cannot be trained, converted or exported, and runs only from a "
                "local or gs:// directory: use the model that it was exported from"
            )
        raise UserError(f"{path.parent} is not a {kind} directory: it has no {path.name} of format refseg-{kind}")
    content = read_json(path)
    del content["format"]
    version = content.pop("version", None)
    if not isinstance(version, int) or version < 1:
        raise UserError(f"{path} is corrupt: it has no valid format version")
    if version > FORMAT_VERSIONS[kind]:
        raise UserError(f"{path} has format version {version}, which is newer than this release: upgrade refseg-jax")
    return content


def compute_checksums(directory: Path, paths: Iterable[Path]) -> dict[str, int]:
    """Return the CRC-32 of each of `paths` by its name relative to `directory`, for formats that have no checksum."""
    return {path.relative_to(directory).as_posix(): _compute_crc32(path) for path in paths}


def get_verified_copy(directory: Path, name: str, manifest: dict[str, Any]) -> Path:
    """Return a local copy of the file `name` in `directory`, verified if `manifest` has a checksum for it."""
    local_path = get_local_copy(directory / name)
    expected_checksum = manifest.get("checksums", {}).get(name)
    if expected_checksum is not None and _compute_crc32(local_path) != expected_checksum:
        raise UserError(f"{directory / name} is corrupt: its checksum differs from the manifest's")
    return local_path


def _compute_crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
