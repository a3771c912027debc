"""The cache of frozen backbones: when it is used, and that it does not change what a model learns."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest
from helpers.tiny_models import (
    PCAN,
    SIGLIP_PCAN,
    SIGLIP_POLYFORMER,
    make_run_config,
    make_untrained_model,
    replace_recipe,
)

from refseg_jax import UserError
from refseg_jax.data.augmentation import AugmentationConfig
from refseg_jax.data.backbone_cache import BackboneCache
from refseg_jax.data.text_invariance import mirror_text
from refseg_jax.models.registry import build_module
from refseg_jax.training import backbone_caching
from refseg_jax.training.training_data import TrainingData

pytestmark = pytest.mark.slow
STEP_COUNT = 3
FLIPS = AugmentationConfig(flip_probability=0.5)
MODEL_CONFIGS = {
    "polyformer": SIGLIP_POLYFORMER,
    "pcan": SIGLIP_PCAN,
    "resnet": replace_recipe(dataclasses.replace(PCAN, aspect_ratios=(1.0,), decoder_layers=1), dropout=0.5),
}


@pytest.fixture(autouse=True)
def use_empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture(scope="module")
def models():
    return {name: make_untrained_model(config) for name, config in MODEL_CONFIGS.items()}


def make_loader(model, feature_cache="always", augmentation=FLIPS, frozen=("vision", "text"), resume_step=0):
    config = make_run_config(model.config, steps=STEP_COUNT, frozen=frozen)
    data_config = dataclasses.replace(config.data, eval="", feature_cache=feature_cache, augmentation=augmentation)
    data = TrainingData(dataclasses.replace(config, data=data_config))
    return data.make_loader(model, 1, [0, 1, 2, 3], resume_step)


@pytest.mark.parametrize("name", ["polyformer", "resnet"])
def test_cached_and_uncached_batches_have_the_same_losses(name, models):
    model = models[name]

    @jax.jit
    def compute_losses(batch):
        module = build_module(model.config).bind({"params": model.params})
        batch = module.apply_backbones(jax.tree.map(lambda x: x[0], batch), ["vision", "text"])
        rngs = dict.fromkeys(["dropout", "sampling"], jax.random.key(0))
        return build_module(model.config).apply({"params": model.params}, batch, method="loss", rngs=rngs)

    cached_loader, uncached_loader = make_loader(model), make_loader(model, "never")
    for step in range(STEP_COUNT):
        cached, uncached = cached_loader(step), uncached_loader(step)
        assert "pixels" not in cached.images and cached.text_states is not None
        assert "pixels" in uncached.images and uncached.text_states is None
        actual, expected = (jax.tree.map(float, compute_losses(batch)) for batch in (cached, uncached))
        assert actual == pytest.approx(expected, rel=1e-5)


def test_flipped_groups_have_mirrored_pixels_boxes_and_words(models):
    model = models["pcan"]
    plain_loader, flipping_loader = (make_loader(model, "never", AugmentationConfig(p)) for p in (0.0, 1.0))
    plain, flipped = plain_loader(0), flipping_loader(0)
    all_inputs, _ = flipping_loader.plan_step(0)
    is_flipped = np.array([[inputs.view.is_flipped for inputs in all_inputs]])
    assert is_flipped.any()
    np.testing.assert_allclose(
        flipped.images["pixels"][is_flipped], plain.images["pixels"][is_flipped][:, :, ::-1], atol=1
    )
    np.testing.assert_allclose(
        flipped.targets["box"][is_flipped][..., 0], 1 - plain.targets["box"][is_flipped][..., 2], atol=1e-6
    )
    flipped_texts, plain_texts = (
        model.tokenizer.decode_batch(x.tokens[is_flipped][:, 0].tolist()) for x in (flipped, plain)
    )
    assert flipped_texts == list(map(mirror_text, plain_texts))


def test_cache_is_shared_by_content_and_is_not_filled_twice(models, capsys):
    polyformer, pcan = models["polyformer"], models["pcan"]
    cache = make_loader(polyformer).cache
    assert "Caching" in "".join(capsys.readouterr())
    same_backbones = pcan._replace(params=pcan.params | {name: polyformer.params[name] for name in ("vision", "text")})
    assert make_loader(same_backbones).cache == cache
    assert "Caching" not in "".join(capsys.readouterr())

    other_weights = polyformer.params | {"vision": jax.tree.map(lambda x: x + 1, polyformer.params["vision"])}
    other_size = dataclasses.replace(polyformer.config, image_size=24)
    for other_model in (polyformer._replace(params=other_weights), polyformer._replace(config=other_size)):
        other_cache = make_loader(other_model).cache
        assert other_cache.images != cache.images and other_cache.texts == cache.texts


def test_only_completely_frozen_backbones_with_finite_views_are_cached(models):
    assert make_loader(models["pcan"], frozen=("vision", "text.encoder")).cache.texts is None
    cache = make_loader(models["pcan"], augmentation=AugmentationConfig(color_jitter=0.1)).cache
    assert cache.images is None and cache.texts is not None


def test_outputs_that_no_step_reads_are_not_cached(models):
    model = models["polyformer"]
    assert make_loader(model, resume_step=STEP_COUNT).cache == BackboneCache()
    cache = make_loader(model._replace(config=replace_recipe(model.config, stage="refinement"))).cache
    assert cache.images is not None and cache.texts is None


def test_automatic_cache_needs_a_saving(models, monkeypatch):
    assert make_loader(models["pcan"], "auto").cache == BackboneCache()
    monkeypatch.setattr(backbone_caching, "CPU_FLOPS_PER_BYTE", 0)
    monkeypatch.setattr(backbone_caching, "MIN_SAVED_FLOPS", 0)
    assert make_loader(models["pcan"], "auto").cache.images is None  # no image is used twice
    monkeypatch.setattr(backbone_caching, "MIN_USES_PER_ENTRY", 1)
    assert make_loader(models["pcan"], "auto").cache.images is not None


def test_cache_that_does_not_fit_is_skipped_unless_it_is_required(models, monkeypatch, capsys):
    usage = shutil.disk_usage(".")._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match="XDG_CACHE_HOME"):
        make_loader(models["pcan"])
    for name in ("CPU_FLOPS_PER_BYTE", "MIN_SAVED_FLOPS", "MIN_USES_PER_ENTRY"):
        monkeypatch.setattr(backbone_caching, name, 0)
    assert make_loader(models["pcan"], "auto").cache == BackboneCache()
    assert "Training without a cache" in "".join(capsys.readouterr())
