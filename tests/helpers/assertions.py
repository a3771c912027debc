"""Assertions that several test files share."""

import numpy as np

PARITY_TOLERANCE = 1e-4


def assert_close(actual, expected, name):
    """Assert that the largest error is within `PARITY_TOLERANCE` of the largest expected value."""
    assert actual.shape == expected.shape, name
    assert np.abs(actual - expected).max() <= PARITY_TOLERANCE * np.abs(expected).max(), name
