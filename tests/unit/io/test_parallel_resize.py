"""`resize_bicubic` against Pillow."""

import os

import numpy as np
import pytest
from PIL import Image

from refseg_jax.io.parallel_resize import resize_bicubic


@pytest.mark.parametrize("core_count", [1, 3, 16])
@pytest.mark.parametrize("image_size", [(641, 479), (384, 100), (90, 512), (384, 512), (1, 1), (700, 3), (2, 900)])
def test_strips_give_exactly_the_pixels_of_pillow(image_size, core_count, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: core_count)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*image_size[::-1], 3), np.uint8))
    expected = image.resize((384, image.height), Image.Resampling.BICUBIC).resize((384, 512), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(resize_bicubic(image, 384, 512), expected)
