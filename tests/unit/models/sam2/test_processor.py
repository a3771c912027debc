"""SAM 2's mask postprocessing."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import skimage.data
import skimage.transform

from refseg_jax.models.sam2.processor import add_bias_in_box, decode_mask, remove_speckles
from refseg_jax.structures import masks


@pytest.mark.parametrize("size", [(16, 12), (157, 211), (5, 7), (3, 90), (1, 1)])
@pytest.mark.parametrize("mean", [-10, -1, 0, 10])
def test_decode_mask_equals_dense_bilinear_resize(size, mean):
    logits = np.random.default_rng(0).normal(mean, 1, (16, 12)).astype(np.float32)
    expected = skimage.transform.resize(logits.astype(float), size, order=1, mode="edge", anti_aliasing=False) > 0
    assert decode_mask(logits, *size) == masks.encode(expected)


def test_bias_covers_every_logit_that_the_box_overlaps():
    expected = np.zeros((4, 10))
    expected[1:3, 2:4] = 1.5
    np.testing.assert_array_equal(add_bias_in_box(np.zeros((4, 10)), np.array([0.25, 0.3, 0.35, 0.75]), 1.5), expected)


def test_speckles_are_removed_and_larger_holes_and_parts_stay():
    expected = np.full((40, 40), -2.0)
    expected[:20, :20] = expected[30:33, 30:33] = 2
    expected[5:8, 5:8] = -2
    logits = expected.copy()
    logits[15, 15:17], logits[25, 3] = -2, 2
    np.testing.assert_array_equal(remove_speckles(logits), expected)


def test_decode_mask_treats_zero_as_background():
    logits = np.random.default_rng(0).integers(-1, 2, (16, 12)).astype(np.float32)
    assert decode_mask(logits, 16, 12) == masks.encode(logits > 0)


def test_decode_mask_allocates_no_bitmap():
    logits = np.full((128, 128), -1, np.float32)
    logits[32:96, 16:112] = 1
    tracemalloc.start()
    try:
        mask = decode_mask(logits, 6144, 8192)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert masks.compute_bounding_box(mask).tolist() == [1024, 1536, 7168, 4608]
    assert peak_bytes < 6144 * 8192 // 2


def test_config_and_processor_do_not_import_jax():
    imports = "import sys, refseg_jax.models.sam2.config, refseg_jax.models.sam2.processor"
    output = subprocess.check_output([sys.executable, "-c", f"{imports}; print('jax' in sys.modules)"])
    assert output.strip() == b"False"
