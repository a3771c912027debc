"""Lookup and reading of users' files. Their annotations may contain paths from another machine."""

import functools
import json
import os
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

from refseg_jax.errors import UserError
from refseg_jax.io.file_names import normalize_name
from refseg_jax.io.images import IMAGE_SUFFIXES


class ImagePathResolver:
    """Resolves the image paths of one annotation file to local files.

    Args:
        default_directories: The directories to search, in order.
        user_directories: Directories that the user specified. If there are any, only they are searched.
        option: How a user specifies the directory, for the error message.
    """

    def __init__(
        self, default_directories: Sequence[Path], user_directories: Sequence[Path] = (), option: str = "--images"
    ) -> None:
        self._directories = list(user_directories or default_directories)
        self._is_user_specified = bool(user_directories)
        self._option = option
        self._first_names: dict[Path, list[str]] = {}  # the path components that first resolved to each file
        self.existing_directories = [directory for directory in self._directories if directory.is_dir()]

    def resolve_path(self, name: str) -> Path:
        """Return the file for the path `name`. Raise `UserError` if there is none, or if it is another path's file."""
        if not self._is_user_specified and name.startswith("/") and Path(name).is_file():
            return Path(name)
        relative_name = strip_parent_references(name)
        path = find_path(relative_name if self._is_user_specified else name, self.existing_directories)
        if not path or not path.is_file():
            hint = "" if self._is_user_specified else f"; if it is elsewhere, give its directory with {self._option}"
            raise UserError(f"{name or 'an empty file name'} is not in {self._directories[0]}{hint}")
        parts = normalize_name(relative_name).split("/")
        first_parts = self._first_names.setdefault(path, parts)
        common_length = min(len(parts), len(first_parts))
        if parts[-common_length:] != first_parts[-common_length:]:
            raise UserError(f"{name} and {'/'.join(first_parts)} both resolve to {path}: restore their directories")
        return path


def read_text_file(path: Path) -> str:
    """Return the content of the UTF-8, UTF-16 or UTF-32 file at `path`."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text: save it as UTF-8 (in Excel, as "CSV UTF-8")') from None


def list_files(source: Path, suffix: str) -> list[Path]:
    """Return the sorted, non-hidden files with `suffix` at any depth below `source`, or `[source]` if it is a file."""
    if source.is_file():
        return [source]
    if not source.is_dir():
        raise UserError(f"{source} does not exist")
    paths = []
    visited = set()  # symbolic links can form cycles
    for directory, subdirectories, file_names in os.walk(source, followlinks=True):
        visited.add(os.path.realpath(directory))
        visible = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
        subdirectories[:] = [name for name in visible if os.path.realpath(Path(directory, name)) not in visited]
        for name in file_names:
            if name.lower().endswith(suffix) and not name.startswith("."):
                paths.append(Path(directory, name))
    return sorted(paths)


def split_path(name: str) -> list[str]:
    """Return the components of `name`, which is a POSIX path, a Windows path or a Label Studio URL."""
    if "?d=" in name or "://" in name:
        name = urllib.parse.unquote(name)
    return [part for part in re.split(r"[/\\]|\?d=", name.strip().strip('"')) if part not in ("", ".")]


def strip_parent_references(name: str) -> str:
    """Return the path `name` as a relative POSIX path without ".." components."""
    return "/".join(part for part in split_path(name) if part != "..")


def canonicalize_path(path: Path) -> Path:
    """Return `path` with its directories resolved. A symbolic link to a file keeps its own name."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def find_path(name: str, directories: Sequence[Path]) -> Path | None:
    """Return the file or directory in `directories` that matches the longest suffix of `name`, ignoring case."""
    parts = split_path(name)
    for start in range(len(parts)):
        candidates = [_join_ignoring_case(directory, parts[start:-1]) for directory in directories]
        parents = [parent for parent in candidates if parent]
        for parent in parents:
            if path := _join_ignoring_case(parent, parts[-1:]):
                return path
        if parents and parts[start] != "..":  # its directory exists, so the same name elsewhere is a different file
            return None
    return None


def find_image_by_stem(stem: str, directories: Sequence[Path]) -> Path | None:
    """Return the image file called `stem`, with any image suffix, in the first of `directories` that has one."""
    for directory in directories:
        listing = _list_directory(directory)
        names = [name for suffix in IMAGE_SUFFIXES for name in listing.get(normalize_name(stem + suffix), [])]
        names = [name for name in names if name.startswith(stem)] or names  # an exact match has priority
        if len(names) > 1:
            raise UserError(f"{directory} has both {names[0]} and {names[1]}, and the annotations could mean either")
        if names:
            return directory / names[0]
    return None


def _join_ignoring_case(path: Path, parts: Sequence[str]) -> Path | None:
    """Return the existing path that `parts` lead to from `path`, or None if there is no unique one."""
    for part in parts:
        names = [part] if os.path.lexists(path / part) else _list_directory(path).get(normalize_name(part), [])
        if len(names) != 1:
            return None
        path /= names[0]
    return path


def _list_directory(directory: Path) -> dict[str, list[str]]:
    """Return the names in `directory`, grouped by their normalized form."""
    return _list_directory_cached(directory, directory.stat().st_mtime_ns) if directory.is_dir() else {}


@functools.lru_cache(64)
def _list_directory_cached(directory: Path, _modification_time: int) -> dict[str, list[str]]:
    listing: dict[str, list[str]] = {}
    for name in sorted(path.name for path in directory.iterdir()):
        listing.setdefault(normalize_name(name), []).append(name)
    return listing
