"""`refseg-prep autolabel`, with a segmenter that finds squares by their color."""

import dataclasses
import shutil
import types

import numpy as np
import pillow_heif
import pytest
from helpers.fake_segmenter import CAPABILITIES, FakeSegmenter, make_plural_prediction
from helpers.label_files import write_file
from PIL import ExifTags, Image
from refseg_jax.data_prep import cli
from scipy import ndimage

import refseg_jax
from refseg_jax.data.storage.stored_dataset import list_split_files
from refseg_jax.inference.predictor import Predictor
from refseg_jax.structures.requests import Capabilities

CHANNELS = {"red": 0, "green": 1, "blue": 2}
SQUARE_BOXES = [[8, 8, 24, 24], [40, 16, 56, 32]]


def find_squares(image, expression):
    """Return each region that is bright in the channel `expression`, with a score that decreases from left to right."""
    regions = ndimage.find_objects(ndimage.label(np.asarray(image)[..., CHANNELS[expression]] > 170)[0])
    boxes = [[x.start, y.start, x.stop, y.stop] for y, x in regions]
    return make_plural_prediction(boxes, [1 - box[0] / 64 for box in boxes], image)


def draw_squares(seed, square_count=2):
    """Return a dark 64×48 image with red squares."""
    pixels = np.random.default_rng(seed).integers(0, 100, (6, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    for x0, y0, x1, y1 in SQUARE_BOXES[:square_count]:
        pixels[y0:y1, x0:x1] = 255, 0, 0
    return Image.fromarray(pixels)


def run_autolabel(images, output_directory, *options, phrases=("red", "blue")):
    """Return the examples of all splits by id, or None if the dataset is not written yet."""
    cli.main(["autolabel", str(images), str(output_directory), *phrases, *options])
    if not output_directory.exists():
        return None
    datasets = [refseg_jax.open_dataset(output_directory, split) for split in list_split_files(output_directory)]
    return {example.id: example for dataset in datasets for example in dataset}


@pytest.fixture
def segmenter(monkeypatch):
    segmenter = FakeSegmenter(find_squares, CAPABILITIES)
    monkeypatch.setattr(
        "refseg_jax.data_prep.model_labels.labelling_model.LabellingModel",
        lambda *_: types.SimpleNamespace(name="fake-model", fingerprint="0", predictor=Predictor(segmenter)),
    )
    return segmenter


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    for index in range(10):
        draw_squares(index, index % 3).save(tmp_path / "images" / f"{index}.png")
    return tmp_path / "images"


def test_dataset_has_instances_absent_expressions_and_a_val_split(segmenter, images, tmp_path, capsys):
    examples = run_autolabel(images, tmp_path / "out", phrases=["red", "blue", " RED"])
    for index in range(10):
        pair = [examples[f"{index}.png:{number}"] for number in range(2)]
        boxes = {example.expression: [target.box.tolist() for target in example.targets] for example in pair}
        assert boxes == {"red": SQUARE_BOXES[: index % 3], "blue": []}
    assert len(examples) == 20
    assert examples["2.png:0"].mask.sum() == 2 * 16 * 16
    val = refseg_jax.open_dataset(tmp_path / "out", "val")
    assert (val.record_count, val.model_labels) == (1, "all labels by fake-model")
    output = capsys.readouterr().out
    assert "Model-labelled: all labels by fake-model" in output
    assert "found in no image\n    blue" in output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["images", "out"]


def test_shards_give_the_same_dataset_and_label_each_image_once(segmenter, images, tmp_path):
    run_autolabel(images, tmp_path / "unsharded")
    assert run_autolabel(images, tmp_path / "sharded", "--shard", "1/2") is None
    copied_images = shutil.copytree(images, tmp_path / "copy", copy_function=shutil.copy)
    for _ in range(2):
        run_autolabel(copied_images, tmp_path / "sharded", "--shard", "0/2")
    assert len(segmenter.requests) == 20
    manifests = [(tmp_path / name / "refseg.json").read_text() for name in ("unsharded", "sharded")]
    assert manifests[0] == manifests[1]


def test_phone_directory(segmenter, tmp_path, capsys):
    directory = tmp_path / "DCIM"
    for name in ("100 APPLE", "été/b", "@eaDir", ".thumbnails"):
        (directory / name).mkdir(parents=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated_image = draw_squares(0).transpose(Image.Transpose.ROTATE_90)
    rotated_image.save(directory / "100 APPLE/IMG_1.JPG", exif=exif, quality=95, subsampling=0)
    pillow_heif.from_pillow(draw_squares(1)).save(directory / "100 APPLE/IMG_2.HEIC", quality=-1, chroma=444)
    for seed, name in enumerate(["été/b/IMG_1.JPG", "@eaDir/thumbnail.jpg", ".thumbnails/a.jpg"], 2):
        draw_squares(seed).save(directory / name, quality=95, subsampling=0)
    content = (directory / "été/b/IMG_1.JPG").read_bytes()
    for name, bad_content in {"0.jpg": b"", "1 cut.jpg": content[:700], "日.png": b"<html>", "IMG_2.MOV": b"0"}.items():
        write_file(directory / name, bad_content)
    write_file(directory / "._IMG_1.JPG", b"resource fork")
    (directory / "link.jpg").symlink_to("missing.jpg")

    examples = run_autolabel(directory, tmp_path / "out", phrases=["red"])
    assert sorted(examples) == ["100 APPLE/IMG_1.JPG:0", "100 APPLE/IMG_2.HEIC:0", "été/b/IMG_1.JPG:0"]
    for example in examples.values():
        assert [target.box.tolist() for target in example.targets] == SQUARE_BOXES
        np.testing.assert_array_equal(example.mask, example.image[..., 0] > 170)
    output = capsys.readouterr().out
    assert "4 × skipped as invalid" in output
    assert "1 × ignored: a file without an image suffix" in output


def test_min_score_and_a_model_without_masks(segmenter, images, tmp_path):
    segmenter.capabilities = Capabilities("fake", emits_masks=False)
    example = run_autolabel(images, tmp_path / "out", "--min-score", "0.5")["2.png:0"]
    assert ([target.box.tolist() for target in example.targets], example.mask) == (SQUARE_BOXES[:1], None)


def test_uncertain_phrase_is_neither_a_target_nor_absent(segmenter, images, tmp_path):
    def predict_with_presence(image, expression):
        prediction = find_squares(image, expression)
        return dataclasses.replace(prediction, presence=[0, 0.4, 0.99][len(prediction.instances)])

    def count_targets(*options):
        examples = run_autolabel(images, tmp_path / "out", "--overwrite", *options, phrases=["red"])
        return {int(example_id[0]): len(example.targets) for example_id, example in examples.items()}

    segmenter.predict = predict_with_presence
    assert count_targets() == {index: index % 3 for index in range(10) if index % 3 != 1}
    assert count_targets("--min-presence", "0.3") == {index: index % 3 for index in range(10)}


def test_other_dataset_is_replaced_only_with_overwrite(segmenter, images, tmp_path):
    run_autolabel(images, tmp_path / "out")
    with pytest.raises(SystemExit, match="--overwrite"):
        run_autolabel(images, tmp_path / "out", phrases=["red"])
    with pytest.raises(SystemExit, match="is not a dataset"):
        run_autolabel(images, images, "--overwrite")
    assert len(segmenter.requests) == 10
    assert len(run_autolabel(images, tmp_path / "out", "--overwrite", phrases=["red"])) == 10


def test_image_that_changed_after_its_shard_is_skipped(segmenter, images, tmp_path, capsys):
    draw_squares(0).save(images / "0.bmp")
    run_autolabel(images, tmp_path / "out", "--shard", "0/2")
    draw_squares(1, 1).save(images / "0.bmp")
    assert "0.bmp:0" not in run_autolabel(images, tmp_path / "out", "--shard", "1/2")
    assert "0.bmp has changed since it was labelled" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "phrase", "message"),
    [
        ("images", "blue", "found none of the phrases"),
        ("images", " ?", "must contain a word"),
        ("images/0.png", "red", "is not a directory"),
        ("notes", "red", "found no images"),
        ("corrupt", "red", "no image is readable"),
    ],
)
def test_invalid_input_writes_nothing(segmenter, images, tmp_path, source, phrase, message):
    write_file(tmp_path / "notes" / "a.txt", "text")
    write_file(tmp_path / "corrupt" / "a.jpg", "text")
    with pytest.raises(SystemExit, match=message):
        run_autolabel(tmp_path / source, tmp_path / "out", phrases=[phrase])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["corrupt", "images", "notes"]
