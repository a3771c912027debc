"""Resolves the files, directories and glob patterns on a command line to image paths."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import UserError
from ..io.images import IMAGE_SUFFIXES
from .annotation_writers import MARKER_FILE
from .result import MASK_SUFFIX


def split_sources_and_expressions(first_source: str, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the image sources and the expressions among a command's positional arguments.

    A shell expands an unquoted `images/*` to many arguments, so the `arguments` after `first_source` may start with
    more sources. The expressions are those after the last path.
    """
    source_count = 0
    for index, argument in enumerate(arguments):
        if _looks_like_path(argument):
            source_count = index + 1
    if source_count == len(arguments):
        raise UserError(f"{arguments[-1]} is a file or directory: put an expression after the images")
    return [first_source, *arguments[:source_count]], list(arguments[source_count:])


def find_image_paths(sources: Sequence[str], output_directory: Path) -> list[Path]:
    """Return the image files that `sources` name, in order and without duplicates.

    Args:
        sources: Files, directories and glob patterns. The last two expand to their images that are not hidden.
        output_directory: The command's earlier output in this directory is excluded from those expansions.
    """
    output_directory = output_directory.resolve()
    image_paths = []
    for source in sources:
        path = Path(source).expanduser()
        if path.is_dir():
            matches = _select_input_images(list(path.iterdir()), output_directory)
            if not matches and len(sources) == 1:  # among several, it may be an unrelated directory that `*` matched
                raise UserError(f"found no images in {source}. For its subdirectories, give '{path / '**' / '*'}'")
        elif glob.has_magic(source) and not path.exists():
            candidates = [Path(match) for match in glob.iglob(str(path), recursive=True)]  # noqa: PTH207
            matches = _select_input_images(candidates, output_directory)
            matches = [match for match in matches if not _is_annotation_copy(match, output_directory)]
            if not matches:
                raise UserError(f"found no images in {source}")
        else:
            matches = [path]
        image_paths += matches
    if not image_paths:
        raise UserError(f"found no images in {sources[0]} or the directories after it")
    return list(dict.fromkeys(image_paths))


def _looks_like_path(argument: str) -> bool:
    """An image's name is a path even if it does not exist. A bare word is not, even if a directory has that name."""
    suffix = Path(argument).suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return True
    is_bare_word = not suffix and os.sep not in argument
    return not is_bare_word and os.path.exists(argument)  # noqa: PTH110 (accepts a name of any length)


def _select_input_images(paths: Sequence[Path], output_directory: Path) -> list[Path]:
    """Return the image files among `paths`, sorted, without hidden files and saved results."""
    return sorted(
        path
        for path in paths
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not path.name.startswith(".")
        and not path.is_dir()
        and not _is_saved_result(path, output_directory)
    )


def _is_saved_result(path: Path, output_directory: Path) -> bool:
    """Return whether `path` is one of the files that `Result.save_files` wrote in `output_directory`."""
    if path.parent.resolve() != output_directory:
        return False
    stem = path.name.partition(".")[0]
    return all((output_directory / f"{stem}{suffix}").exists() for suffix in (".json", MASK_SUFFIX))


def _is_annotation_copy(path: Path, output_directory: Path) -> bool:
    """Return whether `path` is inside a directory that an `AnnotationWriter` created in `output_directory`."""
    directory = path.parent.resolve()
    if output_directory not in directory.parents:
        return False
    subdirectory_name = directory.relative_to(output_directory).parts[0]
    return (output_directory / subdirectory_name / MARKER_FILE).exists()
