"""The reader of compressed run-length encodings against pycocotools."""

from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from refseg_jax.io.coco_fields import read_segmentation


@given(st.lists(st.integers(1, 200_000), min_size=1, max_size=12), st.booleans())
def test_compressed_rle_from_pycocotools_is_read_unchanged(run_lengths, starts_with_foreground):
    size = [1, sum(run_lengths)]
    uncompressed = {"size": size, "counts": [0, *run_lengths] if starts_with_foreground else run_lengths}
    rle = {"size": size, "counts": coco_mask.frPyObjects(uncompressed, *size)["counts"].decode()}
    assert read_segmentation(dict(rle), *size) == (rle, None)
