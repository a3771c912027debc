"""The automatic split, which holds out a fraction of the images and keeps near-duplicates together."""

import numpy as np

from refseg_jax.data.near_duplicates import MIN_SCENE_IMAGES, Similarity, group_near_duplicates
from refseg_jax.runtime.counts import format_count

from ..issues import IssueLog
from .jobs import DEFAULT_VAL_FRACTION

SINGLE_SCENE = (
    "split by order: nearly all images are near-duplicates of each other, as those of a fixed camera or one video "
    "are, so val has the last ones and measures only this scene"
)
SINGLE_GROUP = (
    "no val split: all images are copies or near-duplicates of each other, so none can be held out. "
    "Add other images, or state the splits in the annotations"
)


def select_val_images(
    group_hashes: np.ndarray,
    thumbnails: np.ndarray | None,
    val_fraction: float,
    issues: IssueLog,
    has_targets: np.ndarray | None = None,
) -> np.ndarray:
    """Return bool [n]: whether each image is in `val`, which has `val_fraction` of the groups of near-duplicates.

    Args:
        group_hashes: uint64 [n], equal for images that are known to be copies. The lowest ones become `val`.
        thumbnails: uint8 [n, 16, 16, 3], or None to group by `group_hashes` alone.
        val_fraction: The fraction of groups to hold out. Each split has at least one, if there are two.
        issues: Receives the reason if near-duplicates prevent an ordinary split.
        has_targets: bool [n], whether each image has a target. Each split gets such an image, if two groups have one.
    """
    location = format_count(len(group_hashes), "image")
    if thumbnails is None:
        _, groups = np.unique(group_hashes, return_inverse=True)
    else:
        groups = group_near_duplicates(thumbnails, Similarity.FRAME, group_hashes)

    if thumbnails is not None and _has_dominant_group(groups, group_hashes, val_fraction):
        issues.add_issue(SINGLE_SCENE, location)
        groups = group_near_duplicates(thumbnails, Similarity.COPY, group_hashes)
        if _has_dominant_group(groups, group_hashes, val_fraction):
            groups = group_near_duplicates(thumbnails, None, group_hashes)
        # A contiguous range of frames has few neighbors in `train`, and training excludes those.
        _, first_indices, sizes = np.unique(groups, return_index=True, return_counts=True)
        group_order = np.lexsort((-first_indices, sizes > len(groups) / 2))
        val_count = int(sizes[group_order].cumsum().searchsorted(round(len(groups) * val_fraction), side="right"))
    else:
        group_order = _order_groups_by_hash(groups, group_hashes)
        val_count = round(len(group_order) * val_fraction)

    if len(group_order) == 1 and len(groups) > 1:
        issues.add_issue(SINGLE_GROUP, location)
    val_count = min(max(1, val_count), len(group_order) - 1)
    if has_targets is not None:
        group_order = _distribute_targets(group_order, np.isin(group_order, groups[has_targets]), val_count)
    return np.isin(groups, group_order[:val_count])


def _distribute_targets(group_order: np.ndarray, has_targets: np.ndarray, val_count: int) -> np.ndarray:
    """Return `group_order` [m] with one of the groups that `has_targets` [m] on each side of `val_count`.

    If only one group has targets, it is in `train`, which is the second side.
    """
    positions = np.flatnonzero(has_targets)
    ranks = np.arange(len(group_order))
    if len(positions) and positions[-1] < val_count:
        ranks[positions[-1]] = len(ranks)
    elif len(positions) > 1 and positions[0] >= val_count > 0:
        ranks[positions[0]] = -1
    return group_order[np.argsort(ranks)]


def _has_dominant_group(groups: np.ndarray, group_hashes: np.ndarray, val_fraction: float) -> bool:
    """Return whether one of `groups` is so large that the others cannot fill `val`. Known copies count once."""
    _, distinct_indices = np.unique(group_hashes, return_index=True)
    image_count, largest_size = len(distinct_indices), np.bincount(groups[distinct_indices]).max()
    min_val_count = max(1, round(image_count * min(val_fraction, DEFAULT_VAL_FRACTION)))
    return bool(largest_size >= MIN_SCENE_IMAGES and image_count - largest_size < min_val_count)


def _order_groups_by_hash(groups: np.ndarray, group_hashes: np.ndarray) -> np.ndarray:
    """Return the group indices by the hash of one member, so that a group's rank rarely changes as images are added.

    The member is chosen by the hash's low bits, because the minimum hash would put large groups first. A group that
    has most of the images is last.
    """
    member_order = np.argsort(group_hashes.byteswap())
    _, first_positions, sizes = np.unique(groups[member_order], return_index=True, return_counts=True)
    return np.lexsort((group_hashes[member_order[first_positions]], sizes > len(groups) / 2))
