"""`BatchingSegmenter`: grouping, padding and compilation."""

import dataclasses

import numpy as np
import pytest
from helpers.goldens import SHARED
from helpers.refer_files import prepare_refer
from helpers.tiny_models import PCAN, POLYFORMER, make_predictor, make_untrained_model, perturb_parameters
from PIL import Image

from refseg_jax import open_dataset
from refseg_jax.evaluation.runner import evaluate
from refseg_jax.inference import batching
from refseg_jax.models.networks import base
from refseg_jax.models.networks.flax_network import FlaxNetwork, get_compiled_function
from refseg_jax.models.polyformer.config import PolyFormerConfig
from refseg_jax.structures.requests import Request, Response, SegmentOptions


@pytest.fixture(scope="module")
def model():
    model = make_untrained_model(POLYFORMER)
    return model._replace(params=perturb_parameters(model.params))


@pytest.fixture
def ground_calls(monkeypatch):
    """The shape of the tokens, and the names of the outputs, of each call of the compiled `ground_expressions`."""
    apply, calls = FlaxNetwork.apply, []

    def record_call(network, method, *inputs, **keywords):
        outputs = apply(network, method, *inputs, **keywords)
        if method == "ground_expressions":
            calls.append((inputs[1].shape, set(outputs)))
        return outputs

    monkeypatch.setattr(FlaxNetwork, "apply", record_call)
    return calls


@pytest.mark.parametrize(("is_cpu", "batch_size"), [(True, 2), pytest.param(False, 5, marks=pytest.mark.slow)])
def test_batches_that_span_images_give_one_response_for_each_request(model, is_cpu, batch_size, monkeypatch):
    monkeypatch.setattr(base, "is_cpu_backend", lambda: is_cpu)
    rng = np.random.default_rng(0)
    expressions = ["the red shape", "top", "the leftmost blue square", "hexagon"]
    expression_counts = [0, 3, 0, 1, 4, 0, 0]
    requests = []
    for index, count in enumerate(expression_counts):
        image = Image.fromarray(rng.integers(0, 256, (20 + count, 30, 3), np.uint8))
        requests.append(Request(image, expressions[:count], index))
    predictor = make_predictor(model, batch_size=batch_size)

    responses = list(predictor.segmenter.segment(requests, SegmentOptions()))

    assert [response.metadata for response in responses] == list(range(len(requests)))
    for request, response in zip(requests, responses, strict=True):
        for expression, prediction in zip(request.expressions, response.predictions, strict=True):
            np.testing.assert_allclose(prediction.box, predictor.predict(request.image, expression).box, atol=1e-3)
    assert list(predictor.segmenter.segment(requests[:1], SegmentOptions())) == [Response([], 0)]


def test_requests_with_and_without_boxes_can_alternate(model):
    image, given_boxes = Image.new("RGB", (20, 20), "red"), np.array([[5.0, 5, 15, 10]])
    requests = [Request(image, ["top"], None, boxes) for boxes in (None, given_boxes, None)]
    predictor = make_predictor(model, batch_size=4)
    boxes = [response.predictions[0].box for response in predictor.segmenter.segment(requests, SegmentOptions())]
    predicted_box = predictor.predict(image, "top").box
    np.testing.assert_allclose(boxes, [predicted_box, given_boxes[0], predicted_box], atol=1e-3)


def test_padding_does_not_exceed_the_batch_size(model, ground_calls):
    make_predictor(model, batch_size=3).predict(Image.new("RGB", (9, 9)), ["top"] * 6)
    assert [shape for shape, _ in ground_calls] == [(3, 8), (3, 8)]


def test_attention_maps_are_computed_only_on_request(model, ground_calls):
    segmenter, requests = make_predictor(model).segmenter, [Request(Image.new("RGB", (9, 9)), ["top"], None)]
    [[plain], [detailed]] = (
        next(segmenter.segment(requests, SegmentOptions(with_attention=flag))).predictions for flag in (False, True)
    )
    assert ["attention" in names for _, names in ground_calls] == [False, True]
    assert plain.attention is None and len(detailed.attention) == sum(map(len, detailed.rings))
    assert plain.score == pytest.approx(detailed.score)


@pytest.mark.slow
def test_stream_on_an_accelerator_has_one_shape(model, ground_calls, monkeypatch):
    monkeypatch.setattr(base, "is_cpu_backend", lambda: False)
    requests = [Request(Image.new("RGB", (9, 9)), ["top " * length] * 2, None) for length in (1, 1, 1, 1, 1, 12)]
    list(make_predictor(model, batch_size=5).segmenter.segment(requests, SegmentOptions()))
    assert [shape for shape, _ in ground_calls] == [(5, POLYFORMER.text.max_tokens)] * 3


@pytest.mark.slow
def test_images_of_several_aspect_ratios_are_predicted_as_they_are_alone():
    model = make_untrained_model(dataclasses.replace(PCAN, short_side=16, aspect_ratios=(2.0,)))
    segmenter = make_predictor(model._replace(params=perturb_parameters(model.params)), batch_size=2).segmenter
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(0, 256, shape, np.uint8)) for shape in [(20, 40, 3), (40, 20, 3)] * 2]
    requests = [Request(image, ["top"], index) for index, image in enumerate(images)]

    responses = list(segmenter.segment(requests, SegmentOptions()))

    assert [response.metadata for response in responses] == [0, 1, 2, 3]
    for image, response in zip(images, responses, strict=True):
        [alone] = segmenter.segment([Request(image, ["top", "top"], None)], SegmentOptions())
        np.testing.assert_allclose(response.predictions[0].box, alone.predictions[0].box, atol=1e-3)


@pytest.mark.slow
@pytest.mark.shared
def test_evaluating_refcoco_needs_at_most_8_compilations(tmp_path):
    def count_compilations():
        return get_compiled_function()._cache_size()

    text_config = dataclasses.replace(POLYFORMER.text, positions=64)
    model = make_untrained_model(dataclasses.replace(POLYFORMER, prompt=PolyFormerConfig.prompt, text=text_config))
    dataset = open_dataset(prepare_refer(SHARED / "data" / "refer", tmp_path / "refcoco"))
    initial_count = count_compilations()
    assert evaluate(batching.BatchingSegmenter(model), dataset).metrics["count"] == 346
    assert 2 <= count_compilations() - initial_count <= 8
