"""The DAVIS benchmark's two measures of a pair of masks: region similarity J and boundary accuracy F."""

import math

import numpy as np

BOUNDARY_TOLERANCE = 0.008  # the distance within which boundary pixels match, as a fraction of the frame's diagonal


class Region:
    """A mask with its boundary precomputed, so that it can be compared with several others cheaply.

    Attributes:
        mask: bool [height, width].
        area: The number of pixels in `mask`.
        boundary_indices: int [n], the boundary pixels as indices into the flattened frame.
        dilated_boundary: bool [height, width], the pixels within `BOUNDARY_TOLERANCE` of the boundary.
    """

    def __init__(self, mask: np.ndarray) -> None:
        self.mask = mask
        self.area = np.count_nonzero(mask)
        self.boundary_indices = np.empty(0, int)
        self.dilated_boundary = np.zeros(mask.shape, bool)
        if self.area:
            radius = math.ceil(BOUNDARY_TOLERANCE * math.hypot(*mask.shape))
            # For speed, only a crop around the object is processed.
            rows = _find_extent(mask.max(axis=1), margin=radius + 1)
            columns = _find_extent(mask.max(axis=0), margin=radius + 1)
            boundary = _find_boundary(mask[rows, columns])
            self.dilated_boundary[rows, columns] = _dilate_with_disk(boundary, radius)
            y, x = np.divmod(np.flatnonzero(boundary), boundary.shape[1])
            self.boundary_indices = (y + rows.start) * mask.shape[1] + x + columns.start


def compute_jaccard(predicted: Region, target: Region) -> float:
    """Return J, the intersection over union of `predicted` and `target`. It is 1 if both are empty."""
    if not predicted.area and not target.area:
        return 1.0
    intersection = np.count_nonzero(predicted.mask & target.mask)
    return float(intersection / (predicted.area + target.area - intersection))


def compute_boundary_f_measure(predicted: Region, target: Region) -> float:
    """Return F, the harmonic mean of the precision and the recall of the boundary of `predicted` against `target`.

    It is 1 if neither has a boundary, and 0 if only one has.
    """
    if not predicted.boundary_indices.size or not target.boundary_indices.size:
        return float(predicted.boundary_indices.size == target.boundary_indices.size)
    precision = target.dilated_boundary.take(predicted.boundary_indices).mean()
    recall = predicted.dilated_boundary.take(target.boundary_indices).mean()
    return float(2 * precision * recall / (precision + recall)) if precision else 0.0


def _find_extent(is_occupied: np.ndarray, margin: int) -> slice:
    """Return the slice from the first to the last true entry of `is_occupied` [n], extended by `margin`."""
    first, last = np.flatnonzero(is_occupied)[[0, -1]]
    return slice(max(first - margin, 0), last + margin + 1)


def _find_boundary(mask: np.ndarray) -> np.ndarray:
    """Mark the pixels that differ from their right, lower or lower right neighbor. The frame's edge does not count."""
    boundary = np.zeros(mask.shape, bool)
    boundary[:, :-1] = mask[:, :-1] ^ mask[:, 1:]
    boundary[:-1] |= mask[:-1] ^ mask[1:]
    boundary[:-1, :-1] |= mask[:-1, :-1] ^ mask[1:, 1:]
    return boundary


def _dilate_with_disk(mask: np.ndarray, radius: int) -> np.ndarray:
    """Dilate `mask` [height, width] in time that is linear in `radius`, not quadratic.

    The disk is decomposed into rows. They get wider toward its center, so each extends the previous row's horizontal
    dilation.
    """
    height = len(mask)
    dilated = np.zeros_like(mask)
    horizontally_dilated = mask.copy()
    half_width = 0
    for row_offset in range(min(radius, height - 1), -1, -1):
        while half_width < math.isqrt(radius**2 - row_offset**2):
            half_width += 1
            horizontally_dilated[:, half_width:] |= mask[:, :-half_width]
            horizontally_dilated[:, :-half_width] |= mask[:, half_width:]
        dilated[row_offset:] |= horizontally_dilated[: height - row_offset]
        dilated[: height - row_offset] |= horizontally_dilated[row_offset:]
    return dilated
