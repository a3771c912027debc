"""The additions of `polyformer_plus`: holes, vertex refinement and PCAN's auxiliary losses."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers.polyformer_files import write_official_checkpoint
from helpers.processes import read_weights
from helpers.tiny_models import (
    PCAN,
    POLYFORMER,
    fit_one_batch,
    make_predictor,
    make_run_config,
    make_untrained_model,
    replace_recipe,
)

import refseg_jax
from refseg_jax import UserError, cli
from refseg_jax.config.overrides import flatten_settings
from refseg_jax.models.bundle import read_model, save_model
from refseg_jax.models.contrastive.config import ContrastConfig
from refseg_jax.models.polyformer.config import RefinementConfig
from refseg_jax.runtime.sharding import make_mesh
from refseg_jax.training import trainer
from refseg_jax.training.config import DataConfig, load_config
from refseg_jax.training.initialization import initialize_model

REFINED = dataclasses.replace(
    POLYFORMER, refinement=RefinementConfig(passes=1, stages=1, channels=4, width=16, layers=1)
)


@pytest.mark.slow
def test_untrained_refiner_keeps_an_official_checkpoints_vertices(tmp_path):
    cli.main(["convert", str(write_official_checkpoint("mini", tmp_path / "mini.pt")), str(tmp_path / "mini")])
    config = load_config("polyformer_plus", {"train.init_from": str(tmp_path / "mini")})
    official, plus = read_model(tmp_path / "mini"), initialize_model(config, [], make_mesh())
    assert (official.config.holes, plus.config.holes, "refiner" in plus.params) == (False, True, True)
    image = np.random.default_rng(0).integers(0, 256, (70, 90, 3), np.uint8)
    before, after = (np.concatenate(make_predictor(model).predict(image, "a").rings) for model in (official, plus))
    assert len(before) > 3
    assert np.array_equal(before, after)


@pytest.mark.slow
def test_preset_initializes_from_any_polyformer_and_rejects_pcan(tmp_path):
    def initialize_from(model_config):
        save_model(make_untrained_model(model_config), tmp_path / model_config.name)
        config = load_config("polyformer_plus", {"train.init_from": str(tmp_path / model_config.name)})
        return initialize_model(config, [], make_mesh())

    assert initialize_from(POLYFORMER).config.refinement.stages == len(POLYFORMER.vision.depths) == 1
    three_passes = dataclasses.replace(REFINED, refinement=dataclasses.replace(REFINED.refinement, passes=3))
    assert initialize_from(three_passes).config.refinement == three_passes.refinement
    with pytest.raises(UserError, match="is a pcan model, not polyformer"):
        initialize_from(PCAN)


@pytest.mark.parametrize(("stage", "min_tokens"), [("outlines", 5), ("refinement", 6)])
def test_min_tokens_is_inherited_only_by_a_frozen_decoder(stage, min_tokens):
    config = dataclasses.replace(replace_recipe(REFINED, stage=stage), min_tokens=5)
    assert config.inherit_from(dataclasses.replace(POLYFORMER, min_tokens=6)).min_tokens == min_tokens


@pytest.mark.slow
def test_refiner_learns_to_remove_noise():
    first, *_, last = fit_one_batch(make_untrained_model(replace_recipe(REFINED, stage="refinement")), 60)
    assert last["loss_refinement"] < 0.7 * first["loss_refinement"]


@pytest.mark.slow
def test_refinement_stage_trains_only_the_refiner(tmp_path):
    model, plain, refined = make_untrained_model(POLYFORMER), tmp_path / "plain", tmp_path / "run"
    save_model(model, plain)
    config = make_run_config(replace_recipe(REFINED, stage="refinement"), init_from=str(plain))
    trainer.train(dataclasses.replace(config, data=DataConfig("scenes:train", workers=0)), refined)
    unchanged = flatten_settings(model.params)
    assert all(np.array_equal(x, unchanged[name]) for name, x in read_weights(refined).items() if "refiner" not in name)
    example = refseg_jax.open_dataset("scenes", "val")[0]
    before, after = (refseg_jax.load(run).predict(example.image, example.expression) for run in (plain, refined))
    assert np.array_equal(before.box, after.box)
    assert 0 < np.abs(np.concatenate(before.rings) - np.concatenate(after.rings)).max() < 20


@pytest.mark.slow
def test_alignment_loss_decreases_and_adds_no_parameters():
    # Without dropout, the untrained model gives the three slots similar states, and so similar logits.
    contrast = ContrastConfig(groups=2, boxes=3)
    model = make_untrained_model(replace_recipe(POLYFORMER, contrast=contrast, dropout=0.0, drop_path=0.0))
    first, *_, last = fit_one_batch(model)
    assert first["loss_alignment"] == pytest.approx(np.log(3), abs=0.3)
    assert last["loss_alignment"] < 0.5 * first["loss_alignment"]
    assert jax.tree.structure(model.params) == jax.tree.structure(make_untrained_model(POLYFORMER).params)
