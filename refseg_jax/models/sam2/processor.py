"""SAM 2's postprocessing. This module does not import JAX."""

import numpy as np
from scipy import ndimage

from ...structures.masks import Rle, encode_runs

MAX_SPECKLE_FRACTION = 0.01


def add_bias_in_box(mask_logits: np.ndarray, box: np.ndarray, bias: float) -> np.ndarray:
    """Return `mask_logits` [h, w] with `bias` added wherever `box` [4], in fractions of the image, overlaps them."""
    corners = box.reshape(2, 2) * mask_logits.shape[::-1]
    (left, top), (right, bottom) = np.floor(corners[0]).astype(int), np.ceil(corners[1]).astype(int)
    biased_logits = mask_logits.copy()
    biased_logits[top:bottom, left:right] += bias
    return biased_logits


def remove_speckles(mask_logits: np.ndarray) -> np.ndarray:
    """Return `mask_logits` [h, w] without the holes and the parts that are under `MAX_SPECKLE_FRACTION` of the mask."""
    max_area = MAX_SPECKLE_FRACTION * np.count_nonzero(mask_logits > 0)
    for sign in (-1, 1):  # holes, then parts
        labels, _ = ndimage.label(sign * mask_logits > 0)
        is_speckle = (labels > 0) & (np.bincount(labels.ravel())[labels] < max_area)
        mask_logits = np.where(is_speckle, -mask_logits, mask_logits)
    return mask_logits


def decode_mask(mask_logits: np.ndarray, height: int, width: int) -> Rle:
    """Return the mask [height, width] in which the bilinear resize of `mask_logits` [h, w] is positive.

    The logits are resized only horizontally. Along a column they are then piecewise linear, so their zero crossings
    give the run lengths directly. Time and memory are proportional to `h * width`, and no bitmap is allocated.
    """
    logits = np.nan_to_num(np.asarray(mask_logits, np.float32))
    columns = _resize_first_axis(np.ascontiguousarray(logits.T), width)
    positive = columns > 0
    x, row = np.divmod(np.flatnonzero(positive[:, :-1] != positive[:, 1:]), max(len(logits) - 1, 1))
    above, below = columns[x, row].astype(np.float64), columns[x, row + 1].astype(np.float64)
    crossing = (row + above / (above - below) + 0.5) * height / len(logits) - 0.5
    y = np.where(above > 0, np.ceil(crossing), np.floor(crossing) + 1).clip(0, height).astype(np.int64)

    # These are the column-major indices at which the mask changes value. Two changes at one index cancel.
    column_starts, column_ends = np.flatnonzero(positive[:, 0]), np.flatnonzero(positive[:, -1]) + 1
    changes = np.concatenate([x * height + y, column_starts * height, column_ends * height])
    indices, counts = np.unique(changes[changes < height * width], return_counts=True)
    return encode_runs(np.diff(indices[counts % 2 == 1], prepend=0, append=height * width).tolist(), height, width)


def _resize_first_axis(values: np.ndarray, size: int) -> np.ndarray:
    """Resize [n, m] to [size, m] linearly, with half-pixel centres and without antialiasing."""
    coordinates = ((np.arange(size) + 0.5) * len(values) / size - 0.5).clip(0, len(values) - 1)
    lower = coordinates.astype(np.int64)
    upper = np.minimum(lower + 1, len(values) - 1)
    weights = (coordinates - lower).astype(np.float32)[:, None]
    return values[lower] * (1 - weights) + values[upper] * weights
