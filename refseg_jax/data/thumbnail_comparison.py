"""Deciding whether two thumbnails show the same image. `first` and `second` are pairs of them, each [n, 16, 16, 3]."""

import numpy as np

from .thumbnails import SIZE, compute_luma, measure_detail

# A pixel may differ by a number of gray levels, plus the part of its local range that a subpixel shift explains.
_COPY_TOLERANCE, _COPY_SHIFT = 7, 0.08
_FRAME_TOLERANCE, _FRAME_SHIFT = 14, 0.5
_MEDIAN_RESIDUAL_FACTOR = 8  # the additional tolerance for frames, per gray level of their median difference

_MIN_COPY_CORRELATION = 0.98
_MIN_GRADIENT_CORRELATION = 0.8
_MIN_UNALIGNED_CORRELATION = 0.3  # the gradient correlation below which a pair is rejected without aligning it
_ALIGNMENT_STEPS = 3
_GRADIENT_SCALE = 8  # in gray levels; stronger edges saturate, so that a few of them cannot dominate
_MIN_FRAME_DETAIL = 0.5  # see `measure_detail`; simpler images resemble each other by chance
_MAX_GRAYSCALE_CHROMA, _MAX_STATIC_RESIDUAL = 2, 1  # in gray levels


def are_copies(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return bool [n]: whether each pair differs only as much as re-encoding and resizing explain."""
    is_copy = _compute_correlation(compute_luma(first), compute_luma(second)) >= _MIN_COPY_CORRELATION
    first, second = first[is_copy].astype(np.float32), second[is_copy].astype(np.float32)
    is_copy[is_copy] = _compute_max_residual(first, second, _COPY_SHIFT) <= _COPY_TOLERANCE
    return is_copy


def are_neighboring_frames(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return bool [n]: whether each pair has the same edges, and no object that only one of the two contains."""
    first_luma, second_luma = compute_luma(first), compute_luma(second)
    is_similar = _compute_gradient_correlation(first_luma, second_luma) >= _MIN_UNALIGNED_CORRELATION
    first, second = first[is_similar].astype(np.float32), second[is_similar].astype(np.float32)
    # A change of the camera or the exposure affects most pixels, and another object only a few.
    is_changed = _compute_median_residual(first, second) > _MAX_STATIC_RESIDUAL
    first[is_changed], second[is_changed] = _align_images(*_match_colors(first[is_changed], second[is_changed]))

    first_luma, second_luma = compute_luma(first), compute_luma(second)
    tolerance = _FRAME_TOLERANCE + _MEDIAN_RESIDUAL_FACTOR * _compute_median_residual(first, second)
    is_similar[is_similar] = (
        (np.minimum(measure_detail(first_luma), measure_detail(second_luma)) >= _MIN_FRAME_DETAIL)
        & (_compute_gradient_correlation(first_luma, second_luma) >= _MIN_GRADIENT_CORRELATION)
        & (_compute_max_residual(first, second, _FRAME_SHIFT) <= tolerance)
    )
    return is_similar


def _compute_median_residual(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return _compute_median(np.abs(first - second)).mean((1, 2, 3))


def _match_colors(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return both with the exposure of the brighter one, and without color if either one is grayscale."""
    chroma = np.minimum(np.ptp(first, axis=3).max((1, 2)), np.ptp(second, axis=3).max((1, 2)))
    is_grayscale = (chroma <= _MAX_GRAYSCALE_CHROMA)[:, None, None, None]
    first, second = (np.where(is_grayscale, compute_luma(images)[..., None], images) for images in (first, second))
    is_brighter = first.mean((1, 2, 3), keepdims=True) > second.mean((1, 2, 3), keepdims=True)
    first, second = np.where(is_brighter, second, first), np.where(is_brighter, first, second)
    # Medians ignore a small object that differs.
    first_spread, second_spread = (
        np.maximum(_compute_median(np.abs(images - _compute_median(images))), 1) for images in (first, second)
    )
    first = first * np.clip(second_spread / first_spread, 0.5, 2)
    return np.clip(first + _compute_median(second - first), 0, 255), second


def _align_images(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return both after undoing a small shift, rotation and zoom between them, by the Lucas-Kanade method."""
    y, x = np.mgrid[:SIZE, :SIZE].astype(np.float32) - (SIZE - 1) / 2
    ones, zeros = np.ones_like(x), np.zeros_like(x)
    motions = np.array([[ones, zeros], [zeros, ones], [y, x], [x, -y]])  # [4, 2, SIZE, SIZE]
    first_luma, second_luma = compute_luma(first)[..., None], compute_luma(second)[..., None]
    flow = np.zeros((len(first), 2, SIZE, SIZE), np.float32)
    for _ in range(_ALIGNMENT_STEPS):
        # Each image moves halfway, so that interpolation blurs both equally.
        warped_first, warped_second = _warp_images(first_luma, -flow)[..., 0], _warp_images(second_luma, flow)[..., 0]
        y_gradient, x_gradient = np.gradient(warped_first + warped_second, axis=(1, 2))
        jacobian = y_gradient[:, None] * motions[:, 0] + x_gradient[:, None] * motions[:, 1]
        jacobian = jacobian.reshape(-1, len(motions), SIZE**2)
        residual = (warped_first - warped_second).reshape(-1, SIZE**2, 1)
        hessian = jacobian @ jacobian.mT + np.eye(len(motions), dtype=np.float32)
        flow += np.tensordot(np.linalg.solve(hessian, jacobian @ residual)[..., 0], motions, 1)
    is_inside = (np.abs(np.stack([y, x])) + np.abs(flow) <= SIZE / 2 - 0.4).all(1)[..., None]
    first, second = _warp_images(first, -flow), _warp_images(second, flow)
    return np.where(is_inside, first, second), second  # a pixel that only one image shows is no evidence


def _warp_images(images: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Sample `images` [n, SIZE, SIZE, channels] bilinearly, at offsets `flow` [n, 2, SIZE, SIZE] in pixels."""
    positions = np.clip(np.mgrid[:SIZE, :SIZE].astype(np.float32) + flow, 0, SIZE - 1.001)
    corners = positions.astype(np.int32)
    y_weight, x_weight = (positions - np.floor(positions)).swapaxes(0, 1)[..., None]
    indices = (np.arange(len(images))[:, None, None] * SIZE + corners[:, 0]) * SIZE + corners[:, 1]
    pixels = images.reshape(-1, images.shape[-1])
    top, bottom = (
        pixels.take(row, axis=0) * (1 - x_weight) + pixels.take(row + 1, axis=0) * x_weight
        for row in (indices, indices + SIZE)
    )
    return top * (1 - y_weight) + bottom * y_weight


def _compute_gradient_correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the lower correlation [n] of the two axes' gradients, since unrelated images may share a horizon."""
    correlations = [
        _compute_correlation(*(np.tanh(np.diff(luma, axis=axis) / _GRADIENT_SCALE) for luma in (first, second)))
        for axis in (1, 2)
    ]
    return np.minimum(*correlations)


def _compute_median(images: np.ndarray) -> np.ndarray:
    """Return the upper median [n, 1, 1, 3] of each channel of `images` [n, height, width, 3]."""
    count, height, width, channel_count = images.shape
    pixels = images.transpose(0, 3, 1, 2).reshape(count, channel_count, height * width).copy()
    pixels.sort()  # several times faster than `np.median`
    return pixels[:, None, None, :, height * width // 2]


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return Pearson's correlation [n] of `first` and `second` [n, height, width], or 0 where one is constant."""
    deviation: np.ndarray = first - first.mean((1, 2), keepdims=True)
    covariance: np.ndarray = (deviation * second).mean((1, 2))
    std_product: np.ndarray = first.std((1, 2)) * second.std((1, 2))
    return covariance / std_product.clip(1e-3)


def _compute_max_residual(first: np.ndarray, second: np.ndarray, shift: float) -> np.ndarray:
    """Return the largest difference [n] between two pixels, less `shift` times the range of their neighborhood."""
    local_range = np.minimum(_compute_local_range(first), _compute_local_range(second))
    return (np.abs(first - second) - shift * local_range).max((1, 2, 3))


def _compute_local_range(images: np.ndarray) -> np.ndarray:
    """Return the maximum minus the minimum of each 3×3 neighborhood of `images` [n, height, width, 3]."""
    padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], mode="edge")
    _, height, width, _ = images.shape
    shifted_images = [padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)]
    return np.ptp(shifted_images, axis=0)
