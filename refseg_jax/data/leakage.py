"""Finding the images that datasets and models share, so that no image is used for both training and evaluation."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from . import near_duplicates
from .dataset import Dataset
from .storage.schema import compute_short_hash
from .storage.stored_dataset import StoredDataset, list_split_files

# A model's training images are stored as a sorted array of hashes. This hash means that some were not recorded.
UNRECORDED_IMAGES = np.zeros(1, np.uint64)

_NO_HASHES = np.zeros(0, np.uint64)


def get_image_hashes(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return record indices [n] and hashes [n] that identify the images by source id, by content and by alias."""
    record_indices = np.arange(dataset.record_count)
    if not isinstance(dataset, StoredDataset):  # synthetic splits share no image, so the name identifies them all
        return record_indices, np.full(dataset.record_count, compute_short_hash(dataset.name.encode()), np.uint64)
    rows = dataset.table[dataset.record_offsets[:-1]]
    return (
        np.concatenate([record_indices, record_indices, dataset.aliases["record"]]),
        np.concatenate([rows["source_hash"], rows["content_hash"], dataset.aliases["hash"]]),
    )


def match_image_hashes(dataset: Dataset, known_hashes: np.ndarray) -> np.ndarray:
    """Return bool [records]: whether each image of `dataset` has one of `known_hashes`."""
    record_indices, hashes = get_image_hashes(dataset)
    return np.bincount(record_indices[np.isin(hashes, known_hashes)], minlength=dataset.record_count) > 0


def collect_image_hashes(datasets: Sequence[Dataset], record_masks: Sequence[np.ndarray]) -> np.ndarray:
    """Return the sorted unique hashes of the images selected by `record_masks`, bool [records] for each dataset."""
    selected_hashes = [_NO_HASHES]
    for dataset, record_mask in zip(datasets, record_masks, strict=True):
        record_indices, hashes = get_image_hashes(dataset)
        selected_hashes.append(hashes[record_mask[record_indices]])
        if (thumbnails := _read_thumbnails(dataset)) is not None:
            selected_hashes.append(near_duplicates.hash_distinctive_images(thumbnails[record_mask]))
    return np.unique(np.concatenate(selected_hashes))


def count_trained_images(dataset: Dataset, trained_on: np.ndarray) -> int | str:
    """Return how many images of `dataset` are among a model's `trained_on` hashes, or are copies of those.

    The result is "unknown" if none matches but some of the model's training images were not recorded.
    """
    is_trained = match_image_hashes(dataset, trained_on)
    if (thumbnails := _read_thumbnails(dataset)) is not None:
        is_trained |= near_duplicates.match_perceptual_hashes(thumbnails, trained_on)
    image_count = int(is_trained.sum())
    if not image_count and UNRECORDED_IMAGES[0] in trained_on:
        return "unknown"
    return image_count


def shares_images_by_design(dataset: Dataset) -> bool:
    """Return whether the splits of `dataset` partition objects instead of images, as RefCOCOg's Google splits do."""
    return isinstance(dataset, StoredDataset) and dataset.manifest["splits_share_images"]


def find_trainable_records(
    training: Sequence[Dataset], evaluation: Sequence[Dataset], log: Callable[[str], None] = print
) -> list[np.ndarray]:
    """Return bool [records] for each `training` dataset, which is False where the image is in a held-out split.

    All splits in the directories of `training` and `evaluation` count. A validation or test split is held out unless
    it is used only for training. A training split is held out if it is used only for evaluation.
    Near-duplicates of held-out images are excluded too, except from a published dataset, whose counts are official.
    If they are nearly all of a dataset, they are kept, and `log` receives a message that says so.
    """
    held_out_splits = _open_held_out_splits(training, evaluation)
    record_masks = []
    for dataset in training:
        exempt_directory = get_dataset_key(dataset)[0] if shares_images_by_design(dataset) else None
        excluded_splits = [split for split in held_out_splits if split.directory != exempt_directory]
        excluded_hashes = [get_image_hashes(split)[1] for split in excluded_splits]
        is_excluded = match_image_hashes(dataset, np.concatenate([UNRECORDED_IMAGES, *excluded_hashes]))
        is_near_duplicate, is_fixed_camera = _match_near_duplicates(dataset, excluded_splits)
        if is_fixed_camera:
            log(
                f"{dataset.name}: keeping near-duplicates of held-out images in training, because nearly all of its "
                "images are such, as with a fixed camera. Held-out scores may overestimate accuracy on other scenes"
            )
        record_masks.append(~(is_excluded | is_near_duplicate))
    return record_masks


def _read_thumbnails(dataset: Dataset) -> np.ndarray | None:
    return dataset.read_thumbnails() if isinstance(dataset, StoredDataset) else None


def _match_near_duplicates(dataset: Dataset, held_out_splits: Sequence[StoredDataset]) -> tuple[np.ndarray, bool]:
    """Return the result of `near_duplicates.match_held_out_images` for `dataset` and `held_out_splits`."""
    thumbnails = None if dataset.source_name else _read_thumbnails(dataset)
    if thumbnails is not None:
        held_out_thumbnails = [array for array in map(_read_thumbnails, held_out_splits) if array is not None]
        if held_out_thumbnails:
            return near_duplicates.match_held_out_images(thumbnails, np.concatenate(held_out_thumbnails))
    return np.zeros(dataset.record_count, bool), False


def _open_held_out_splits(training: Sequence[Dataset], evaluation: Sequence[Dataset]) -> list[StoredDataset]:
    """Return the held-out splits, whose directories are resolved."""
    training_keys = {get_dataset_key(dataset) for dataset in training}
    evaluation_keys = {get_dataset_key(dataset) for dataset in evaluation}
    directories = {directory for directory, _ in training_keys | evaluation_keys if directory is not None}
    held_out_splits = []
    for directory in sorted(directories, key=str):
        for split in list_split_files(directory):
            is_trained, is_evaluated = (directory, split) in training_keys, (directory, split) in evaluation_keys
            if split.startswith("train"):
                is_held_out = is_evaluated and not is_trained
            else:
                is_held_out = is_evaluated or not is_trained
            if is_held_out:
                held_out_splits.append(StoredDataset(directory, split))
    return held_out_splits


def get_dataset_key(dataset: Dataset) -> tuple[Path | None, str]:
    """Return a key that is equal for two instances of one split, however the path of its directory was written."""
    if isinstance(dataset, StoredDataset):
        return dataset.directory.resolve(), dataset.split
    return None, dataset.name
