"""The metadata of a YOLO dataset: its data.yaml, its class names and its split lists."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from refseg_jax.errors import UserError, add_error_context
from refseg_jax.io.nesting import check_nesting

from ..annotations.texts import parse_text
from ..issues import IssueLog
from .paths import canonicalize_path, find_image_by_stem, find_path, read_text_file, strip_parent_references
from .split_names import infer_split

CLASS_FILE_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")


def read_config(source: Path) -> tuple[Path, dict[str, Any]]:
    """Return the dataset's root and the content of its data.yaml, if any. `source` is that file or a directory."""
    if source.is_file():
        config_path, config = source, _read_yaml(source)
        if not isinstance(config, dict):
            raise UserError(f"{source} is not a data.yaml: give that file, or the dataset's directory")
    else:
        configs = _find_configs(source)
        if not configs:
            return source, {}
        if len(configs) > 1:
            raise UserError(f"{source} has {' and '.join(path.name for path in configs)}: give one as the source")
        [(config_path, config)] = configs.items()

    root = source if source.is_dir() else source.parent
    stated_root = config_path.parent / str(config.get("path", ""))
    root_has_labels = any(root.glob("labels")) or any(root.glob("*/labels")) or root != config_path.parent
    is_below_root = root.resolve() in stated_root.resolve().parents
    if stated_root.is_dir() and (is_below_root or not root_has_labels):
        return stated_root, config
    return root, config


def read_class_names(config: dict[str, Any], label_directory: Path, root: Path) -> dict[str, str]:
    """Return the class names by index, from `config` or else the nearest file from `label_directory` to `root`/.."""
    names = config.get("names")
    if not isinstance(names, list | dict):
        names = _read_class_file(_find_class_file(label_directory, root))
    items = names.items() if isinstance(names, dict) else enumerate(names)
    with add_error_context("the class names"):
        return {str(index): parse_text(name) for index, name in items}


def read_split_assignments(
    references: dict[str, Any], roots: list[Path], image_directories: list[Path], issues: IssueLog
) -> dict[Path, str]:
    """Return the split of each directory or image that is assigned to one, by canonical path.

    Args:
        references: For each key that names a split, one or more paths of directories or of lists of images.
        roots: The directories that those paths may be relative to.
        image_directories: The directories that contain the dataset's images.
        issues: The log for listed images that are missing.
    """
    members: dict[str, set[Path]] = {"train": set(), "test": set(), "val": set()}  # a later split takes precedence
    for key, value in references.items():
        split = infer_split([key])
        if not split:
            continue
        for path in _resolve_references(value, roots):
            if path and path.is_dir():
                members[split].add(canonicalize_path(path))
            elif path:
                members[split].update(_read_image_list(path, split, roots, image_directories, issues))

    assignments: dict[Path, str] = {}
    for split, paths in members.items():
        if split == "train" or paths != members["train"]:  # small samples repeat train as val, which is no split
            assignments |= dict.fromkeys(paths, split)
    return assignments


def lists_training_images(config: dict[str, Any], roots: list[Path]) -> bool:
    """Return whether `config` has `train` paths, all of which exist below `roots`."""
    paths = _resolve_references(config.get("train"), roots)
    return bool(paths) and all(paths)


def _resolve_references(value: Any, roots: list[Path]) -> list[Path | None]:
    """Return the local path, or None, for each of the one or more paths in `value`."""
    # Roboflow writes ../train/images for a directory next to the file, and lists splits that do not exist.
    references = filter(None, value if isinstance(value, list) else [value])
    return [find_path(strip_parent_references(str(reference)), roots) for reference in references]


def _find_configs(directory: Path) -> dict[Path, dict[str, Any]]:
    directories = [directory, directory / ".."] if directory.resolve().name.lower() == "labels" else [directory]
    configs = {}
    for path in sorted(path for parent in directories for path in parent.glob("[!.]*.[yY]*[mM][lL]")):
        content = _read_yaml(path)
        if isinstance(content, dict) and "names" in content:
            configs[path] = content
    return configs


def _read_yaml(path: Path) -> Any:
    text = read_text_file(path)
    try:
        with add_error_context(path):
            content = yaml.load(text, yaml.BaseLoader)  # all scalars stay strings, so that `no` is a class name
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    check_nesting(content, path, len(text))
    return content


def _find_class_file(label_directory: Path, root: Path) -> Path:
    ancestors = [root / parent for parent in label_directory.relative_to(root).parents]
    for directory in [label_directory, *ancestors, root / ".."]:
        for name in CLASS_FILE_NAMES:
            if (directory / name).is_file():
                return directory / name
    raise UserError(f"the classes of {label_directory} have no names: add a data.yaml with `names`, or a classes.txt")


def _read_class_file(path: Path) -> list[str]:
    """Return the name on each line, without its index if every line has the form "0 cup" or "0: cup"."""
    lines = read_text_file(path).strip().splitlines()
    matches = [re.fullmatch(rf"{index}\s*[\s:,]\s*(.+)", line) for index, line in enumerate(lines)]
    return [match[1] for match in matches if match] if all(matches) else lines


def _read_image_list(
    path: Path, split: str, roots: list[Path], image_directories: list[Path], issues: IssueLog
) -> Iterator[Path]:
    """Yield each listed image, by its path or else by its name or stem. The split's own directories have priority."""
    directories = sorted(image_directories, key=lambda directory: infer_split(directory.parts[-2:]) != split)
    for line in read_text_file(path).splitlines():
        relative_path = strip_parent_references(line)
        if not relative_path:
            continue
        name = relative_path.rpartition("/")[2]
        with issues.skip_invalid():
            image_path = (
                find_path(relative_path, [path.parent, *roots])
                or find_path(name, directories)
                or find_image_by_stem(name, directories)
            )
            if image_path:
                yield canonicalize_path(image_path)
            elif split != "train":  # the image may exist under another name, and would leak into training
                raise UserError(f"{path} lists {relative_path}, which is not among the images")
