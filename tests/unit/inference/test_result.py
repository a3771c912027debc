"""Drawing and saving a `Result`."""

import io
import json
import weakref

import numpy as np
import pytest
from helpers.fake_segmenter import make_box_prediction, make_plural_prediction
from PIL import Image

from refseg_jax import UserError
from refseg_jax.inference.result import Result
from refseg_jax.io.images import IMAGE_SUFFIXES, open_image
from refseg_jax.structures import masks
from refseg_jax.structures.prediction import Prediction
from refseg_jax.visualization.overlays import INSTANCE_COLORS


@pytest.fixture
def result():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (37, 91, 3), np.uint8))
    return Result.from_prediction(make_box_prediction([10, 5, 60, 30], image), "the red square", image)


def test_saving_to_an_image_path_writes_the_overlay(result, tmp_path):
    assert not np.array_equal(result.draw(), result.image)
    assert np.array_equal(Image.open(result.save(tmp_path / "new" / "a.PNG")), result.draw())


def test_saving_to_a_directory_writes_numbered_overlays_masks_and_json(result, tmp_path):
    assert [result.save(tmp_path).name for _ in range(2)] == ["the_red_square.jpg", "the_red_square_2.jpg"]
    assert np.array_equal(Image.open(tmp_path / "the_red_square.mask.png"), result.mask * 255)
    assert json.loads((tmp_path / "the_red_square.json").read_text()) == result.to_json()


def test_a_notebook_shows_a_scaled_png(result):
    assert Image.open(io.BytesIO(result._repr_png_()), formats=["PNG"]).size == (640, 260)


def test_drawing_attention_needs_attention_maps(result):
    with pytest.raises(UserError, match="no attention maps"):
        result.draw_attention()


@pytest.mark.parametrize("box", [(0, 0, 20, 20), (380, 280, 400, 300)])
def test_overlay_shows_the_complete_label_wherever_the_box_is(box):
    def draw_pixels(expression, score):
        image, rle = Image.new("RGB", (400, 300), "white"), masks.rasterize_polygons([], 300, 400)
        return np.asarray(Result(np.array(box, float), rle, score, expression=expression, image=image).draw())

    overlay = draw_pixels("a dog by the gate", 0.51)
    assert not np.array_equal(overlay, draw_pixels("e dog by the gate", 0.51))
    assert not np.array_equal(overlay, draw_pixels("a dog by the gate", 0.52))


def test_saving_to_a_json_path_writes_the_json(result, tmp_path):
    assert json.loads(result.save(tmp_path / "new" / "result.json").read_text()) == result.to_json()


@pytest.mark.parametrize("suffix", IMAGE_SUFFIXES)
def test_saving_to_any_image_suffix_writes_that_file(result, tmp_path, suffix):
    path = result.save(tmp_path / f"a{suffix}")
    assert (path, open_image(path).size) == (tmp_path / f"a{suffix}", result.image.size)


@pytest.mark.parametrize("name", ["run.v2", "threshold-0.5", "results.final", "new.json/", "existing.png"])
def test_a_directory_name_may_contain_a_dot(result, tmp_path, name):
    (tmp_path / "existing.png").mkdir()
    assert result.save(f"{tmp_path}/{name}") == tmp_path / name / "the_red_square.jpg"


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.npy", "a.pdf"])
def test_saving_to_another_file_type_is_rejected(result, tmp_path, name):
    with pytest.raises(UserError, match="cannot save a result as"):
        result.save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_result_does_not_retain_its_decoded_mask(result, tmp_path):
    result.save(tmp_path)
    assert result.mask.sum() == 50 * 25
    mask_reference = weakref.ref(result.mask)
    assert mask_reference() is None


def make_plural_result(**fields):
    image = Image.new("RGB", (400, 300), "black")
    prediction = make_plural_prediction([[20, 100, 120, 200], [250, 150, 350, 280]], [0.6, 0.9], image, **fields)
    return Result.from_prediction(prediction, "the dogs", image)


def test_json_has_each_instance_and_their_union():
    content = json.loads(json.dumps(make_plural_result(presence=0.75).to_json()))
    assert (content["found"], content["presence"], content["box"]) == (True, 0.75, [20, 100, 350, 280])
    best, other = content["instances"]
    assert (best["score"], best["polygons"]) == (0.9, [[[250, 150], [350, 150], [350, 280], [250, 280]]])
    assert (other["box"], other["holes"]) == ([20, 100, 120, 200], [])
    areas = [masks.decode(item["segmentation"]).sum() for item in (content, best, other)]
    assert areas == [23_000, 13_000, 10_000]


def test_overlay_draws_each_instance_in_its_own_color_without_the_enclosing_box():
    overlay = make_plural_result().draw()
    assert (overlay.getpixel((300, 280)), overlay.getpixel((70, 200))) == INSTANCE_COLORS[:2]
    assert overlay.getpixel((70, 280)) == (0, 0, 0)


def test_absent_phrase_has_no_instance_in_the_json_or_the_overlay():
    result = make_plural_result(presence=0.25, found=False)
    content = result.to_json()
    assert (content["found"], content["presence"], content["instances"], content["polygons"]) == (False, 0.25, [], [])
    assert not np.asarray(result.draw())[30:].any()  # below the label


def test_supervision_reads_annotates_and_merges_the_detections(result):
    supervision = pytest.importorskip("supervision")
    image, boxes = result.image, [[40, 10, 60, 30], [1, 2, 11, 12]]
    plural = Result.from_prediction(make_plural_prediction(boxes, [0.75, 0.5], image), "squares", image)
    absent = Result.from_prediction(make_box_prediction(boxes[0], image), "cat", image, min_score=1)
    assert absent.to_supervision().is_empty()

    detections = supervision.Detections.merge([r.to_supervision(i) for i, r in enumerate([plural, absent, result])])
    assert detections.xyxy.tolist() == [*boxes, [10, 5, 60, 30]]
    assert detections.area.tolist() == [400, 100, 1250]
    assert (detections.confidence[:2].tolist(), detections.class_id.tolist()) == ([0.75, 0.5], [0, 0, 2])
    assert detections["class_name"].tolist() == ["squares", "squares", "the red square"]
    annotated = supervision.MaskAnnotator().annotate(np.zeros((37, 91, 3), np.uint8), detections)
    assert np.array_equal(annotated.any(-1), plural.mask | result.mask)
    assert supervision.LabelAnnotator().annotate(np.zeros((37, 91, 3), np.uint8), detections).any()


def test_detections_of_a_box_only_model_have_no_mask(result):
    pytest.importorskip("supervision")
    prediction = Prediction(result.box, masks.encode(np.zeros((37, 91), bool)), 0.5)
    detections = Result.from_prediction(prediction, "red", result.image, emits_masks=False).to_supervision()
    assert (detections.mask, detections.area.tolist()) == (None, [1250])
