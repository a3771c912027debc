"""The Flax modules under JAX's transformations, compared with finite differences and with loops."""

import dataclasses
import functools

import jax
import jax.flatten_util
import numpy as np
import pytest
from helpers.tiny_models import PCAN, POLYFORMER, make_untrained_model, perturb_parameters

import refseg_jax
from refseg_jax.models.bundle import save_model

pytestmark = pytest.mark.slow

STEP_SIZE = 0.001  # the length of a finite difference's step in the space of all parameters
# PCAN stops the gradient at the boxes between its decoder layers, so with several it is not the loss's derivative.
MODEL_CONFIGS = [POLYFORMER, dataclasses.replace(PCAN, decoder_layers=1)]


@pytest.fixture(scope="module", params=MODEL_CONFIGS, ids=lambda config: config.name)
def directory(request, tmp_path_factory):
    model, path = make_untrained_model(request.param), tmp_path_factory.mktemp("flax") / "model"
    save_model(model._replace(params=jax.device_get(perturb_parameters(model.params))), path)
    return path


def test_derivatives_of_the_loss_match_finite_differences(directory):
    model = refseg_jax.load_flax_model(directory)
    batch = model.make_batch(refseg_jax.open_dataset("scenes:val"), 2)
    flat_params, unravel = jax.flatten_util.ravel_pytree(model.params)

    def compute_loss(flat_params):
        rngs = {"sampling": jax.random.key(0)}
        losses = model.module.apply({"params": unravel(flat_params)}, batch, method="loss", rngs=rngs)
        # PCAN's mask head also stops the gradient at the boxes, so its terms are omitted.
        return sum(
            value for name, value in losses.items() if name not in ("loss", "loss_dice", "loss_mask", "loss_groups")
        )

    gradient = jax.jit(jax.grad(compute_loss))(flat_params)
    direction = (
        gradient / np.linalg.norm(gradient) + np.random.default_rng(0).normal(size=len(gradient)) / len(gradient) ** 0.5
    )
    direction = np.float32(direction / np.linalg.norm(direction))
    compute_jvp = jax.jit(lambda flat_params: jax.jvp(compute_loss, (flat_params,), (direction,)))
    points = np.stack([flat_params + sign * STEP_SIZE * direction for sign in (-1, 0, 1)])
    (lower, _), (_, derivative), (upper, _) = map(compute_jvp, points)

    assert derivative > 0.1
    np.testing.assert_allclose(derivative, (upper - lower) / (2 * STEP_SIZE), rtol=0.01)
    np.testing.assert_allclose(derivative, np.dot(gradient, direction), rtol=1e-4)


def test_vmap_of_the_forward_pass_matches_the_predictor(directory):
    model, examples = refseg_jax.load_flax_model(directory), refseg_jax.open_dataset("scenes:val")[:6:3]
    images = model.preprocess_images([example.image for example in examples])
    tokens, token_mask = model.tokenize_expressions([example.expression for example in examples])
    apply = functools.partial(model.module.apply, {"params": model.params})

    def ground_one(*inputs):
        images, tokens, token_mask = jax.tree.map(lambda array: array[None], inputs)
        return apply(apply(images, method="encode_image"), tokens, token_mask, None, method="ground_expressions")

    outputs = jax.device_get(jax.jit(jax.vmap(ground_one))(images, tokens, token_mask))
    predictor = refseg_jax.load(directory)
    for index, example in enumerate(examples):
        row = {name: array[index, 0] for name, array in outputs.items()}
        prediction = model.processor.make_prediction(row, *example.image.shape[:2])
        expected = predictor.predict(example.image, example.expression, with_attention=False)
        np.testing.assert_allclose(prediction.box, expected.box, atol=1e-3)
        assert np.array_equal(prediction.mask, expected.mask)
    assert jax.tree.map(np.shape, model.params) == jax.tree.map(
        np.shape, jax.eval_shape(model.module.init, jax.random.key(0))["params"]
    )
