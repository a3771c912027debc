"""Resizing an image to a square. Models that do it identically share the cached features of a frozen backbone."""

import numpy as np
from PIL import Image

from ..io.images import resize_with_ffmpeg
from ..io.parallel_resize import resize_bicubic

MIN_FFMPEG_SIZE = 128  # Pillow is as fast as FFmpeg at resizing to a smaller size


def make_square_pixels(image: Image.Image, side: int, *, training: bool) -> np.ndarray:
    """Return the RGB `image` as uint8 [side, side, 3]. `training` allows a faster resampler."""
    if training and side >= MIN_FFMPEG_SIZE:
        return resize_with_ffmpeg(image, side, side)
    return resize_bicubic(image, side, side)
