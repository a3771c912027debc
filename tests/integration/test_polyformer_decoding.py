"""PolyFormer's decoding at inference: given boxes, attention maps, length limits and batch compaction."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.tiny_models import POLYFORMER, make_predictor, make_untrained_model, perturb_parameters
from PIL import Image

from refseg_jax import UserError
from refseg_jax.data.tokenization import tokenize_texts
from refseg_jax.models.polyformer import decoding
from refseg_jax.models.polyformer.model import Features, PolyFormer
from refseg_jax.models.polyformer.sequence import END, POINT, SEPARATOR
from refseg_jax.models.registry import build_module, build_processor
from refseg_jax.ops.platform import use_target_platform

IMAGE = np.random.default_rng(0).integers(0, 256, (37, 91, 3), np.uint8)


@pytest.fixture(scope="module")
def model():
    return make_untrained_model(POLYFORMER)


def make_biased_predictor(model, token_type, **config_changes):
    """Return a predictor for `model` whose class head always prefers `token_type`."""
    params = jax.tree.map(np.array, model.params)
    params["decoder"]["norm"]["bias"][:] = 1
    params["decoder"]["class_head"]["kernel"][:] = np.arange(3)[:, None] == token_type
    return make_predictor(model._replace(config=dataclasses.replace(model.config, **config_changes), params=params))


@pytest.mark.parametrize(("min_tokens", "vertex_count"), [(5, 3), pytest.param(6, 4, marks=pytest.mark.slow)])
def test_an_end_token_before_min_tokens_becomes_a_vertex(model, min_tokens, vertex_count):
    result = make_biased_predictor(model, END, min_tokens=min_tokens).predict(IMAGE, "red")
    assert [len(polygon) for polygon in result.polygons] == [vertex_count]
    assert not result.truncated


def test_reaching_max_tokens_sets_truncated(model):
    predictor = make_biased_predictor(model, POINT)
    result = predictor.predict(IMAGE, "red", max_tokens=9)
    assert [len(polygon) for polygon in result.polygons] == [7]
    assert result.truncated
    with pytest.raises(UserError, match=r"max_tokens .*2.*1024.*5000"):
        predictor.predict(IMAGE, "red", max_tokens=5000)


def test_a_separator_cannot_replace_a_box_corner(model):
    result = make_biased_predictor(model, SEPARATOR).predict(IMAGE, "red")
    assert (result.box > 0).all()
    assert (result.polygons, result.mask.any()) == ([], False)


@pytest.mark.slow
def test_decoding_a_given_box_matches_teacher_forcing_in_points_and_attention():
    model = make_untrained_model(dataclasses.replace(POLYFORMER, decoder_layers=2, min_tokens=7, max_tokens=7))
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.normal(x, 0.3).astype(np.float32), model.params)
    params["decoder"]["class_head"]["kernel"][:] = 0  # so every token is a point
    expressions, boxes = ["red", "blue"], [[10, 5, 60, 30], [40.5, -3, 200, 20]]

    results = make_predictor(model._replace(params=params)).predict(IMAGE, expressions, box=boxes)

    assert [result.box.tolist() for result in results] == [boxes[0], [40.5, 0, 91, 20]]
    points = np.array([np.concatenate([result.box.reshape(2, 2), *result.rings]) for result in results]) / (91, 37)
    pixels = build_processor(model.config).preprocess_image(Image.fromarray(IMAGE))["pixels"]

    def predict_points(module):
        features = module.encode_image({"pixels": np.stack([pixels] * 2)})
        memory = module.fuse_modalities(features, *tokenize_texts(model.tokenizer, expressions, 16))
        return module.teacher_force(memory, np.full((2, 7), POINT), points)[1]

    @jax.jit
    def run_teacher_forcing(params):
        return build_module(model.config).apply({"params": params}, method=predict_points, mutable="intermediates")

    expected_points, variables = run_teacher_forcing(params)
    assert np.allclose(expected_points[:, 2:], points[:, 2:], atol=1e-5)
    decoder = variables["intermediates"]["decoder"]
    weights = np.array([decoder[f"layers_{index}"]["cross_attention"]["attention"]["weights"][0] for index in range(2)])
    expected_attention = weights.mean((0, 2))[:, 2:, :16].reshape(2, 5, 4, 4)  # the mean over layers and heads
    assert np.allclose([result.attention for result in results], expected_attention, atol=1e-5)
    assert results[0].draw_attention().size == (3 * 404 - 4, 2 * 167 - 4)


@pytest.mark.slow
@pytest.mark.parametrize("platform", [None, "gpu"])  # their caches have different layouts
def test_rows_that_finish_in_a_compacted_batch_or_a_grown_cache_match_decoding_alone(platform, model, monkeypatch):
    monkeypatch.setattr(decoding, "MIN_SHORT_CACHE_BATCH_SIZE", 20)
    monkeypatch.setattr(decoding, "SHORT_CACHE_LENGTH", 4)

    class FixedLengthPolyFormer(PolyFormer):
        """Reads each row's minimum length from its first text token."""

        def get_min_lengths(self, tokens):
            return tokens[:, 0]

    params = jax.tree.map(np.array, perturb_parameters(model.params))
    params["decoder"]["norm"]["bias"][:] = 1
    params["decoder"]["class_head"]["kernel"][END] = 1  # so each row ends as early as it may
    variables = {"params": jax.device_put(params)}
    module = FixedLengthPolyFormer(model.config)
    rng = np.random.default_rng(0)
    lengths = rng.permutation([3] * 14 + [5, 6, 7, 8, 9, 12])
    feature_maps = rng.standard_normal((20, 4, 4, 16), np.float32)
    tokens = np.c_[lengths, rng.integers(4, 12, (20, 3))]

    @jax.jit
    def ground_expressions(feature_maps, tokens):
        inputs = Features(feature_maps, None), tokens, jnp.ones(tokens.shape, bool), None
        with use_target_platform(platform):
            return module.apply(variables, *inputs, method="ground_expressions")

    batch_outputs = ground_expressions(feature_maps, tokens)
    assert np.array_equal((batch_outputs["types"] == END).argmax(1), lengths % 12)  # the longest row is truncated
    for row, length in enumerate(lengths):
        for name, expected in ground_expressions(feature_maps[row, None], tokens[row, None]).items():
            np.testing.assert_allclose(batch_outputs[name][row, : length + 1], expected[0, : length + 1], atol=1e-5)
