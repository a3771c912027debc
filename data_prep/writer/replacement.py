"""Replacing a dataset, without deleting a user's files and without a moment at which a remote one does not open."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from refseg_jax.data.storage import schema
from refseg_jax.errors import UserError, wrap_corruption_errors
from refseg_jax.io import files
from refseg_jax.io.manifests import is_manifest, read_manifest, write_manifest

PAGE_FILE_NAME = "show.html"
_PAGE_SIGNATURES = b"<!doctype html>", b"Expressions per image*"

# The relative paths of the files that `refseg-prep` writes for the given splits, and of its temporary files.
_FILE_PATTERN = r"""
    refseg\.json | dataset_info\.json | features\.json | summary\.txt
    | refseg-({splits})\.array_record-\d+-of-\d+
    | tables/({splits})\.(npy|txt|(aliases|sizes|targets|thumbnails)\.npy)
    | boxes/({splits})/(source\.json|keys\.npy|values\.npy)
    | boxes/\.({splits})-[^/]+/\d+\.npy | boxes/\.lock
    | masks/({splits})/(source\.json|table\.npy|objects\.array_record)
    | masks/\.({splits})-[^/]+/\d+\.json | masks/\.lock
    | (.*/)?(\.unfinished(-[0-9a-f]+-\d+(\.lock|/.*))?|\.DS_Store)
    | \.replacement-[01]/.*
"""


def is_dataset_page(path: Path) -> bool:
    """Return whether `refseg-prep show` wrote the file at `path`."""
    content = path.read_bytes()
    return all(signature in content for signature in _PAGE_SIGNATURES)


def check_output_directory(directory: Path, overwrite: bool) -> None:
    """Raise `UserError` unless `directory` is missing, empty or, with `overwrite`, contains only a dataset."""
    if not directory.exists():
        return
    has_manifest = is_manifest(directory / schema.MANIFEST_NAME, "dataset")
    if not has_manifest and files.is_missing_or_empty(directory):
        return
    is_owned = _make_ownership_test(directory)
    user_file_name = next((name for name in files.list_files(directory) if not is_owned(name)), None)
    if not has_manifest:
        if _lacks_only_manifest(directory) and not user_file_name:
            return
        raise UserError(f"{directory} already exists, and is not a dataset: choose another directory")
    if not overwrite:
        raise UserError(f"{directory} already exists: choose another directory, or replace it with --overwrite")
    if user_file_name:
        raise UserError(f"{directory} also contains {user_file_name}, which is not part of the dataset: move it first")


@contextlib.contextmanager
def replace_dataset(directory: Path) -> Iterator[Path]:
    """Yield a local temporary path for a dataset, which replaces the one in `directory` if the block succeeds."""
    is_owned = _make_ownership_test(directory)
    if files.is_remote(directory) and is_manifest(directory / schema.MANIFEST_NAME, "dataset"):
        with files.reserve_staging_path(directory) as local_directory:
            yield local_directory
            _replace_remote_dataset(local_directory, directory, is_owned)
    else:
        destination = directory if files.is_remote(directory) else directory.resolve()
        with files.write_atomically(destination, is_owned=is_owned) as local_directory:
            yield local_directory


def _lacks_only_manifest(directory: Path) -> bool:
    """Return whether `directory` may be an upload that was interrupted before its last file."""
    return files.is_remote(directory) and (directory / "tables").is_dir() and (directory / "features.json").exists()


def _make_ownership_test(directory: Path) -> Callable[[str], bool]:
    """Return a function that tests whether `refseg-prep` wrote the file with a given relative path in `directory`."""
    split_pattern = schema.SPLIT_NAME_PATTERN.pattern  # an interrupted upload does not state its splits
    if is_manifest(directory / schema.MANIFEST_NAME, "dataset"):
        split_pattern = "|".join(map(re.escape, _list_stored_splits(directory)))
    pattern = re.compile(_FILE_PATTERN.format(splits=split_pattern), re.VERBOSE)
    return lambda name: is_dataset_page(directory / name) if name == PAGE_FILE_NAME else bool(pattern.fullmatch(name))


def _list_stored_splits(directory: Path) -> list[str]:
    """Return the splits of the dataset in `directory`, and those whose files an interrupted replacement left."""
    manifest_path = directory / schema.MANIFEST_NAME
    manifest = files.read_json(manifest_path)
    with wrap_corruption_errors(manifest_path):
        return sorted({*manifest["splits"], *manifest.get("replaced_splits", ())})


def _replace_remote_dataset(local_directory: Path, directory: Path, is_owned: Callable[[str], bool]) -> None:
    """Upload the dataset in `local_directory` over the one in `directory`.

    A bucket replaces only single objects atomically, and TFDS fixes the shards' names. So the dataset is first
    uploaded to a subdirectory, to which the manifest redirects readers while the files next to it are replaced.
    """
    gcs = files.import_gcs()
    manifest_path = directory / schema.MANIFEST_NAME
    active_name = files.read_json(manifest_path).get("content_directory")
    staging_name = next(name for name in schema.REPLACEMENT_DIRECTORY_NAMES if name != active_name)
    manifest = read_manifest(local_directory / schema.MANIFEST_NAME, "dataset")
    new_names = set(files.list_files(local_directory)) - {schema.MANIFEST_NAME}
    old_names = set(filter(is_owned, files.list_files(directory))) - {schema.MANIFEST_NAME}
    old_names = {name for name in old_names if not name.startswith(schema.REPLACEMENT_DIRECTORY_NAMES)}

    staging_directory = directory / staging_name
    gcs.synchronize_files(local_directory, staging_directory, new_names | set(files.list_files(staging_directory)))
    redirection = {"content_directory": staging_name, "replaced_splits": _list_stored_splits(directory)}
    write_manifest(manifest_path, "dataset", manifest | redirection)
    gcs.synchronize_files(local_directory, directory, new_names | old_names)
    write_manifest(manifest_path, "dataset", manifest)
    staged_names = [name for name in files.list_files(directory) if name.startswith(schema.REPLACEMENT_DIRECTORY_NAMES)]
    gcs.synchronize_files(local_directory, directory, staged_names)  # deletes them
