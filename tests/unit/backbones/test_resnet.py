"""ResNet's pooling."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from refseg_jax.backbones.resnet.model import apply_max_pool


@pytest.mark.parametrize("map_shape", [(6, 7), (1, 2)])
def test_max_pool_matches_flax_after_a_relu(map_shape):
    x = np.random.default_rng(0).standard_normal((2, *map_shape, 3), np.float32)

    def compute_output_and_gradient(pool):
        return jax.jit(lambda x: (pool(nn.relu(x)), jax.grad(lambda x: jax.numpy.sin(pool(nn.relu(x))).sum())(x)))(x)

    expected = compute_output_and_gradient(lambda x: nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)]))
    for actual_array, expected_array in zip(compute_output_and_gradient(apply_max_pool), expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-6)
