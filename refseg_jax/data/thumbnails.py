"""Thumbnails, from which near-duplicate images are recognized, and their perceptual descriptors and hashes."""

import itertools

import numpy as np
from PIL import Image

from ..io.images import open_image, open_image_header, wrap_image_errors

SIZE = 16  # the height and the width of a thumbnail, in pixels
THUMBNAIL_DTYPE = np.dtype(("u1", (SIZE, SIZE, 3)))
ORIENTATION_COUNT = 8  # the combinations of flips and 90-degree rotations; orientation 0 is the identity
LUMA_WEIGHTS = np.float32([0.299, 0.587, 0.114])

_DRAFT_SIZE = 128  # a JPEG is decoded at the smallest scale that has this height and width
_LETTERBOX_DRAFT_SIZE = 512  # the same for a letterboxed JPEG, whose bars must be located precisely
_DESCRIPTOR_FREQUENCIES, _HASH_FREQUENCIES = 5, 8  # per axis
_UNCERTAIN_BIT_COUNT = 6
# The mean difference in gray levels between a row of padding and its color: typically, and with JPEG ringing.
_PADDING_NOISE, _MAX_PADDING_RINGING = 2, 12
_MIN_CONTENT_CONTRAST = 4  # the standard deviation in gray levels, below which a padded region is a plain shape
_MIN_EDGE_STRENGTH = 4  # the Laplacian above which a pixel counts as an edge, in gray levels

type _Box = tuple[float, float, float, float]


def make_thumbnail(encoded_image: bytes, name: str) -> np.ndarray:
    """Return an image file's pixels as uint8 [SIZE, SIZE, 3]. `name` identifies the image in error messages."""
    image, box = _decode_image(encoded_image, name, _DRAFT_SIZE)
    if _find_letterbox_content(image):
        image, box = _decode_image(encoded_image, name, _LETTERBOX_DRAFT_SIZE)
        if content_box := _find_letterbox_content(image):
            image, box = image.crop(content_box), None  # the filter of `resize` would read the bars outside a box
    return np.asarray(image.resize((SIZE, SIZE), Image.Resampling.HAMMING, box, reducing_gap=8.0))


def apply_orientation(images: np.ndarray, orientation: int) -> np.ndarray:
    """Return `images` [n, size, size, ...] flipped and rotated by `orientation`, in [0, `ORIENTATION_COUNT`)."""
    return np.rot90(images[:, ::-1] if orientation >= 4 else images, orientation, axes=(1, 2))


def compute_luma(thumbnails: np.ndarray) -> np.ndarray:
    """Return the gray levels of `thumbnails` [n, SIZE, SIZE, 3] as float32 [n, SIZE, SIZE]."""
    return np.einsum("nyxc,c->nyx", thumbnails, LUMA_WEIGHTS)


def measure_detail(luma: np.ndarray) -> np.ndarray:
    """Return the fraction [n] of pixels of `luma` [n, SIZE, SIZE] that are in neither a flat area nor a gradient."""
    neighbor_sum = luma[:, :-2, 1:-1] + luma[:, 2:, 1:-1] + luma[:, 1:-1, :-2] + luma[:, 1:-1, 2:]
    return (np.abs(4 * luma[:, 1:-1, 1:-1] - neighbor_sum) > _MIN_EDGE_STRENGTH).mean((1, 2))


def compute_descriptors(luma: np.ndarray) -> np.ndarray:
    """Return unit vectors [n, 24] of the lowest frequencies of `luma` [n, SIZE, SIZE]: pHash before binarization."""
    coefficients = _compute_dct(luma, _DESCRIPTOR_FREQUENCIES)
    return coefficients / np.maximum(np.linalg.norm(coefficients, axis=1, keepdims=True), 1e-6)


def compute_perceptual_hashes(luma: np.ndarray) -> np.ndarray:
    """Return uint64 [n], whose bits are the signs of the lowest frequencies of `luma` [n, SIZE, SIZE]."""
    is_positive = _compute_dct(luma, _HASH_FREQUENCIES) > 0
    return np.packbits(np.ascontiguousarray(is_positive), axis=1, bitorder="little").view("<u8")[:, 0]


def compute_hash_variants(luma: np.ndarray) -> np.ndarray:
    """Return uint64 [n, 64]: the hashes that a copy of each of `luma` may have, since small coefficients flip sign."""
    bit_indices = np.abs(_compute_dct(luma, _HASH_FREQUENCIES)).argsort(1)[:, :_UNCERTAIN_BIT_COUNT]
    subsets = np.array(list(itertools.product((0, 1), repeat=_UNCERTAIN_BIT_COUNT)), np.uint64)
    return compute_perceptual_hashes(luma)[:, None] ^ ((np.uint64(1) << bit_indices.astype(np.uint64)) @ subsets.T)


def _compute_dct(luma: np.ndarray, frequency_count: int) -> np.ndarray:
    """Return the DCT-II coefficients [n, frequency_count**2 - 1] of `luma`, without the constant one."""
    basis = np.cos(np.pi / SIZE * np.outer(np.arange(frequency_count), np.arange(SIZE) + 0.5)).astype(np.float32)
    basis[0] /= np.sqrt(2)
    return (basis @ luma @ basis.T).reshape(len(luma), frequency_count**2)[:, 1:]


def _decode_image(encoded_image: bytes, name: str, draft_size: int) -> tuple[Image.Image, _Box | None]:
    """Return an RGB image and, for a JPEG that is reduced towards `draft_size`, the original's extent in it."""
    with wrap_image_errors(name):
        image = open_image_header(encoded_image)
        _, box = image.draft(None, (draft_size, draft_size)) or (None, None)
    return open_image(image, upright=False, name=name), box


def _find_letterbox_content(image: Image.Image) -> tuple[int, int, int, int] | None:
    """Return the box between the equal bars that letterboxing adds on two opposite sides, or None if there are none.

    A shape on a plain background keeps its margins, which distinguish it from the same shape in another position.
    """
    luma = np.asarray(image.convert("L"))
    y_padding, x_padding = _measure_padding(luma), _measure_padding(luma.T)
    if bool(y_padding) == bool(x_padding):
        return None
    right, bottom = image.width - x_padding, image.height - y_padding
    content = luma[y_padding:bottom, x_padding:right]
    is_background = np.abs(content.astype(np.int16) - luma[0, 0]) <= _PADDING_NOISE
    if is_background.mean() > 0.5 or content.std() < _MIN_CONTENT_CONTRAST:
        return None
    return x_padding, y_padding, right, bottom


def _measure_padding(luma: np.ndarray) -> int:
    """Return the number of rows of one color that both the top and the bottom of `luma` [height, width] have."""
    color = np.int16(luma[0, 0])
    if np.abs(luma[[0, -1]] - color).mean() > _PADDING_NOISE:
        return 0
    row_differences = np.abs(luma - color).mean(1)
    differences = np.maximum(row_differences, row_differences[::-1])
    row_count = int((differences > _MAX_PADDING_RINGING).argmax())
    return row_count if row_count and np.median(differences[:row_count]) <= _PADDING_NOISE else 0
