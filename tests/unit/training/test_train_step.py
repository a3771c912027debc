"""The gradients of a step, with micro-batches, rematerialization and bfloat16."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers.tiny_models import PCAN, POLYFORMER, make_scene_batch, make_untrained_model, replace_recipe

from refseg_jax.models.modules import trace_parameter_shapes
from refseg_jax.models.registry import build_module
from refseg_jax.runtime.sharding import make_mesh
from refseg_jax.training.optimizer import split_frozen
from refseg_jax.training.train_state import TrainState
from refseg_jax.training.train_step import TrainStep

pytestmark = pytest.mark.slow

# It draws no random numbers, and its loss is a plain mean over the expressions.
DETERMINISTIC_PCAN = replace_recipe(PCAN, contrast=dataclasses.replace(PCAN.recipe.contrast, groups=0))


def compute_gradients(model, *, remat=False, micro_batch_count=1, dtype="float32"):
    """Return the flattened gradient, as the parameter change in one step of SGD with a learning rate of 1."""
    optimizer = optax.sgd(1.0)
    trained, frozen = jax.device_get(split_frozen(model.params, (), model.config.constant_parameters))
    state = TrainState(trained, frozen, optimizer.init(trained))
    module = build_module(model.config, remat=remat)
    train_step = TrainStep(module, optimizer, jnp.dtype(dtype), make_mesh(), state, jax.default_backend())
    state, _ = train_step(state, make_scene_batch(model, 4, micro_batch_count), jax.random.key(0), 1)
    return np.concatenate([np.ravel(trained[name] - np.asarray(state.trained[name])) for name in sorted(trained)])


@pytest.fixture(scope="module")
def pcan():
    return make_untrained_model(DETERMINISTIC_PCAN)


@pytest.fixture(scope="module")
def pcan_gradients(pcan):
    return compute_gradients(pcan)


def test_accumulation_and_rematerialization_preserve_the_gradient(pcan, pcan_gradients):
    valid_counts = make_scene_batch(pcan, 4, 4).valid.sum((1, 2))
    assert len(set(valid_counts)) > 1, "the micro-batches must have different weights"
    actual = compute_gradients(pcan, remat=True, micro_batch_count=4)
    np.testing.assert_allclose(actual, pcan_gradients, atol=1e-5, rtol=1e-4)


def test_pcan_bfloat16_gradient_is_close_to_float32(pcan, pcan_gradients):
    error = np.linalg.norm(compute_gradients(pcan, dtype="bfloat16") - pcan_gradients)
    assert 0 < error < 0.1 * np.linalg.norm(pcan_gradients)


def test_polyformer_gradient_with_rematerialization_and_in_bfloat16():
    model = make_untrained_model(POLYFORMER)
    remat_shapes = trace_parameter_shapes(build_module(model.config, remat=True))  # this traces the decoding loop too
    assert jax.tree.map(np.shape, remat_shapes) == jax.tree.map(np.shape, model.params)
    expected = compute_gradients(model)
    np.testing.assert_allclose(compute_gradients(model, remat=True), expected, atol=1e-6, rtol=1e-4)
    assert 0 < np.linalg.norm(compute_gradients(model, dtype="bfloat16") - expected) < 0.1 * np.linalg.norm(expected)
