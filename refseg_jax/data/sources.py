"""Opening datasets by name."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import UserError
from ..io.files import parse_path
from .dataset import Dataset
from .leakage import get_dataset_key
from .storage.schema import MANIFEST_NAME
from .storage.stored_dataset import StoredDataset
from .synthetic.general_scenes import GeneralScenes
from .synthetic.hard_scenes import HardScenes
from .synthetic.scenes import Scenes

SYNTHETIC_DATASETS = {dataset_type.base_name: dataset_type for dataset_type in (Scenes, HardScenes, GeneralScenes)}
_NAME_PATTERN = re.compile(r"(.+):([^:/,]+)", re.DOTALL)  # DIRECTORY:SPLIT


def open_dataset(directory: str | os.PathLike, split: str | None = None) -> Dataset:
    """Return one split of a dataset as a sequence of examples.

    Args:
        directory: A local or `gs://` directory that `refseg-prep` wrote, or the name of a built-in synthetic
            dataset: "scenes", "hard_scenes" or "general_scenes". It may end in ":SPLIT", as in the commands.
        split: The name of the split. The default is the one that `directory` states, or else "train".
    """
    directory, stated_split = parse_dataset_name(directory)
    if split and stated_split and split != stated_split:
        raise UserError(f"{directory}:{stated_split} states a split, which conflicts with split={split!r}")
    return _open_split(directory, split or stated_split or "train")


def parse_dataset_name(name: str | os.PathLike) -> tuple[str | os.PathLike, str | None]:
    """Return the directory and the split of "DIRECTORY:SPLIT", or `name` and None if all of it is a directory."""
    match = _NAME_PATTERN.fullmatch(os.fspath(name))
    return (match[1], match[2]) if match and not _is_dataset(match[0]) else (name, None)


def _is_dataset(directory: str) -> bool:
    return directory in SYNTHETIC_DATASETS or (parse_path(directory) / MANIFEST_NAME).exists()


def _open_split(directory: str | os.PathLike, split: str) -> Dataset:
    if not isinstance(directory, str) or directory not in SYNTHETIC_DATASETS:
        return StoredDataset(parse_path(directory), split)
    if Path(directory, MANIFEST_NAME).exists():
        raise UserError(
            f"`{directory}` names both the built-in scenes and a local dataset: write ./{directory} for the local one"
        )
    return SYNTHETIC_DATASETS[directory](split)


def open_datasets(names: str, key: str) -> list[Dataset]:
    """Return the distinct datasets in `names`, "DIRECTORY:SPLIT,...", which is the value of the config's `key`."""
    datasets: dict[object, Dataset] = {}
    for name in _split_names(names):
        match = _NAME_PATTERN.fullmatch(name)
        if not match:
            raise UserError(f"{key}: {name!r} is not DIRECTORY:SPLIT")
        dataset = _open_split(match[1], match[2])
        datasets.setdefault(get_dataset_key(dataset), dataset)
    return list(datasets.values())


def _split_names(names: str) -> Iterator[str]:
    """Yield the entries of the comma-separated `names`. A comma within a dataset's directory is no separator."""
    parts = names.split(",")
    while parts:
        part_count = _count_name_parts(parts)
        if name := ",".join(parts[:part_count]).strip():
            yield name
        parts = parts[part_count:]


def _count_name_parts(parts: list[str]) -> int:
    """Return how many of the first `parts` form the name of an existing dataset, or else the one to report."""
    if len(parts) == 1 or not parts[0].strip():
        return 1
    matches = {count: _NAME_PATTERN.fullmatch(",".join(parts[:count]).strip()) for count in range(1, len(parts) + 1)}
    directories = {count: match[1] for count, match in matches.items() if match}
    for count, directory in directories.items():
        if _is_dataset(directory):
            return count
    return 1 if _is_dataset(parts[0].strip()) else min(directories, default=1)
