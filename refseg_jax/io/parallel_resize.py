"""Pillow's bicubic resize on several cores, for the latency of a single prediction."""

import concurrent.futures
import functools
import itertools
import os
import threading

import numpy as np
from PIL import Image

MAX_STRIP_COUNT = 8
MIN_STRIP_PIXELS = 2**16  # a smaller strip takes less time than its thread needs to start


def resize_bicubic(image: Image.Image, width: int, height: int) -> np.ndarray:
    """Resize an RGB `image` to uint8 [height, width, 3]: first its width and then its height, exactly as Pillow does.

    A single call of `Image.resize` may choose the other order, which gives different pixels. The first pass treats
    each row independently and the second each column, so both can be split into strips. That is done only on the main
    thread: a caller on another thread already processes several images in parallel.
    """
    pixel_count = width * max(height, image.height)
    strip_count = min(MAX_STRIP_COUNT, os.process_cpu_count() or 1, pixel_count // MIN_STRIP_PIXELS)
    if strip_count < 2 or threading.current_thread() is not threading.main_thread():
        return np.asarray(_resize_image(_resize_image(image, width, image.height), width, height))

    image.load()
    intermediate, pixels = Image.new("RGB", (width, image.height), None), np.empty((height, width, 3), np.uint8)

    def resize_rows(bounds: tuple[int, int]) -> None:
        top, bottom = bounds
        intermediate.paste(_resize_image(image.crop((0, top, image.width, bottom)), width, bottom - top), (0, top))

    def resize_columns(bounds: tuple[int, int]) -> None:
        left, right = bounds
        strip = intermediate.crop((left, 0, right, image.height))
        pixels[:, left:right] = np.asarray(_resize_image(strip, right - left, height))

    for resize_strip, length in ((resize_rows, image.height), (resize_columns, width)):
        offsets = sorted({length * index // strip_count for index in range(strip_count + 1)})
        list(_get_executor(os.getpid()).map(resize_strip, itertools.pairwise(offsets)))
    return pixels


def _resize_image(image: Image.Image, width: int, height: int) -> Image.Image:
    return image if image.size == (width, height) else image.resize((width, height), Image.Resampling.BICUBIC)


@functools.cache
def _get_executor(process_id: int) -> concurrent.futures.Executor:
    """Return the thread pool of the process `process_id`. A forked process does not inherit its parent's threads."""
    return concurrent.futures.ThreadPoolExecutor(MAX_STRIP_COUNT)
