"""Classification of a mask's intermediate values as instance ids, or as smoothing and compression noise."""

import numpy as np

MIN_NOISY_INTENSITY = 32  # a darker mask consists of ids, and compression noise would hide them
LOW_LEVEL, HIGH_LEVEL = 0.1, 0.9  # the limits of the background's and the object's noise, in fractions of the maximum
MAX_GRADIENT_STEP = 0.02  # between adjacent pixels of a smooth gradient, in fractions of the maximum
MIN_BAND_LEVELS = 16  # the number of distinct values above which a band along an edge is not made of objects
MAX_ID_AREA_RATIO = 4  # the brightest value is a plateau if its area exceeds this multiple of the median value's
MIN_PLATEAU_FRACTION = 0.1  # flat regions are objects if they cover this fraction of the foreground


def has_soft_edges(ids: np.ndarray, intensity: np.ndarray) -> bool:
    """Return whether the values of `ids` [height, width] come from smoothing or compression instead of being ids.

    An id fills regions, whereas smoothing and compression scatter each value. `intensity` is the brightness or opacity.
    """
    maximum = intensity.max()
    if ids.dtype.kind == "f" and maximum <= 1:
        return True
    if maximum < MIN_NOISY_INTENSITY or _has_consecutive_ids(ids, intensity):
        return False
    is_intermediate = (ids != 0) & (ids != ids.flat[intensity.argmax()])
    is_low, is_high = intensity <= LOW_LEVEL * maximum, intensity >= HIGH_LEVEL * maximum
    is_middle = is_intermediate & ~is_low & ~is_high
    is_examined = is_middle if is_middle.any() else is_intermediate
    if not is_examined.any():
        return False

    is_region = _find_region_pixels(ids, include_isolated=bool(is_middle.any()))  # faint isolated pixels are noise
    _, level_indices = np.unique(ids[is_examined], return_inverse=True)
    is_region_level = np.bincount(level_indices, is_region[is_examined]) > np.bincount(level_indices) / 2
    # Compression noise includes flat blocks, and shows in values just below the maximum.
    min_region_fraction = 0.9 if (is_examined & is_high).any() else 0.5
    if is_region_level.mean() <= min_region_fraction:
        return True
    return len(is_region_level) > MIN_BAND_LEVELS and (_is_gradient(intensity) or _is_band(is_low, is_middle, is_high))


def has_dim_objects(intensity: np.ndarray) -> bool:
    """Return whether `intensity` [height, width] has flat regions that a threshold at half its maximum would erase."""
    maximum = intensity.max()
    is_foreground = intensity > LOW_LEVEL * maximum
    is_dim = (is_foreground & (intensity <= maximum / 2))[1:-1, 1:-1]
    if is_foreground.mean() > HIGH_LEVEL:  # the dim region is the background, as with a color map
        return False
    center = intensity[1:-1, 1:-1]
    for neighbor in (intensity[:-2, 1:-1], intensity[2:, 1:-1], intensity[1:-1, :-2], intensity[1:-1, 2:]):
        is_dim &= center == neighbor
    return bool(is_dim.sum() > MIN_PLATEAU_FRACTION * is_foreground.sum()) and not _is_gradient(intensity)


def _has_consecutive_ids(ids: np.ndarray, intensity: np.ndarray) -> bool:
    """Return whether `ids` [height, width] has every value from 1 to N, and no plateau at its maximum `intensity`."""
    values, areas = np.unique(ids[ids != 0], return_counts=True)
    if not len(values) or not np.array_equal(values, np.arange(1, len(values) + 1)):
        return False
    if np.count_nonzero(ids == ids.flat[intensity.argmax()]) > MAX_ID_AREA_RATIO * np.median(areas):
        return False
    # A heavily blurred object has no plateau either, but its areas vary and its bright pixels border on no background.
    return bool(areas.min() == areas.max()) or _count_contacts(intensity > intensity.max() / 2, ids == 0) > 0


def _find_region_pixels(ids: np.ndarray, *, include_isolated: bool) -> np.ndarray:
    """Return bool [height, width]: whether a pixel's id continues along both axes.

    With `include_isolated`, a pixel that borders on no other id counts too, as in a point or a thin line.
    """
    padded = np.pad(ids, 1)
    neighbors = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    above, below, left, right = (neighbor == ids for neighbor in neighbors)
    is_region = (above | below) & (left | right)
    if include_isolated:
        is_region |= np.logical_and.reduce([(neighbor == ids) | (neighbor == 0) for neighbor in neighbors])
    return is_region


def _is_gradient(intensity: np.ndarray) -> bool:
    values = intensity.astype(np.float32)
    max_step = max(np.abs(np.diff(values, axis=axis)).max(initial=0) for axis in (0, 1))
    return bool(max_step <= MAX_GRADIENT_STEP * values.max())


def _is_band(is_low: np.ndarray, is_middle: np.ndarray, is_high: np.ndarray) -> bool:
    """Return whether the middle values lie between a bright object and the background, as in an enlarged soft edge."""
    inner_length, outer_length = _count_contacts(is_middle, is_high), _count_contacts(is_middle, is_low)
    is_two_sided = outer_length / 2 < inner_length < 2 * outer_length
    return (
        is_two_sided and bool(is_high.sum() > is_middle.sum()) and 2 * inner_length > _count_contacts(is_low, is_high)
    )


def _count_contacts(first: np.ndarray, second: np.ndarray) -> int:
    """Return the number of adjacent pixel pairs with one pixel in each of two masks."""
    pairs = (first, second), (second, first), (first.T, second.T), (second.T, first.T)
    return sum(int(np.count_nonzero(upper[:-1] & lower[1:])) for upper, lower in pairs)
