"""Run-length encoded masks, against bitmaps."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco

from refseg_jax.structures import masks

BITMAPS = arrays(bool, (9, 12))


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=7)))
def test_encode_equals_pycocotools_in_any_memory_order(mask):
    for view in (mask, mask.T, mask[::-1, ::2]):
        expected = coco.encode(np.asfortranarray(view, np.uint8))
        assert masks.encode(view) == {"size": expected["size"], "counts": expected["counts"].decode()}


@given(BITMAPS, BITMAPS)
def test_rle_overlap_equals_bitmap_overlap(first, second):
    expected = (first & second).sum(), (first | second).sum()
    assert masks.compute_overlap(masks.encode(first), masks.encode(second)) == expected


@pytest.mark.filterwarnings("error")
@given(BITMAPS)
def test_decode_inverts_encode_without_warnings(mask):
    mask = mask.repeat(70, 0)  # long runs need several digits
    decoded = masks.decode(masks.encode(mask))
    assert decoded.dtype == bool
    assert np.array_equal(decoded, mask)


def test_decode_runs_handles_large_positive_and_negative_differences():
    runs = [0, 2**30, 7, 1, 2**29, 2**30, 3]
    assert masks.decode_runs(masks.encode_runs(runs, 1, sum(runs))["counts"]).tolist() == runs


@pytest.mark.parametrize("counts", ["5 5", "5~5", "oooooooo0"])
def test_decode_runs_rejects_invalid_counts(counts):
    with pytest.raises(ValueError, match="not a valid compressed COCO RLE"):
        masks.decode_runs(counts)


def test_rasterize_polygons_supports_hundreds_of_holes():
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    holes = [square + np.array([1 + 2 * index, 1]) for index in range(300)]
    assert masks.compute_area(masks.rasterize_polygons([square * (601, 3)], 3, 601, holes=holes)) == 3 * 601 - 300
