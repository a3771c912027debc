"""PolyFormer's optional presence head."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers.tiny_models import POLYFORMER, make_predictor, make_scene_batch, make_untrained_model

from refseg_jax.models.registry import build_module

WITH_HEAD = dataclasses.replace(POLYFORMER, presence_head=True)
IMAGE = np.random.default_rng(0).integers(0, 256, (37, 91, 3), np.uint8)


def make_model_with_constant_presence(probability):
    model = make_untrained_model(WITH_HEAD)
    params = jax.tree.map(np.array, model.params)
    params["presence_head"]["layer1"]["kernel"][:] = 0
    params["presence_head"]["layer1"]["bias"][:] = np.log(probability / (1 - probability))
    return model._replace(params=params)


def test_only_a_model_without_the_head_gets_a_new_one():
    assert WITH_HEAD.get_new_modules(POLYFORMER) == ("presence_head",)
    assert WITH_HEAD.get_new_modules(WITH_HEAD) == ()
    assert (WITH_HEAD.learns_absence, POLYFORMER.learns_absence) == (True, False)


@pytest.mark.slow
def test_a_low_presence_clears_the_answer():
    rejected = make_predictor(make_model_with_constant_presence(0.2)).predict(IMAGE, "red")
    accepted = make_predictor(make_model_with_constant_presence(0.8)).predict(IMAGE, "red")

    assert (rejected.presence, accepted.presence) == pytest.approx((0.2, 0.8))
    assert (rejected.found, rejected.mask.any(), len(rejected.instances)) == (False, False, 0)
    assert accepted.box.any()
    np.testing.assert_array_equal(rejected.best_guess.box, accepted.box)


@pytest.mark.slow
def test_an_absent_expression_adds_only_a_presence_loss():
    model = make_model_with_constant_presence(0.2)
    batch = jax.tree.map(lambda array: array[0], make_scene_batch(model))
    is_present = batch.valid & (np.arange(len(batch.valid))[:, None] > 0)
    batch = batch._replace(targets=batch.targets | {"is_present": is_present})
    variables = {"params": jax.device_put(model.params)}
    compute_losses = jax.jit(lambda batch: build_module(model.config).apply(variables, batch, method="loss"))

    actual = jax.device_get(compute_losses(batch))
    without_absent_rows = jax.device_get(compute_losses(batch._replace(valid=is_present)))

    present_fraction = is_present.sum() / batch.valid.sum()
    assert 0 < present_fraction < 1
    expected = -present_fraction * np.log(0.2) - (1 - present_fraction) * np.log(0.8)
    assert actual["loss_presence"] == pytest.approx(expected, rel=1e-5)
    for name in ("loss_box", "loss_polygon", "loss_class"):
        assert actual[name] == pytest.approx(without_absent_rows[name], rel=1e-6)
