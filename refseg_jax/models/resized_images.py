"""Images that threads resize for several networks at once. This module does not import JAX."""

import concurrent.futures
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..io.images import resize_to_square


class InputFormat(NamedTuple):
    """How an image is stretched to a network's square input."""

    size: int
    resampling: Image.Resampling


class ResizedImages(list[Image.Image]):
    """RGB `images`, whose pixels in each of `input_formats` are computed in the background.

    Resizing takes longer than an accelerator needs for the networks, and Pillow releases the GIL.
    """

    def __init__(self, images: Iterable[Image.Image], input_formats: Iterable[InputFormat]) -> None:
        super().__init__(images)
        for image in self:
            image.load()  # two threads must not decode one file
        executor = concurrent.futures.ThreadPoolExecutor()
        self._futures = {
            input_format: [executor.submit(resize_to_square, image, *input_format) for image in self]
            for input_format in input_formats
        }
        executor.shutdown(wait=False)

    def get_pixels(self, input_format: InputFormat) -> list[np.ndarray]:
        """Wait for each image's uint8 pixels [size, size, 3] in one of `input_formats`."""
        return [future.result() for future in self._futures[input_format]]
