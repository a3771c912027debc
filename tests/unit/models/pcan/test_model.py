"""PCAN's module."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers.goldens import FORMAT_1
from helpers.refer_files import make_dataset
from helpers.tiny_models import (
    PCAN,
    make_predictor,
    make_run_config,
    make_scene_batch,
    make_untrained_model,
    perturb_parameters,
    replace_recipe,
)

from refseg_jax import UserError
from refseg_jax.backbones.swin.config import SwinConfig
from refseg_jax.layers.deformable import join_levels
from refseg_jax.models.bundle import read_model, save_model
from refseg_jax.models.contrastive import groups as contrastive
from refseg_jax.models.contrastive.config import ContrastConfig
from refseg_jax.models.modules import flatten_expressions, trace_parameter_shapes
from refseg_jax.models.pcan.config import PcanConfig
from refseg_jax.models.pcan.grids import make_valid_mask
from refseg_jax.models.registry import build_module, build_processor
from refseg_jax.training import trainer
from refseg_jax.training.metric_log import read_metric_log

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def model():
    model = make_untrained_model(PCAN)
    return model._replace(params=perturb_parameters(model.params))


@pytest.fixture(scope="module")
def batch(model):
    return jax.tree.map(lambda x: x[0], make_scene_batch(model))


def test_groups_do_not_affect_the_matching_queries_or_each_other(model, batch):
    def decode(module, move_first_group):
        features, flat_batch = flatten_expressions(module.encode_image(batch.images), batch)
        memory, _ = module.fuse_modalities(features, flat_batch.tokens, flat_batch.token_mask)
        groups = contrastive.make_instance_groups(KEY, flat_batch.targets, ContrastConfig())
        groups = groups._replace(boxes=groups.boxes.at[:, 0].set(jnp.where(move_first_group, 0.3, groups.boxes[:, 0])))
        return [module.decoder(memory, given) for given in (None, groups)]

    # One compiled function computes both, so that their rounding is identical.
    apply = jax.jit(lambda params, move: build_module(model.config).apply({"params": params}, move, method=decode))
    (alone, grouped), (_, moved) = apply(model.params, False), apply(model.params, True)
    matching, slots = PCAN.queries, ContrastConfig.boxes
    for without, with_groups, with_moved in zip(alone, grouped, moved, strict=True):
        np.testing.assert_allclose(with_groups[:, :, :matching], without, atol=1e-5)
        assert np.array_equal(with_moved[:, :, :matching], with_groups[:, :, :matching])
        assert np.array_equal(with_moved[:, :, matching + slots :], with_groups[:, :, matching + slots :])
        assert not np.allclose(with_moved[:, :, matching], with_groups[:, :, matching], atol=1e-3)


@pytest.mark.slow
def test_inference_graph_excludes_pam_and_clum(model, batch):
    def predict(module):
        return module.ground_expressions(
            module.encode_image(batch.images), batch.tokens[:, 0], batch.token_mask[:, 0], None
        )

    def lower_to_text(config, method, rngs=None):
        apply = jax.jit(lambda params: build_module(config).apply({"params": params}, method=method, rngs=rngs))
        return apply.lower(model.params).as_text()

    inference = lower_to_text(model.config, predict)
    assert inference == lower_to_text(replace_recipe(model.config, contrast=ContrastConfig(groups=0)), predict)
    training = lower_to_text(model.config, lambda module: module.loss(batch), {"sampling": KEY})
    assert "threefry" in training
    assert "threefry" not in inference


@pytest.mark.slow
def test_padding_does_not_explode_the_gradient_of_an_untrained_swin():
    model = make_untrained_model(
        dataclasses.replace(PCAN, vision=SwinConfig(width=8, depths=(2, 1), heads=(1, 1), window=2))
    )
    pixels = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)

    @jax.jit
    def compute_gradient_norm(size):
        def compute_loss(params):
            images = {"pixels": pixels, "size": size}
            features = build_module(model.config).apply({"params": params}, images, method="encode_image")
            return jnp.sin(join_levels(features.levels)).mean()

        return optax.tree.norm(jax.grad(compute_loss)(model.params))

    assert compute_gradient_norm(np.array([[32, 8]])) < 100 * compute_gradient_norm(np.array([[32, 32]]))


@pytest.mark.slow
def test_transformer_gives_the_same_queries_on_a_canvas_as_on_the_square(model, batch):
    """A canvas of 24 × 32 is not a multiple of the coarsest stride, so its levels cover different regions."""
    rng = np.random.default_rng(0)
    square_levels = [rng.standard_normal((1, side, side, PCAN.width), np.float32) for side in (4, 2)]
    valid_ratio, tokens, token_mask = np.float32([[1, 0.7]]), batch.tokens[:1, 0], batch.token_mask[:1, 0]

    def decode(module, levels):
        return module.decoder(module.encoder(levels, valid_ratio, module.text(tokens, token_mask), token_mask))

    apply = jax.jit(lambda levels: build_module(model.config).apply({"params": model.params}, levels, method=decode))
    for actual, expected in zip(apply([square_levels[0][:, :3], square_levels[1]]), apply(square_levels), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_valid_mask_includes_partly_covered_features():
    expected = np.zeros((3, 4), bool)
    expected[:2, :3] = True
    assert np.array_equal(make_valid_mask((3, 4), 4, np.float32([[17, 16]]) / 32)[0], expected)


@pytest.mark.slow
def test_stored_model_keeps_the_square_because_a_canvas_changes_its_prediction():
    stored = read_model(FORMAT_1 / "model")
    assert build_processor(stored.config).canvas_sizes == [(32, 32)]
    with_canvases = stored._replace(config=dataclasses.replace(stored.config, aspect_ratios=(4 / 3,)))
    image = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
    on_square, on_canvas = (make_predictor(model).predict(image, "the") for model in (stored, with_canvases))
    assert not np.allclose(on_square.box, on_canvas.box, atol=1e-3)


@pytest.mark.slow
def test_fine_tuning_adds_a_presence_head_and_instances(model, tmp_path):
    save_model(model, tmp_path / "source")
    general = dataclasses.replace(PCAN, presence_head=True, max_instances=3)
    config = make_run_config(general, "general_scenes", init_from=str(tmp_path / "source"), frozen=("vision", "text"))
    trainer.train(dataclasses.replace(config, data=dataclasses.replace(config.data, eval="")), tmp_path / "run")
    assert all(entry["loss_presence"] > 0 for entry in read_metric_log(tmp_path / "run"))
    tuned = read_model(tmp_path / "run")
    assert (model.config.learns_absence, tuned.config.learns_absence) == (False, True)
    assert tuned.params.keys() - model.params.keys() == {"presence"}
    np.testing.assert_allclose(tuned.params["decoder"]["anchors"], model.params["decoder"]["anchors"], atol=0.01)
    assert 0 < make_predictor(tuned).predict(np.zeros((24, 32, 3), np.uint8), "the red").presence < 1


def test_default_sizes_match_the_paper():
    config = PcanConfig()
    assert [build_processor(config).compute_resized_size(*size) for size in [(640, 480), (200, 900)]] == [
        (480, 360),
        (142, 640),
    ]
    assert (config.padded_size, config.strides) == (640, [8, 16, 32, 64])
    small = dataclasses.replace(config, text=PCAN.text, vision=PCAN.vision, encoder_layers=1, decoder_layers=1)
    assert trace_parameter_shapes(build_module(small))["masks"]["controller_head"]["layer2"]["bias"].shape == (1385,)


def test_missing_priors_name_the_command_that_adds_them(tmp_path):
    directory = make_dataset(tmp_path / "dataset")
    with pytest.raises(UserError, match=f"refseg-prep boxes {directory} --detector"):
        trainer.train(make_run_config(PCAN, directory), tmp_path / "run")


@pytest.mark.slow
def test_gradient_lowers_for_accelerators_without_custom_kernels(model, batch):
    def compute_loss(params):
        losses = build_module(model.config).apply({"params": params}, batch, method="loss", rngs={"sampling": KEY})
        return losses["loss"]

    traced = jax.jit(jax.grad(compute_loss)).trace(model.params)
    for platform in ("tpu", "cuda"):
        assert set(re.findall(r"custom_call @(\w+)", traced.lower(lowering_platforms=(platform,)).as_text())) == set()
