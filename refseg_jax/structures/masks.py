"""Masks as COCO run-length encodings (RLEs), which can be compared without decoding them."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from pycocotools import mask as coco

from .boxes import xywh_to_xyxy

# A compressed `counts` string stores each signed integer in 5-bit digits, least significant first.
_FIRST_CHARACTER = ord("0")
_DIGIT_BITS = 5
_DIGIT_MASK = 0b011111
_SIGN_BIT = 0b010000  # the sign bit in an integer's last digit
_CONTINUATION_BIT = 0b100000
_MAX_DIGITS = 7

_MAX_MERGE_COUNT = 64  # pycocotools merges masks one at a time, in quadratic time


class Rle(TypedDict):
    """A mask in COCO's compressed format."""

    size: list[int]  # height, width
    counts: str


def _convert_coco_rle(rle: dict) -> Rle:
    """Convert an RLE from pycocotools, whose `counts` are bytes, to one that is JSON-serializable."""
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode("ascii")}


def encode(mask: np.ndarray) -> Rle:
    """Return the RLE of a bool `mask` [height, width]."""
    if mask.flags.f_contiguous:
        return _convert_coco_rle(coco.encode(np.asfortranarray(mask, np.uint8)))
    # Transposing a row-major mask takes several times longer than finding and sorting the starts of its runs.
    height, width = mask.shape
    is_run_start = np.empty(mask.shape, bool)
    is_run_start[0, 0], is_run_start[0, 1:] = mask[0, 0], mask[0, 1:] != mask[-1, :-1]
    np.not_equal(mask[1:], mask[:-1], out=is_run_start[1:])
    rows, columns = np.divmod(np.flatnonzero(is_run_start), width)
    run_bounds = np.concatenate([[0], np.sort(columns * height + rows), [mask.size]])
    return encode_runs(np.diff(run_bounds).tolist(), height, width)


def decode(rle: Rle) -> np.ndarray:
    """Return the bool mask [height, width] of `rle`, in column-major memory order."""
    # pycocotools' decoder emits a DeprecationWarning with NumPy 2, and suppressing a warning is not thread-safe.
    runs = decode_runs(rle["counts"])
    is_foreground = np.zeros(len(runs), bool)
    is_foreground[1::2] = True
    return is_foreground.repeat(runs).reshape(rle["size"], order="F")


def encode_runs(runs: Sequence[int], height: int, width: int) -> Rle:
    """Return the RLE of a `height` x `width` mask from its column-major `runs`, background first."""
    return _convert_coco_rle(coco.frPyObjects({"size": [height, width], "counts": runs}, height, width))


def decode_runs(counts: str) -> np.ndarray:
    """Return the int64 run lengths [n] in a compressed `counts` string. An incomplete last integer is ignored.

    The caller must validate the runs of an untrusted string, because pycocotools does not.
    """
    codes = np.frombuffer(counts.encode("ascii"), np.uint8) - np.uint8(_FIRST_CHARACTER)
    last_digits = np.flatnonzero(codes < _CONTINUATION_BIT)
    if not len(last_digits):
        return np.zeros(0, np.int64)
    first_digits = np.concatenate([[0], last_digits[:-1] + 1])
    digit_counts = last_digits - first_digits + 1
    if codes.max() > (_CONTINUATION_BIT | _DIGIT_MASK) or digit_counts.max() > _MAX_DIGITS:
        raise ValueError("the mask's counts are not a valid compressed COCO RLE")

    digits = (codes[: last_digits[-1] + 1] & _DIGIT_MASK).astype(np.int64)
    digits[last_digits] -= 2 * (digits[last_digits] & _SIGN_BIT)
    digit_positions = np.arange(len(digits)) - first_digits.repeat(digit_counts)
    runs = np.add.reduceat(digits << (_DIGIT_BITS * digit_positions), first_digits)
    # From the fourth run on, the string stores the difference from the previous run of the same value.
    runs[1::2] = runs[1::2].cumsum()
    runs[2::2] = runs[2::2].cumsum()
    return runs


def compute_union(rles: Sequence[Rle]) -> Rle:
    """Return the union of `rles`, which must have the same size."""
    if len(rles) > _MAX_MERGE_COUNT:
        middle = len(rles) // 2
        rles = [compute_union(rles[:middle]), compute_union(rles[middle:])]
    return _convert_coco_rle(coco.merge(rles))


def rasterize_polygons(
    polygons: Sequence[np.ndarray], height: int, width: int, *, holes: Sequence[np.ndarray] = ()
) -> Rle:
    """Return the `height` x `width` mask of the union of `polygons` minus `holes`, filled exactly as COCO does.

    Each polygon and hole is [n >= 3, 2], in pixels.
    """
    if not polygons:
        return _make_empty_mask(height, width)
    rles = coco.frPyObjects([ring.ravel() for ring in [*polygons, *holes]], height, width)
    if len(rles) == 1:
        return _convert_coco_rle(rles[0])
    if not holes:
        return compute_union(rles)
    mask = _make_empty_mask(height, width)
    for index in np.argsort([-compute_area(rle) for rle in rles]):  # largest first: a hole may contain a polygon
        rle = _convert_coco_rle(rles[index])
        mask = compute_union([mask, rle]) if index < len(polygons) else _subtract_mask(mask, rle)
    return mask


def _make_empty_mask(height: int, width: int) -> Rle:
    return encode_runs([height * width], height, width)


def _subtract_mask(rle: Rle, subtracted: Rle) -> Rle:
    runs = decode_runs(subtracted["counts"]).tolist()
    complement = encode_runs([0, *runs] if runs[0] else runs[1:], *subtracted["size"])
    return _convert_coco_rle(coco.merge([rle, complement], intersect=True))


def compute_area(rle: Rle) -> int:
    """Return the number of foreground pixels in `rle`."""
    return int(coco.area(rle))


def compute_overlap(rle: Rle, other_rle: Rle) -> tuple[int, int]:
    """Return the pixel counts of the intersection and the union of `rle` and `other_rle`."""
    intersection, area, other_area = coco.area([coco.merge([rle, other_rle], intersect=True), rle, other_rle]).tolist()
    return intersection, area + other_area - intersection


def compute_bounding_box(rle: Rle) -> np.ndarray:
    """Return the bounding box [4] of `rle` as x0, y0, x1, y1."""
    return xywh_to_xyxy(coco.toBbox(rle))
