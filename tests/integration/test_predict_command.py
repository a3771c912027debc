"""`refseg predict`."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
from helpers.fake_segmenter import FakeSegmenter, make_plural_prediction
from helpers.tiny_models import POLYFORMER, make_untrained_model, perturb_parameters
from PIL import Image

import refseg_jax
from refseg_jax.cli import main
from refseg_jax.inference import loading
from refseg_jax.inference.image_paths import find_image_paths
from refseg_jax.inference.predictor import Predictor
from refseg_jax.models.bundle import save_model
from refseg_jax.structures.requests import Capabilities


@pytest.fixture(autouse=True)
def image_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images/more").mkdir(parents=True)
    for index, name in enumerate(["a.jpg", "a.PNG", "b [1].png", "more/a.jpg"]):
        pixels = np.random.default_rng(index).integers(0, 256, (60 + index, 80, 3), np.uint8)
        Image.fromarray(pixels).save(f"images/{name}")
    for name in ["notes.txt", "._a.jpg"]:
        Path("images", name).write_text("not an image")


@pytest.fixture
def fake_segmenter(monkeypatch):
    """Make the command load this segmenter for any model name."""
    segmenter = FakeSegmenter(capabilities=Capabilities("fake", emits_attention=True, accepts_boxes=True))
    monkeypatch.setattr(loading, "load", lambda *_, **__: Predictor(segmenter))
    return segmenter


def read_saved_results():
    return {path: json.loads(path.read_text()) for path in Path("out").glob("*.json")}


def test_a_corrupt_image_is_skipped_and_the_other_results_match_the_python_api(capsys):
    model = make_untrained_model(POLYFORMER)
    params = perturb_parameters(model.params, 0.3)
    params["decoder"]["class_head"]["kernel"] *= 0  # so every token is a point
    save_model(model._replace(params=params), Path("model"))
    Path("images/a corrupt.jpg").write_bytes(Path("images/a.jpg").read_bytes()[:900])

    with pytest.raises(SystemExit, match="1 of 4 images could not be read"):
        main(["predict", "model", "images", "red", "blue", "--attention", "--format", "coco"])

    assert "skipped: cannot read the image images/a corrupt.jpg" in capsys.readouterr().err
    saved_results = read_saved_results()
    assert len({(content["image"], content["expression"]) for content in saved_results.values()}) == 6
    predictor = refseg_jax.load("model")
    for path, content in saved_results.items():
        expected = predictor.predict(content["image"], content["expression"])
        assert np.allclose(content["box"], expected.box, atol=1e-3)
        assert expected.mask.any()
        assert np.array_equal(Image.open(path.with_suffix(".mask.png")), expected.mask * 255)
        assert Image.open(path.with_suffix(".jpg")).size == expected.image.size
        assert Image.open(path.with_suffix(".attention.jpg")).width == 4 * 404 - 4
    assert len(json.loads(Path("out/coco/annotations.json").read_text())["annotations"]) == 6


def test_a_second_run_overwrites_nothing_and_special_characters_are_escaped(fake_segmenter, capsys):
    expressions = ["red/blue", "Red blue", "../../x", "<b>'\"", "=1+1", "\x1b[2Jred", "собака" * 90, "собака" * 91]
    command = ["predict", "model", "images/a.jpg", *expressions, "--format", "labelme"]
    main(command)
    first_run_files = {path: path.read_bytes() for path in Path("out").rglob("*.*")}
    main(command)
    assert first_run_files == {path: path.read_bytes() for path in first_run_files}
    assert len(list(Path("out").rglob("*.*"))) == 2 * len(first_run_files)
    assert sorted(content["expression"] for content in read_saved_results().values()) == sorted(2 * expressions)
    assert "\x1b" not in capsys.readouterr().out


def test_box_option_sets_the_saved_box(fake_segmenter):
    main(["predict", "model", "images/a.jpg", "red", "--box", "1", "2", "30", "40"])
    assert read_saved_results()[Path("out/a_red.json")]["box"] == [1, 2, 30, 40]


def test_a_result_below_min_score_is_saved_empty(fake_segmenter):
    main(["predict", "model", "images/a.jpg", "red", "--min-score", "1", "--attention", "--format", "yolo"])
    content = read_saved_results()[Path("out/a_red.json")]
    assert (content["found"], content["polygons"]) == (False, [])
    assert Path("out/yolo/labels/a.txt").read_text() == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["images/c.jpg", "red"], "images/c.jpg: No such file"),
        (["images/*.gif", "red"], "found no images in images/"),
        (["images/a.jpg", "more/*.jpg", "red"], "found no images in more/"),
        ([".", "red"], "For its subdirectories"),
        (["images/a.jpg", "images/a.PNG"], "put an expression after the images"),
        (["images/a.jpg", "red " * 99], "token limit"),
    ],
)
def test_invalid_input_writes_nothing(fake_segmenter, arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["predict", "model", *arguments])
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--min-score=3", "must be a number in [0, 1], got 3"),
        ("--min-score=high", "must be a number in [0, 1], got high"),
        ("--out=gs://bucket/out", "must be a local directory"),
    ],
)
def test_an_invalid_option_value_is_a_usage_error(option, message, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["predict", "model", "images", "red", option])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capabilities", "option", "message"),
    [
        (Capabilities("pcan"), "--attention", "--attention needs PolyFormer, and model is a pcan model"),
        (Capabilities("polyformer", emits_masks=False), "--format=coco", "trained on boxes alone"),
    ],
)
def test_an_option_that_the_model_does_not_support_is_rejected(fake_segmenter, capabilities, option, message):
    fake_segmenter.capabilities = capabilities
    with pytest.raises(SystemExit, match=message):
        main(["predict", "model", "images", "red", option])


@pytest.mark.parametrize("output_directory", ["images", "images/out"])
def test_earlier_output_is_not_read_as_input(fake_segmenter, output_directory):
    expected = find_image_paths(["images/**/*"], Path(output_directory))
    main(["predict", "model", "images/a.jpg", "red", "--out", output_directory, "--format", "coco"])
    assert find_image_paths(["images/**/*"], Path(output_directory)) == expected


@pytest.mark.parametrize(
    "exif",
    [
        b"Exif\0\0not a TIFF header",
        # Orientation 6, and XResolution stored as a string instead of a rational.
        b"Exif\0\0II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 274, 3, 1, 6, 282, 2, 3, b"72", 0),
    ],
)
def test_malformed_exif_does_not_end_an_export(fake_segmenter, exif):
    for name in ("0.jpg", "1.png"):
        Image.new("RGB", (40, 30), "red").save(f"images/{name}", exif=exif)
    main(["predict", "model", "images", "red", "--format", "coco"])
    entries = json.loads(Path("out/coco/annotations.json").read_text())["images"]
    assert len(entries) == 5
    for entry in entries:
        assert Image.open(f"out/coco/images/{entry['file_name']}").size == (entry["width"], entry["height"])


def test_instances_and_absent_phrases_are_printed_and_exported(fake_segmenter, capsys):
    def predict(image, expression):
        found = expression == "dogs"
        boxes = [[1, 2, 11, 12], [40, 10, 60, 30]]
        return make_plural_prediction(boxes, [0.4, 0.8], image, found=found, presence=0.9 if found else 0.1)

    fake_segmenter.predict = predict
    main(["predict", "model", "images/a.jpg", "dogs", "unicorn", "--format", "coco"])
    assert capsys.readouterr().out.splitlines()[:4] == [
        "dogs: 2 instances, box [1.0, 2.0, 60.0, 30.0], score 0.80, presence 0.90 -> out/a_dogs.jpg",
        "  1: box [40.0, 10.0, 60.0, 30.0], score 0.80",
        "  2: box [1.0, 2.0, 11.0, 12.0], score 0.40",
        "unicorn: not found, score 0.80, presence 0.10 -> out/a_unicorn.jpg",
    ]
    annotations = json.loads(Path("out/coco/annotations.json").read_text())["annotations"]
    assert [annotation["bbox"] for annotation in annotations] == [[40, 10, 20, 20], [1, 2, 10, 10]]
    assert not fake_segmenter.options.with_attention
