"""PolyFormer's training stages, and the ablations of its paper."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import shapely
from helpers.goldens import SHARED
from helpers.processes import read_log, read_weights
from helpers.refer_files import prepare_refer
from helpers.tiny_models import (
    POLYFORMER,
    fit_one_batch,
    make_predictor,
    make_untrained_model,
    perturb_parameters,
    replace_recipe,
)

import refseg_jax
from refseg_jax import UserError, main
from refseg_jax.data.records import AnnotatedObject, Example, Record
from refseg_jax.models.polyformer.config import RefinementConfig
from refseg_jax.models.polyformer.loss import compute_sequence_loss
from refseg_jax.models.polyformer.sequence import END, PADDING, POINT, SEPARATOR
from refseg_jax.models.registry import build_processor
from refseg_jax.training.config import load_config
from refseg_jax.training.optimizer import make_schedule

SQUARE = np.array([[10.0, 10], [90, 10], [90, 90], [10, 90]])


@pytest.mark.parametrize(
    ("preset", "batch_size", "epochs", "box_weight", "class_weight"),
    [
        ("polyformer_b_pretrain", 1280, 20, 1, 0),
        ("polyformer_l_pretrain", 512, 20, 1, 0),
        *((f"polyformer_b{stage}", 1024, 100, 0.1, 5e-4) for stage in ("", "_referit")),
        *((f"polyformer_l{stage}", 512, 100, 0.1, 5e-4) for stage in ("", "_referit")),
    ],
)
def test_presets_match_the_official_scripts(preset, batch_size, epochs, box_weight, class_weight):
    config = load_config(preset)
    train, optimizer, recipe = config.train, config.optimizer, config.model.recipe
    assert (train.batch_size, train.epochs, train.expressions_per_image) == (batch_size, epochs, 1)
    assert (optimizer.name, optimizer.betas, optimizer.weight_decay, optimizer.backbone_factor) == (
        "adamw",
        (0.9, 0.999),
        0.01,
        1,
    )
    assert (optimizer.clip_norm, optimizer.epsilon) == pytest.approx((batch_size / 64, 1e-8 * batch_size / 64))
    assert (recipe.dropout, recipe.drop_path, recipe.vision_drop_path) == (0.1, 0.1, 0.2)
    learning_rates = [float(make_schedule(optimizer, 1000)(step)) for step in (29, 59, 530)]
    assert learning_rates == pytest.approx([2.5e-5, 5e-5, 2.5e-5])
    assert train.requires_init == config.model.emits_masks == ("pretrain" not in preset)

    # Every coordinate is off by 0.25, and the classes are equally likely.
    targets = jax.tree.map(lambda x: x[None], make_targets(config.model, [SQUARE]))
    tokens, points = targets["types"].shape[1], targets["points"] + 0.25
    loss = compute_sequence_loss(np.zeros((1, tokens, 3)), points, targets, np.array([True]), config.model)["loss"]
    assert loss == pytest.approx(0.25 * box_weight + (0.25 + class_weight * 7 * np.log(3) if class_weight else 0))


def make_targets(model_config, rings, seed=0, augment_probability=0.0):
    target = AnnotatedObject(np.array([10.0, 10, 190, 190]), None, rings)
    example = Example(Record("", b"", 200, 200, (), ()), "", "", (target,))
    processor = build_processor(replace_recipe(model_config, augment_probability=augment_probability))
    return processor.make_targets(example, 32 if model_config.emits_masks else 2, np.random.default_rng(seed))


def get_vertices(target):
    return (200 * target["points"][target["types"] == POINT][2:]).round(3)


ABLATIONS = {
    "classification": dataclasses.replace(POLYFORMER, coordinate_classes=8),
    "no ordering": replace_recipe(POLYFORMER, ordering=False),
    "no augmentation": replace_recipe(POLYFORMER, augment_probability=0.0),
    "no boxes": dataclasses.replace(POLYFORMER, box_first=False),
    "no separators": replace_recipe(POLYFORMER, separators=False),
    "codebook": dataclasses.replace(POLYFORMER, bins=7),
}


@pytest.mark.parametrize("name", ABLATIONS)
@pytest.mark.slow
def test_loss_decreases_for_each_ablation(name):
    model = make_untrained_model(ABLATIONS[name])
    first, *_, last = fit_one_batch(model)
    assert last["loss"] < 0.85 * first["loss"]
    assert (last["loss_box"] == 0) == (name == "no boxes")
    assert len(model.params["decoder"]["codebook"]) == 4 + (49 if name == "codebook" else 16)


def test_without_ordering_a_ring_has_any_first_vertex_and_direction():
    def collect_vertex_orders(model_config):
        return {get_vertices(make_targets(model_config, [SQUARE], seed)).tobytes() for seed in range(60)}

    assert (len(collect_vertex_orders(POLYFORMER)), len(collect_vertex_orders(ABLATIONS["no ordering"]))) == (1, 8)


def test_augmentation_gives_other_vertices_on_the_same_polygon():
    plain, augmented = (
        get_vertices(make_targets(POLYFORMER, [SQUARE], augment_probability=probability)) for probability in (0.0, 1.0)
    )
    assert len(augmented) > len(plain) == 4
    assert shapely.distance(shapely.points(augmented), shapely.LinearRing(SQUARE)).max() < 0.01


def test_without_separators_the_parts_are_one_ring():
    separated, joined = (
        make_targets(model_config, [SQUARE, SQUARE + 100]) for model_config in (POLYFORMER, ABLATIONS["no separators"])
    )
    assert separated["types"][:13].tolist() == [*[POINT] * 6, SEPARATOR, *[POINT] * 4, END, PADDING]
    assert joined["types"][:12].tolist() == [*[POINT] * 10, END, PADDING]
    assert np.array_equal(get_vertices(separated), get_vertices(joined))


def predict_with_random_weights(model_config):
    model, example = make_untrained_model(model_config), refseg_jax.open_dataset("scenes", "val")[0]
    params = perturb_parameters(model.params, 0.5)
    params["decoder"]["class_head"]["kernel"] *= 0  # so that every token is a point
    return make_predictor(model._replace(params=params)).predict(example.image, example.expression)


@pytest.mark.slow
def test_classified_coordinates_are_the_centers_of_their_classes():
    result = predict_with_random_weights(ABLATIONS["classification"])
    assert np.concatenate([result.box, *map(np.ravel, result.rings)]) % 12 == pytest.approx(6, abs=1e-4)


@pytest.mark.slow
def test_without_box_first_the_box_bounds_the_polygons():
    assert make_targets(ABLATIONS["no boxes"], [SQUARE])["points"][:2].tolist() == [[0, 0], [1, 1]]
    result = predict_with_random_weights(ABLATIONS["no boxes"])
    assert result.box == pytest.approx(shapely.MultiPoint(np.concatenate(result.polygons)).bounds)


def test_box_pretraining_can_precede_polygon_training_but_not_refinement():
    boxes = replace_recipe(POLYFORMER, stage="boxes")
    assert not ABLATIONS["no boxes"].inherit_from(boxes).box_first
    refiner = replace_recipe(dataclasses.replace(POLYFORMER, refinement=RefinementConfig(1, 1)), stage="refinement")
    with pytest.raises(UserError, match="source model that predicts polygons"):
        refiner.inherit_from(boxes)


@pytest.mark.shared
@pytest.mark.downloads
@pytest.mark.slow
def test_box_stage_then_polygon_stage_on_the_refcoco_sample(tmp_path):
    data = tmp_path / "refcoco"
    prepare_refer(SHARED / "data" / "refer", data, "--name", "refcoco")
    common = f"--config=polyformer_small --config.data.train={data}:train --config.data.eval={data}:val".split()
    common += ["--config.train.steps=6", "--config.train.batch_size=8", "--config.train.log_every=1"]
    common += ["--config.model.image_size=64", "--config.model.max_tokens=8"]  # so all targets have one shape
    box_run, polygon_run = tmp_path / "boxes", tmp_path / "polygons"
    main.main([*common, f"--workdir={box_run}", "--config.model.recipe.stage=boxes"])
    main.main([*common, f"--workdir={polygon_run}", f"--config.train.init_from={box_run}"])

    first, second = (json.loads((run / "eval/refcoco_val/metrics.json").read_text()) for run in (box_run, polygon_run))
    assert ("miou" in first, "miou" in second, "box_precision@0.5" in first) == (False, True, True)
    assert (read_log(box_run)[0]["loss_polygon"], read_log(polygon_run)[0]["loss_polygon"] > 0) == (0, True)
    # A few steps change each weight only slightly, so the second stage must have started from the first's weights.
    early, late = (read_weights(run)["decoder.codebook"] for run in (box_run, polygon_run))
    assert 0 < np.abs(late - early).max() < 0.02
    with pytest.raises(UserError, match="cannot segment a given box"):
        refseg_jax.load(box_run).predict(np.zeros((9, 9, 3), np.uint8), "it", box=[1, 1, 5, 5])
