"""Finds the training split and the held-out split of the dataset that `refseg train` is given."""

import os
import shlex
from pathlib import Path
from typing import NamedTuple

from ..data.dataset import Dataset
from ..data.sources import SYNTHETIC_DATASETS, open_dataset, parse_dataset_name
from ..data.storage.schema import MANIFEST_NAME
from ..data.storage.stored_dataset import StoredDataset, list_split_files
from ..errors import UserError
from ..io.files import is_remote, parse_path
from ..runtime.multihost import log_on_primary

HELD_OUT_FRACTION = 0.2  # of the training images of a dataset without a validation split
MIN_RELIABLE_IMAGES = 20  # the scores of fewer held-out images get a warning
SNIFFED_BYTES = 4096  # LabelMe writes "shapes" near the start of a file
# The command of `refseg-prep` for a source that is or contains a file with this pattern. The first match is used.
_COMMANDS_BY_PATTERN = {"*.yaml": "yolo", "*.json": "coco", "*.txt": "yolo", "*.[ct]sv": "table", "*.jsonl": "table"}


class Splits(NamedTuple):
    """The data of a fine-tuning run."""

    train: Dataset
    held_out: Dataset


def open_training_split(name: str | os.PathLike) -> Dataset:
    """Return the split that `name` states as DIRECTORY:SPLIT, or else the split "train" of the directory `name`."""
    directory, _ = parse_dataset_name(name)
    path = parse_path(directory)
    if directory not in SYNTHETIC_DATASETS and path.exists() and not (path / MANIFEST_NAME).exists():
        command = _guess_preparation_command(path)
        raise UserError(
            f"{path} is not a prepared dataset. Run `refseg-prep {command} {shlex.quote(str(path))} data/mine`, and "
            "then `refseg train data/mine`. `refseg-prep --help` lists the annotation formats"
        )
    return open_dataset(name)


def _guess_preparation_command(path: Path) -> str:
    """Return the command of `refseg-prep` that probably reads the annotations at `path`, or "FORMAT"."""
    if is_remote(path):
        return "FORMAT"
    for pattern, command in _COMMANDS_BY_PATTERN.items():
        candidates = [path] if path.is_file() else [*path.glob(pattern), *path.glob(f"*/{pattern}")]
        if matches := [candidate for candidate in candidates if candidate.match(pattern) and candidate.is_file()]:
            with min(matches).open("rb") as file:
                return "labelme" if b'"shapes"' in file.read(SNIFFED_BYTES) else command
    return "FORMAT"


def choose_splits(train: Dataset, workdir: Path) -> Splits:
    """Return `train` and its dataset's validation split. Without one, return both splits of a copy in `workdir`.

    A test split is never used, because the held-out split selects the model.
    """
    if not isinstance(train, StoredDataset):
        splits = Splits(train, open_dataset(train.name.rpartition(":")[0], "val"))
    elif names := sorted(
        name for name in list_split_files(train.directory) if name.startswith("val") and name != train.split
    ):
        splits = Splits(train, StoredDataset(train.directory, names[0]))
    else:
        splits = _hold_out_images(train, workdir / f"dataset-{train.compute_fingerprint()}")
    if not splits.held_out.target_counts.any():
        raise UserError(f"{splits.held_out.name} has no expression with a target, so it cannot compare two models")
    if splits.held_out.record_count < MIN_RELIABLE_IMAGES:
        log_on_primary(
            f"warning: the scores of {splits.held_out.name} are noisy, because its image count is only "
            f"{splits.held_out.record_count}. Label more images, or raise --val-fraction of `refseg-prep`"
        )
    return splits


def _hold_out_images(dataset: StoredDataset, directory: Path) -> Splits:
    """Return the splits of the copy of `dataset` in `directory`, after writing it if it does not exist."""
    from ..data_prep.holdout import copy_with_val_split

    error = UserError(
        f"{dataset.name} has no validation split, and fewer than 2 distinct images, so none can be held out"
    )
    if dataset.record_count < 2:
        raise error
    if not (directory / MANIFEST_NAME).exists():
        copy_with_val_split(dataset, directory, HELD_OUT_FRACTION)
    if "val" not in list_split_files(directory):
        raise error
    splits = Splits(StoredDataset(directory, "train"), StoredDataset(directory, "val"))
    log_on_primary(
        f"{dataset.directory} has no validation split, so {splits.held_out.record_count:,} of its "
        f"{dataset.record_count:,} training images are held out, in the copy {directory}"
    )
    return splits
