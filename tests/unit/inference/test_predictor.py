"""`Predictor`'s input validation and results, with a fake segmenter."""

import dataclasses
import io
import tempfile

import jax.numpy as jnp
import numpy as np
import pytest
from helpers.fake_segmenter import FakeSegmenter, make_plural_prediction, predict_center
from PIL import Image

from refseg_jax import UserError
from refseg_jax.inference.predictor import Predictor
from refseg_jax.structures import masks
from refseg_jax.structures.prediction import Prediction
from refseg_jax.structures.requests import Capabilities, Request

IMAGE = np.random.default_rng(0).integers(0, 256, (37, 91, 3), np.uint8)


@pytest.fixture
def predictor():
    return Predictor(FakeSegmenter())


@pytest.mark.parametrize("expression", ["", "  ", None, ["fine", 3], pytest.param("x" * 10_001, id="too-long")])
def test_an_invalid_expression_is_rejected(predictor, expression):
    with pytest.raises(UserError, match="expression"):
        predictor.predict(IMAGE, expression)
    assert not predictor.segmenter.requests


def test_an_expression_with_a_lone_surrogate_is_rejected(predictor):
    with pytest.raises(UserError, match="Unicode"):
        predictor.predict(IMAGE, "red \udce9")


def test_a_result_below_min_score_is_empty(predictor):
    original = predictor.predict(IMAGE, "the red square")
    at_threshold = predictor.predict(IMAGE, "the red square", min_score=original.score)
    assert (at_threshold.found, at_threshold.rle) == (True, original.rle)

    empty = predictor.predict(IMAGE, "the red square", min_score=original.score + 1e-6)
    assert (empty.found, empty.score, empty.polygons, empty.box.tolist()) == (False, original.score, [], [0] * 4)
    assert np.array_equal(empty.mask, np.zeros((37, 91), bool))
    assert np.array_equal(empty.draw(), IMAGE)  # the image is too narrow for this label


def test_min_score_outside_its_range_is_rejected(predictor):
    with pytest.raises(UserError, match=r"min_score must be in \[0, 1\], got 50"):
        predictor.predict(IMAGE, "red", min_score=50)


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ([1, 2, 3], "must be x0, y0, x1, y1"),
        ("1,2,3,4", "must be x0, y0, x1, y1"),
        ([[1, 2, 3, 4]] * 2, "one such row for each expression"),
        ([0, 0, np.nan, 9], "must be x0, y0, x1, y1"),
        ([30, 20, 10, 10], "x0 < x1"),
        ([100, 0, 120, 9], "outside the image of 91 × 37"),
    ],
)
def test_an_invalid_box_is_rejected(predictor, box, message):
    with pytest.raises(UserError, match=message):
        predictor.predict(IMAGE, "red", box=box)


def test_an_unreadable_image_raises_after_the_results_of_earlier_images(predictor, tmp_path):
    outputs = predictor.predict_each([IMAGE, tmp_path / "missing.jpg", IMAGE], ["red", "blue"])
    assert [result.expression for result in next(outputs)] == ["red", "blue"]
    with pytest.raises(UserError, match=r"missing\.jpg"):
        next(outputs)


@pytest.mark.parametrize("emits_masks", [True, False])
def test_an_empty_mask_is_not_found_unless_the_model_predicts_only_boxes(emits_masks):
    prediction = Prediction(np.array([1.0, 2, 30, 20]), masks.encode(np.zeros(IMAGE.shape[:2], bool)), 0.5)
    predictor = Predictor(FakeSegmenter(lambda *_: prediction, Capabilities("fake", emits_masks)))
    content = predictor.predict(IMAGE, "red").to_json()
    assert (content["found"], content["box"]) == (not emits_masks, [1, 2, 30, 20])


@pytest.mark.parametrize(
    ("min_score", "expected_scores", "expected_box", "expected_area"),
    [(0, [0.8, 0.4], [1, 2, 60, 30], 500), (0.5, [0.8], [40, 10, 60, 30], 400), (0.85, [], [0, 0, 0, 0], 0)],
)
def test_min_score_applies_to_each_instance(min_score, expected_scores, expected_box, expected_area):
    def predict(image, _):
        boxes = [[1, 2, 11, 12], [40, 10, 60, 30], [80, 5, 80, 9]]  # the last one has an empty mask
        return make_plural_prediction(boxes, [0.4, 0.8, 0.6], image, presence=0.7)

    result = Predictor(FakeSegmenter(predict)).predict(IMAGE, "squares", min_score=min_score)
    assert [instance.score for instance in result.instances] == expected_scores
    assert (result.box.tolist(), result.mask.sum()) == (expected_box, expected_area)
    assert (result.found, result.presence, result.score) == (bool(expected_scores), 0.7, 0.8)


def test_a_given_box_overrides_a_rejection():
    image = Image.fromarray(IMAGE)
    accepted = predict_center(image, "red")
    request = Request(image, ["red"], None, np.array([[1.0, 2, 30, 20]]))
    [prediction] = request.apply_boxes([dataclasses.replace(accepted, found=False)])
    assert (prediction.found, prediction.rle, prediction.box.tolist()) == (True, accepted.rle, [1, 2, 30, 20])


def test_attention_maps_are_requested_by_default(predictor):
    predictor.predict(IMAGE, "red")
    assert predictor.segmenter.options.with_attention
    predictor.predict(IMAGE, "red", with_attention=False)
    assert not predictor.segmenter.options.with_attention


def test_prefetched_files_keep_their_order_and_their_errors(predictor, tmp_path):
    paths = [tmp_path / f"{width}.png" for width in range(10, 16)]
    for path in paths[:-1]:
        Image.new("RGB", (int(path.stem), 8)).save(path)
    outputs = predictor.predict_each(paths, ["red"])
    assert [next(outputs)[0].image.width for _ in range(5)] == [10, 11, 12, 13, 14]
    with pytest.raises(UserError, match=r"15\.png"):
        next(outputs)


def test_predict_batch_returns_the_results_of_each_pair_in_one_stream(predictor):
    pairs = [(IMAGE, "dog"), (IMAGE[:20, :40], ["cup", "spoon"]), (IMAGE, []), (IMAGE[:8, :12], ("cat",))]
    dog, (cup, spoon), no_results, [cat] = predictor.predict_batch(iter(pairs))
    assert [result.expression for result in (dog, cup, spoon, cat)] == ["dog", "cup", "spoon", "cat"]
    assert (no_results, spoon.box.tolist(), cat.box.tolist()) == ([], [10, 5, 30, 15], [3, 2, 9, 6])
    assert len(predictor.segmenter.requests) == 4
    assert predictor.predict_batch([]) == []
    assert not predictor.predict_batch([(IMAGE, "dog")], min_score=0.95)[0].found


def test_every_image_type_gives_the_same_pixels(predictor, tmp_path):
    path, unrewound_buffer = tmp_path / "image.png", io.BytesIO()
    Image.fromarray(IMAGE).save(path)
    Image.fromarray(IMAGE).save(unrewound_buffer, "PNG")
    content = path.read_bytes()
    with path.open("rb") as file, tempfile.SpooledTemporaryFile() as upload:
        upload.write(content)
        sources = [path, str(path), content, bytearray(content), memoryview(content), file, file, upload]
        sources += [unrewound_buffer, Image.fromarray(IMAGE), IMAGE, jnp.asarray(IMAGE)]
        results = predictor.predict_batch((source, "dog") for source in sources)
        results += [result for source in sources for [result] in predictor.predict_each(source, "dog")]
        assert not file.closed
    assert [np.array_equal(result.image, IMAGE) for result in results] == [True] * 2 * len(sources)


def test_predict_each_accepts_a_stack_of_images(predictor):
    outputs = predictor.predict_each(np.stack([IMAGE, IMAGE[::-1]]), "dog")
    assert np.array_equal([result.image for [result] in outputs], [IMAGE, IMAGE[::-1]])


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("ab", "expected a pair"),
        ((IMAGE, "dog", "cat"), "expected a pair"),
        ((IMAGE, ["dog", " "]), "non-empty string"),
        ((b"text", "dog"), "not an image"),
        ((io.StringIO("text"), "dog"), 'open it with "rb"'),
        ((None, "dog"), "got NoneType"),
    ],
)
def test_an_invalid_pair_is_reported_by_index_before_any_prediction(predictor, pair, message):
    with pytest.raises(UserError, match=rf"pairs\[1\]: .*{message}"):
        predictor.predict_batch([(IMAGE, "dog"), pair])
    assert not predictor.segmenter.requests
