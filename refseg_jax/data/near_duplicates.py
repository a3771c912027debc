"""Finding re-encoded, resized, flipped and rotated copies of images, and neighboring frames of a video.

A k-d tree of perceptual descriptors proposes a bounded number of candidates for each image, so the time is near-linear
even if all images are similar. The thumbnails of each candidate pair are then compared pixel by pixel, which tells
apart images that share a background but not their objects. All `thumbnails` are uint8 [n, 16, 16, 3].
"""

import enum
from collections.abc import Iterator

import numpy as np

from .thumbnail_comparison import are_copies, are_neighboring_frames
from .thumbnails import (
    ORIENTATION_COUNT,
    apply_orientation,
    compute_descriptors,
    compute_hash_variants,
    compute_luma,
    compute_perceptual_hashes,
    measure_detail,
)

MIN_SCENE_IMAGES = 8  # a smaller group of near-duplicates is never taken for the images of a fixed camera

_MIN_SCENE_FRACTION = 0.85  # the fraction of the training images that a fixed camera must account for
_CANDIDATE_COUNT, _REORIENTED_CANDIDATE_COUNT = 8, 3  # per image and orientation
_MAX_DESCRIPTOR_DISTANCE = 0.55
_AMBIGUOUS_DESCRIPTOR_DISTANCE = 0.3  # images within it may have the same hash
_SEARCH_APPROXIMATION = 3.0  # SciPy's `eps`, without which a search in 24 dimensions visits most of the tree
_CHUNK_PAIRS = 1024

# Simple images resemble each other by chance, so less is concluded from their resemblance.
_MIN_CONTRAST = 2.0  # the standard deviation in gray levels, below which an image matches nothing
_MIN_DETAIL_FOR_ORIENTATIONS = 0.3  # see `measure_detail`


class Similarity(enum.Enum):
    """A criterion for two images."""

    COPY = enum.auto()  # the same image, encoded, resized or oriented differently
    FRAME = enum.auto()  # also after a small motion, or a change of exposure or to grayscale


def group_near_duplicates(thumbnails: np.ndarray, similarity: Similarity | None, keys: np.ndarray) -> np.ndarray:
    """Return each image's group index [n]. A group joins images with `similarity`, if any, or equal `keys` [n]."""
    from scipy.sparse import coo_array, csgraph

    _, first_indices, key_indices = np.unique(keys, return_index=True, return_inverse=True)
    edges = [np.stack([np.arange(len(keys)), first_indices[key_indices]])]
    if similarity:
        for orientation, pairs in _find_candidates(thumbnails, thumbnails):
            edges.append(pairs[:, _verify_pairs(thumbnails, thumbnails, pairs, orientation, similarity)])
    rows, columns = np.concatenate(edges, axis=1)
    graph = coo_array((np.ones(len(rows), bool), (rows, columns)), shape=(len(keys), len(keys)))
    return csgraph.connected_components(graph, directed=False)[1]


def match_held_out_images(thumbnails: np.ndarray, held_out_thumbnails: np.ndarray) -> tuple[np.ndarray, bool]:
    """Find the training images, given as `thumbnails`, that are near-duplicates of `held_out_thumbnails`.

    All images of a fixed camera may resemble each other, and excluding those would leave nothing to train on. In that
    case, only copies match, or no image if even those are too many.

    Returns:
        Whether each image matches, as bool [n], and whether the criterion was changed for a fixed camera.
    """
    for similarity in (Similarity.FRAME, Similarity.COPY):
        is_matched = np.zeros(len(thumbnails), bool)
        for orientation, pairs in _find_candidates(thumbnails, held_out_thumbnails):
            is_matched[pairs[0, _verify_pairs(thumbnails, held_out_thumbnails, pairs, orientation, similarity)]] = True
        if not _is_fixed_camera(thumbnails, is_matched, similarity):
            return is_matched, similarity is Similarity.COPY
    return np.zeros(len(thumbnails), bool), True


def _is_fixed_camera(thumbnails: np.ndarray, is_matched: np.ndarray, similarity: Similarity) -> bool:
    """Return whether most images are matched, and nearly all are in a few large groups with the matched ones."""
    if is_matched.mean() <= 0.5:
        return False
    groups = group_near_duplicates(thumbnails, similarity, np.arange(len(thumbnails)))
    matched_groups = np.unique(groups[is_matched])
    member_count = np.isin(groups, matched_groups).sum()
    return bool(member_count >= max(_MIN_SCENE_FRACTION * len(groups), MIN_SCENE_IMAGES * len(matched_groups)))


def hash_distinctive_images(thumbnails: np.ndarray) -> np.ndarray:
    """Return the perceptual hashes of the images that a hash alone identifies.

    That excludes simple images, and images that resemble another one without being its copy, as a fixed camera's do.
    """
    luma = compute_luma(thumbnails)
    is_distinctive = measure_detail(luma) >= _MIN_DETAIL_FOR_ORIENTATIONS
    for orientation, pairs in _find_candidates(thumbnails, thumbnails, _AMBIGUOUS_DESCRIPTOR_DISTANCE):
        is_copy = _verify_pairs(thumbnails, thumbnails, pairs, orientation, Similarity.COPY)
        is_distinctive[pairs[0, ~is_copy]] = False
    hashes = compute_perceptual_hashes(luma)
    _, hash_indices, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return hashes[is_distinctive & (counts[hash_indices] < MIN_SCENE_IMAGES)]


def match_perceptual_hashes(thumbnails: np.ndarray, known_hashes: np.ndarray) -> np.ndarray:
    """Return bool [n]: whether each image is a copy of one whose perceptual hash is among `known_hashes`."""
    luma = compute_luma(thumbnails)
    is_matched = np.zeros(len(luma), bool)
    for orientation in range(ORIENTATION_COUNT):
        is_matched |= np.isin(compute_hash_variants(apply_orientation(luma, orientation)), known_hashes).any(1)
    return is_matched & (measure_detail(luma) >= _MIN_DETAIL_FOR_ORIENTATIONS)


def _find_candidates(
    queries: np.ndarray, references: np.ndarray, max_distance: float = _MAX_DESCRIPTOR_DISTANCE
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield an orientation, and indices [2, pairs] of `queries` that resemble `references` in that orientation."""
    from scipy.spatial import KDTree

    query_luma, reference_luma = compute_luma(queries), compute_luma(references)
    reference_indices = np.flatnonzero(reference_luma.std((1, 2)) >= _MIN_CONTRAST)
    # Equal points cannot be partitioned, and would make each search linear.
    descriptors, unique_indices = np.unique(
        compute_descriptors(reference_luma[reference_indices]), axis=0, return_index=True
    )
    reference_indices, tree = reference_indices[unique_indices], KDTree(descriptors)
    has_contrast = query_luma.std((1, 2)) >= _MIN_CONTRAST
    has_detail = measure_detail(query_luma) >= _MIN_DETAIL_FOR_ORIENTATIONS
    for orientation in range(ORIENTATION_COUNT):
        query_indices = np.flatnonzero(has_contrast & has_detail if orientation else has_contrast)
        distances, neighbors = tree.query(
            compute_descriptors(apply_orientation(query_luma[query_indices], orientation)),
            k=_REORIENTED_CANDIDATE_COUNT if orientation else _CANDIDATE_COUNT,
            eps=_SEARCH_APPROXIMATION,
            distance_upper_bound=max_distance,
        )
        rows, columns = np.nonzero(np.isfinite(distances))
        pairs = np.stack([query_indices[rows], reference_indices[neighbors[rows, columns]]])
        if queries is references:
            pairs = pairs[:, pairs[0] != pairs[1]]
        for start in range(0, pairs.shape[1], _CHUNK_PAIRS):
            yield orientation, pairs[:, start : start + _CHUNK_PAIRS]


def _verify_pairs(
    queries: np.ndarray, references: np.ndarray, pairs: np.ndarray, orientation: int, similarity: Similarity
) -> np.ndarray:
    """Return bool [pairs]: whether the thumbnails at the indices `pairs` [2, pairs] have at least `similarity`."""
    first, second = apply_orientation(queries[pairs[0]], orientation), references[pairs[1]]
    is_similar = are_copies(first, second)
    if similarity is Similarity.FRAME:
        is_similar[~is_similar] = are_neighboring_frames(first[~is_similar], second[~is_similar])
    return is_similar
