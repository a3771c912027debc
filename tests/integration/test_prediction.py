"""`Predictor` with tiny PolyFormer and PCAN networks."""

import pickle

import numpy as np
import pytest
from helpers.refer_files import make_dataset
from helpers.tiny_models import PCAN, POLYFORMER, make_predictor, make_untrained_model, perturb_parameters
from PIL import Image

from refseg_jax import UserError, open_dataset
from refseg_jax.evaluation.runner import evaluate
from refseg_jax.models.networks.flax_network import FlaxNetwork
from refseg_jax.models.registry import build_processor

IMAGE = np.random.default_rng(0).integers(0, 256, (37, 91, 3), np.uint8)
EXPRESSIONS = ["the red square", "the leftmost " * 6 + "shape", "blue", "the top corner", "green green"]


@pytest.fixture(scope="module", params=[POLYFORMER, PCAN], ids=lambda config: config.name)
def model(request):
    model = make_untrained_model(request.param)
    return model._replace(params=perturb_parameters(model.params))


def test_a_list_of_expressions_encodes_the_image_once_and_matches_single_calls(model, monkeypatch):
    apply, methods = FlaxNetwork.apply, []

    def record_call(network, method, *inputs, **keywords):
        methods.append(method)
        return apply(network, method, *inputs, **keywords)

    monkeypatch.setattr(FlaxNetwork, "apply", record_call)
    results = make_predictor(model, batch_size=4).predict(IMAGE, EXPRESSIONS)
    assert methods.count("encode_image") == 1
    assert len({tuple(result.box) for result in results}) == len(EXPRESSIONS)

    predictor = make_predictor(model)
    for expression, result in zip(EXPRESSIONS, results, strict=True):
        assert np.allclose(predictor.predict(Image.fromarray(IMAGE), expression).box, result.box, atol=1e-3)
        assert (result.mask.shape, result.mask.dtype) == ((37, 91), bool)
        assert (result.box[:2] <= result.box[2:]).all()
        assert all(polygon.ndim == 2 and len(polygon) >= 3 for polygon in result.polygons)
        assert 0 <= result.score <= 1
    assert predictor.predict(IMAGE, []) == []


def test_words_outside_the_vocabulary_cause_a_warning_at_the_call_site(model):
    with pytest.warns(UserWarning, match="not in the model's vocabulary: dog, on") as caught_warnings:
        make_predictor(model).predict(IMAGE, "the red dog on top")
    assert caught_warnings.pop(UserWarning).filename == __file__


@pytest.mark.slow
def test_bfloat16_is_close_to_float32(model):
    float32_box = make_predictor(model, "float32").predict(IMAGE, EXPRESSIONS[0]).box
    bfloat16_box = make_predictor(model, "bfloat16").predict(IMAGE, EXPRESSIONS[0]).box
    assert 0 < np.abs(float32_box - bfloat16_box).max() < 1


def test_masks_have_the_image_shape_at_extreme_aspect_ratios(model):
    predictor = make_predictor(model)
    for shape in [(1, 1), (2, 900), (900, 2)]:
        assert predictor.predict(np.zeros((*shape, 3), np.uint8), EXPRESSIONS[0]).mask.shape == shape


def test_an_expression_over_the_token_limit_is_rejected(model):
    predictor = make_predictor(model)
    longest_expression = "red " * 14  # with two special tokens, it fills the 16 positions
    assert predictor.predict(IMAGE, longest_expression).expression == longest_expression
    with pytest.raises(UserError, match="token limit"):
        predictor.predict(IMAGE, "red " * 15)


def test_polyformer_word_limit_is_80():
    processor = build_processor(POLYFORMER)
    assert processor.fits_word_limit("a-b " * 40)
    assert not processor.fits_word_limit("a-b " * 40 + "c")


@pytest.mark.slow
def test_evaluation_predictions_hold_no_image_or_attention(model, tmp_path):
    dataset = open_dataset(make_dataset(tmp_path / "dataset"))
    predictions = evaluate(make_predictor(model).segmenter, dataset).predictions
    assert all(prediction.attention is None for prediction in predictions)
    assert max(len(pickle.dumps(prediction)) for prediction in predictions) < dataset[0].image.nbytes / 2


def test_pcan_rejects_a_given_box_and_has_no_attention():
    predictor = make_predictor(make_untrained_model(PCAN))
    assert not predictor.capabilities.emits_attention
    with pytest.raises(UserError, match="a pcan model cannot segment a given box"):
        predictor.predict(IMAGE, "red", box=[1, 2, 3, 4])
