"""`refseg-prep masks`, and how a dataset and its evaluations report model-labelled masks."""

import json
import pickle
import shutil

import numpy as np
import pytest
from helpers.checkpoints import write_sam2
from helpers.label_files import HEIGHT, SQUARE, WIDTH, write_coco, write_image
from refseg_jax.data_prep import cli
from refseg_jax.data_prep.holdout import copy_with_val_split
from refseg_jax.data_prep.model_labels import mask_job

import refseg_jax
from refseg_jax.data.records import summarize_example
from refseg_jax.errors import UserError
from refseg_jax.evaluation.results import format_results, save_evaluation
from refseg_jax.evaluation.scoring import score_file
from refseg_jax.models.sam2.runner import BoxPrompt, Sam2Runner
from refseg_jax.structures import masks

IMAGE_COUNT = 9  # three chunks
CUP = {"segmentation": [SQUARE]}
PLATE = {"category_id": 2, "segmentation": [], "bbox": [20, 4, 10, 12]}


class FakeMaskSource:
    """Returns the top `image_size // 64` rows of the image for every box."""

    call_count = 0

    def __init__(self, model, image_size, dtype):
        self.name, self.fingerprint, self._row_count = f"fake at {image_size}", str(image_size), image_size // 64

    def segment_boxes(self, record, boxes):
        FakeMaskSource.call_count += 1
        mask = np.zeros((record.height, record.width), bool)
        mask[: self._row_count] = True
        return [masks.encode(mask) for _ in boxes]


def prepare_dataset(directory, annotations=(CUP, PLATE), *options, image_count=IMAGE_COUNT):
    names = [write_image(directory.parent / "source" / f"{index}.png").name for index in range(image_count)]
    source = write_coco(directory.parent / "source" / "coco.json", annotations, names)
    cli.main(["coco", str(source), str(directory), "--val-fraction", "0", *options])
    return directory


def add_masks(directory, *options):
    cli.main(["masks", str(directory), "--image-size", "512", *options])
    return refseg_jax.open_dataset(directory)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != "summary.txt"}


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """A dataset in which each image has a cup with a person's mask and a box-only plate."""
    monkeypatch.setattr("refseg_jax.data_prep.model_labels.mask_source.MaskSource", FakeMaskSource)
    monkeypatch.setattr(FakeMaskSource, "call_count", 0)
    return prepare_dataset(tmp_path / "dataset")


def test_only_box_only_objects_change(directory):
    cli.main(["boxes", str(directory), "--from-annotations"])
    original, original_files = refseg_jax.open_dataset(directory), read_files(directory)
    dataset = pickle.loads(pickle.dumps(add_masks(directory)))

    expected_mask = np.zeros((HEIGHT, WIDTH), bool)
    expected_mask[4:8, 20:30] = True  # the part of the top 8 rows that is inside the box
    for index, (example, before) in enumerate(zip(dataset, original, strict=True)):
        assert (example.id, example.expression, example.label) == (before.id, before.expression, before.label)
        np.testing.assert_array_equal(example.box, before.box)
        np.testing.assert_array_equal(example.prior_boxes, before.prior_boxes)
        np.testing.assert_array_equal(example.image, before.image)
        np.testing.assert_array_equal(example.mask, before.mask if example.label == "cup" else expected_mask)
        assert dataset.get_summary(index) == summarize_example(example.expression, example.target.parts)
    assert original_files.items() <= read_files(directory).items()
    assert dataset.compute_fingerprint() != original.compute_fingerprint()
    assert pickle.loads(pickle.dumps(original))[1].mask is None, "a running job's workers keep the old labels"


def test_shards_and_interruptions_compute_each_image_once(directory, tmp_path, monkeypatch):
    expected_fingerprint = add_masks(shutil.copytree(directory, tmp_path / "copy")).compute_fingerprint()
    assert add_masks(directory, "--shard", "1/2").model_labels == ""

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(mask_job, "write_manifest", interrupt)
        with pytest.raises(SystemExit):
            add_masks(directory, "--shard", "0/2")
    assert refseg_jax.open_dataset(directory)[1].mask is None
    assert add_masks(directory).compute_fingerprint() == expected_fingerprint
    assert FakeMaskSource.call_count == 2 * IMAGE_COUNT
    assert [path.name for path in (directory / "masks").iterdir() if path.is_dir()] == ["train"]


def test_other_masks_need_replace_and_overwrite_removes_them(directory):
    add_masks(directory)
    with pytest.raises(SystemExit, match="already has masks from fake at 512: add --replace"):
        add_masks(directory, "--image-size", "768")
    dataset = add_masks(directory, "--image-size", "768", "--replace")
    assert [example.mask.sum() for example in dataset[:2]] == [64, 80]
    assert (directory / "summary.txt").read_text().count("Model-labelled") == 1
    prepare_dataset(directory, (CUP, PLATE), "--overwrite")
    assert refseg_jax.open_dataset(directory).model_labels == ""


def test_empty_mask_leaves_its_object_box_only(directory, tmp_path, capsys):
    dataset = add_masks(prepare_dataset(tmp_path / "low", [PLATE, PLATE | {"category_id": 1, "bbox": [0, 12, 5, 5]}]))
    assert [example.mask is None for example in dataset[:2]] == [False, True]
    assert f"because a mask was empty: {IMAGE_COUNT}" in capsys.readouterr().out


def test_dataset_without_box_only_objects_is_unchanged(tmp_path, capsys):
    assert add_masks(prepare_dataset(tmp_path / "dataset", [CUP], image_count=1)).model_labels == ""
    assert "has no box-only objects" in capsys.readouterr().out


def test_page_summary_and_evaluation_name_the_model(directory, tmp_path):
    path = tmp_path / "predictions.json"
    path.write_text(json.dumps([{"id": "0.png:0", "segmentation": [SQUARE]}]))
    assert "model-labelled" not in format_results(score_file(path, refseg_jax.open_dataset(directory)).metrics)

    dataset = add_masks(directory)
    description = f"{IMAGE_COUNT} of the masks by fake at 512"
    evaluation = score_file(path, dataset)
    output_directory = save_evaluation(evaluation, dataset, tmp_path / "scores")
    assert json.loads((output_directory / "metrics.json").read_text())["model_labels"] == description
    assert f"model-labelled ({description})" in format_results(evaluation.metrics)
    assert f"model-labelled ({description})" in (output_directory / "report.html").read_text()

    cli.main(["show", str(directory)])
    page = (directory / "show.html").read_text()
    assert description in page
    assert page.count("model-labelled mask") == IMAGE_COUNT
    assert "by fake at 512" in (directory / "summary.txt").read_text()


def test_copy_with_val_split_keeps_the_masks_and_their_origin(directory, tmp_path):
    dataset = add_masks(directory)
    copy_with_val_split(dataset, tmp_path / "copy", 0.2)
    train, val = (refseg_jax.open_dataset(tmp_path / "copy", split) for split in ("train", "val"))
    assert (train.record_count, val.record_count) == (7, 2)
    copied_masks = {example.id: example.target.rle for example in [*train, *val]}
    assert copied_masks == {example.id: example.target.rle for example in dataset}
    assert val.model_labels == f"{IMAGE_COUNT} of the masks by fake at 512 in train and val"


@pytest.mark.parametrize("name", ["source.json", "table.npy", "objects.array_record"])
def test_truncated_store_is_reported(directory, name):
    add_masks(directory)
    path = directory / "masks" / "train" / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=name):
        refseg_jax.open_dataset(directory)


def test_masks_of_another_dataset_are_rejected(directory, tmp_path):
    add_masks(directory)
    other_directory = prepare_dataset(tmp_path / "other", [PLATE])
    shutil.copytree(directory / "masks", other_directory / "masks")
    with pytest.raises(UserError, match="the masks of another dataset"):
        refseg_jax.open_dataset(other_directory)


@pytest.mark.slow
def test_sam_runs_once_for_an_image_and_box_that_two_datasets_share(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model = tmp_path / "sam2"
    write_sam2(model)
    first = add_masks(prepare_dataset(tmp_path / "first", image_count=2), "--model", str(model))
    plate, runner = first[1], Sam2Runner(str(model), "float32", 512)
    features = runner.encode_image(plate.record.open_image())
    [(rle, _)] = runner.segment_boxes(features, [BoxPrompt(0, plate.box, (WIDTH, HEIGHT))], 1.5)
    np.testing.assert_array_equal(plate.mask[4:16, 20:30], masks.decode(rle)[4:16, 20:30])

    monkeypatch.delattr(Sam2Runner, "segment_boxes")
    second = add_masks(prepare_dataset(tmp_path / "second", [PLATE], image_count=2), "--model", str(model))
    assert second[0].target.rle == plate.target.rle
