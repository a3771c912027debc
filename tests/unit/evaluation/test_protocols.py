"""The run-length arithmetic of the "polyformer" protocol, against indexing the dense masks."""

import numpy as np
import pytest

from refseg_jax.data.records import AnnotatedObject
from refseg_jax.evaluation import protocols
from refseg_jax.structures import masks
from refseg_jax.structures.prediction import Prediction


@pytest.mark.parametrize("seed", range(12))
def test_square_overlap_matches_dense_nearest_neighbor_resizing(seed):
    rng = np.random.default_rng(seed)
    height, width, size = rng.integers(1, 60, 3).tolist()
    predicted, target = rng.random((2, height, width)) < rng.choice([0, 0.01, 0.5, 1], (2, 1, 1))
    grid = np.ix_(np.arange(size) * height // size, np.arange(size) * width // size)
    annotated = AnnotatedObject(np.zeros(4), masks.encode(target))
    np.testing.assert_array_equal(protocols.make_square_target_mask(annotated, size), target[grid])
    overlap = protocols.compute_square_overlap(Prediction(np.zeros(4), masks.encode(predicted), 1), annotated, size)
    assert overlap == ((predicted & target)[grid].sum(), (predicted | target)[grid].sum())
