"""The choice between a white object on black and a black object on white."""

import enum
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from refseg_jax.errors import UserError

from .mask_files import MaskImage

SAMPLE_SIZE = 15  # the number of masks that are read first; the others are read if these are inconclusive
MIN_UNIFORM_BORDER = 0.99  # the fraction of a mask's border that has one color if that color surrounds the object


class MaskConvention(enum.Enum):
    """The background color of all of a table's masks."""

    BLACK_BACKGROUND = enum.auto()
    WHITE_BACKGROUND = enum.auto()
    AMBIGUOUS = enum.auto()


def infer_convention(paths: Sequence[Path]) -> MaskConvention:
    """Return the convention of the mask files at `paths`. All are read, unless a sample is conclusive."""
    sample = paths[:: max(1, -(-len(paths) // SAMPLE_SIZE))]
    white_fractions = _measure_white_borders(sample)
    if len(sample) < len(paths) and not _is_conclusive(white_fractions):
        white_fractions = _measure_white_borders(paths)
    return _select_convention(white_fractions)


def has_white_background(image: MaskImage, foreground: np.ndarray, convention: MaskConvention) -> bool:
    """Return whether the object of `image` is the complement of its bright pixels, `foreground` [height, width].

    Raise `UserError` if the table's `convention` is ambiguous, or if the mask's border contradicts it.
    """
    if not image.has_white_pixels:
        return False
    if foreground.all():
        return convention is MaskConvention.WHITE_BACKGROUND
    is_surrounded_by_white = image.white_border_fraction >= MIN_UNIFORM_BORDER
    if not image.is_binary:
        is_ambiguous = is_surrounded_by_white and image.is_white.mean() > 0.5
    elif convention is MaskConvention.BLACK_BACKGROUND:
        is_ambiguous = is_surrounded_by_white
    elif convention is MaskConvention.WHITE_BACKGROUND:
        is_ambiguous = image.white_border_fraction <= 1 - MIN_UNIFORM_BORDER
    else:
        is_ambiguous = True
    if is_ambiguous:
        raise UserError(
            f"{image.name} could have a white or a black background: give the object's gray level (0 for black, "
            "255 for white) or palette index in a `mask_value` column"
        )
    return image.is_binary and convention is MaskConvention.WHITE_BACKGROUND


def _measure_white_borders(paths: Sequence[Path]) -> np.ndarray:
    """Return the white fraction [n] of the border of each mask at `paths` that is evidence of a background color."""
    white_fractions = []
    for path in paths:
        try:
            image = MaskImage(path, path)
        except UserError:  # the job that reads this mask reports the error, with its row
            continue
        if image.white_border_fraction <= 0.5 or (image.is_binary and not image.is_white.all()):
            white_fractions.append(image.white_border_fraction)
    return np.array(white_fractions)


def _is_conclusive(white_fractions: np.ndarray) -> bool:
    """Return whether no border is mostly white, or one color surrounds the object in over two thirds of the masks."""
    if not len(white_fractions):
        return False
    return bool(white_fractions.max() <= 0.5) or 3 * max(_count_surrounded(white_fractions)) > 2 * len(white_fractions)


def _count_surrounded(white_fractions: np.ndarray) -> tuple[int, int]:
    """Return the numbers of masks whose border is entirely black and entirely white."""
    return int((white_fractions <= 1 - MIN_UNIFORM_BORDER).sum()), int((white_fractions >= MIN_UNIFORM_BORDER).sum())


def _select_convention(white_fractions: np.ndarray) -> MaskConvention:
    """Return the convention for the borders' `white_fractions` [n].

    A partly white border fits both a large white object and a black one at the image's edge, so a white background
    requires an entirely white border.
    """
    black_surrounded_count, white_surrounded_count = _count_surrounded(white_fractions)
    white_count = int((white_fractions > 0.5).sum())
    black_count = len(white_fractions) - white_count
    if white_surrounded_count > black_surrounded_count and white_count > 2 * black_count:
        return MaskConvention.WHITE_BACKGROUND
    if black_surrounded_count > white_surrounded_count or black_count >= white_count:
        return MaskConvention.BLACK_BACKGROUND
    return MaskConvention.AMBIGUOUS
