"""PolyFormer and PCAN on a plain vision transformer, with the proposal head."""

import dataclasses

import numpy as np
import pytest
from helpers.tiny_models import SIGLIP_PCAN, SIGLIP_POLYFORMER, make_predictor, make_untrained_model

from refseg_jax import UserError
from refseg_jax.data.sources import open_dataset
from refseg_jax.models.modules import trace_parameter_shapes
from refseg_jax.models.registry import build_module, build_processor
from refseg_jax.training.optimizer import split_frozen

IMAGE = np.random.default_rng(0).integers(0, 256, (60, 100, 3), np.uint8)


@pytest.mark.slow
def test_polyformer_decodes_inside_a_given_box():
    predictor, box = make_predictor(make_untrained_model(SIGLIP_POLYFORMER)), (20, 10, 70, 40)
    result = predictor.predict(IMAGE, "red", box=box)
    np.testing.assert_allclose(result.box, box, atol=1e-3)
    vertices = np.concatenate(result.rings)  # the untrained refiner moves nothing
    assert len(vertices) and (vertices >= box[:2]).all() and (vertices <= box[2:]).all()


@pytest.mark.slow
@pytest.mark.parametrize("keep_aspect_ratio", [False, True])
def test_untrained_pcan_masks_lie_in_their_boxes(keep_aspect_ratio):
    config = dataclasses.replace(SIGLIP_PCAN, keep_aspect_ratio=keep_aspect_ratio, short_side=64, long_side=64)
    result = make_predictor(make_untrained_model(config)).predict(IMAGE, "red")
    rows, columns = np.nonzero(result.mask)
    x0, y0, x1, y1 = result.box
    assert len(rows) > 0.3 * (x1 - x0) * (y1 - y0)
    assert x0 - 3 <= columns.min() and columns.max() <= x1 + 3 and y0 - 3 <= rows.min() and rows.max() <= y1 + 3


@pytest.mark.parametrize("config", [SIGLIP_POLYFORMER, SIGLIP_PCAN], ids=["polyformer", "pcan"])
def test_plural_expression_trains_on_each_object_and_never_on_their_union(config):
    example = next(example for example in open_dataset("general_scenes:val") if len(example.targets) == 2)
    image_size, actual_boxes = (example.record.width, example.record.height) * 2, set()
    for seed in range(12):
        targets = build_processor(config).make_targets(example, 12, np.random.default_rng(seed))
        box = targets["points"][:2] if config.name == "polyformer" else targets["box"]
        actual_boxes.add(tuple((box.ravel() * image_size).round(2)))
    np.testing.assert_allclose(sorted(actual_boxes), sorted(tuple(target.box) for target in example.targets), atol=0.01)


def test_refinement_stage_trains_only_the_refiner():
    recipe = dataclasses.replace(SIGLIP_POLYFORMER.recipe, stage="refinement")
    config = dataclasses.replace(SIGLIP_POLYFORMER, recipe=recipe)
    trained, _ = split_frozen(trace_parameter_shapes(build_module(config)), config.frozen_modules)
    assert {name.split(".")[0] for name in trained} == {"refiner"}


def test_canvases_are_multiples_of_the_patch_size():
    config = dataclasses.replace(SIGLIP_PCAN, keep_aspect_ratio=True, aspect_ratios=(1.6,), pyramid_strides=(2, 4, 8))
    assert build_processor(config).canvas_sizes == [(24, 32), (32, 24), (32, 32)]


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (SIGLIP_PCAN, {"pyramid_strides": (4, 16)}, "each twice the one before"),
        (SIGLIP_PCAN, {"pyramid_strides": (2, 4)}, r"the backbone's \(8\)"),
        (SIGLIP_PCAN, {"aspect_ratios": (1.5,)}, "requires aspect_ratios"),
        (SIGLIP_POLYFORMER, {"box_first": False}, "replaces the decoder's box"),
        (SIGLIP_POLYFORMER, {"crop_size": 5}, "crop_size must be at most"),
    ],
)
def test_contradictory_settings_are_rejected(config, changes, message):
    with pytest.raises(UserError, match=message):
        dataclasses.replace(config, **changes)
