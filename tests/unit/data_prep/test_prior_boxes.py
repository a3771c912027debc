"""`refseg-prep boxes`."""

import functools
import json
import shutil

import pytest
from helpers import glip_files
from helpers.refer_files import make_dataset
from refseg_jax.data_prep import cli

import refseg_jax


def get_priors(directory, split="train"):
    return {
        example.id: (example.priors.boxes.tolist(), example.priors.scores.tolist())
        for example in refseg_jax.open_dataset(directory, split)
    }


def test_boxes_from_file_replace_boxes_from_annotations(tmp_path, capsys):
    directory = make_dataset(tmp_path / "d")
    file = tmp_path / "detections.json"
    cli.main(["boxes", str(directory), "--from-annotations"])
    assert get_priors(directory)["refcoco:100"] == ([[26, 6, 44, 28], [0, 24, 8, 30]], [1, 1])

    detections = [
        ("refcoco:100", [30, 1, 2, 3], 0.25),
        ("refcoco:100", [1, 1, 2, 3], 0.5),
        ("refcoco:101", [4, 4, 16, 15], 1),
        ("refcoco:110", [4, 4, 16, 15], 0.3),
    ]
    file.write_text(
        json.dumps([dict(zip(("id", "bbox", "score"), row, strict=True)) for row in detections]), "utf-8-sig"
    )
    with pytest.raises(SystemExit, match="already has boxes from annotations: add --replace"):
        cli.main(["boxes", str(directory), "--from", str(file)])
    capsys.readouterr()
    cli.main(["boxes", str(directory), "--from", str(file), "--replace"])
    assert get_priors(directory)["refcoco:100"] == ([[1, 1, 3, 4], [30, 1, 32, 4]], [0.5, 0.25])
    assert get_priors(directory)["refcoco:111"] == ([], [])
    assert get_priors(directory, "val")["refcoco:700"][1] == [1, 1], (
        "a split that the file does not mention keeps its boxes"
    )
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == [f"{1 / 24:.1%}"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"id": "refcoco:100"}, "must contain a list"),
        ([{"id": 100, "bbox": [1, 1, 2, 2], "score": 1}], "detection 1: the dataset has no expression 100"),
        ([{"id": "refcoco:100", "bbox": [1, 1, 2, 2]}], "'score' is missing"),
        ([{"id": "refcoco:100", "bbox": [1, 1, 2, 2], "score": 87}], "score must be in .*87"),
        ([{"id": "refcoco:100", "bbox": [1, 1, -2, 2], "score": 1}], "its bbox"),
    ],
)
def test_invalid_detection_file_is_rejected(tmp_path, content, message):
    (tmp_path / "detections.json").write_text(json.dumps(content))
    with pytest.raises(SystemExit, match=message):
        cli.main(["boxes", str(make_dataset(tmp_path / "d")), "--from", str(tmp_path / "detections.json")])
    assert not (tmp_path / "d" / "boxes").exists()


@pytest.mark.slow
def test_glip_gives_same_boxes_with_and_without_shards(tmp_path, monkeypatch):
    checkpoint = glip_files.write_official_checkpoint("mini", tmp_path / "glip.pth")
    monkeypatch.setattr("refseg_jax.models.glip.processor.SHORT_SIDE", 64)
    monkeypatch.setattr("refseg_jax.io.hub.load_official_tokenizer", lambda _: glip_files.make_caption_tokenizer())
    load_mini_detector = functools.partial(refseg_jax.load_detector, **glip_files.HEAD_COUNTS["mini"])
    monkeypatch.setattr("refseg_jax.inference.detectors.load_detector", load_mini_detector)
    unsharded = make_dataset(tmp_path / "unsharded", splits={"train": range(1, 7)})
    sharded = shutil.copytree(unsharded, tmp_path / "sharded")
    for directory, shard in [(unsharded, "0/1"), (sharded, "0/2"), (sharded, "1/2")]:
        cli.main(["boxes", str(directory), "--detector", str(checkpoint), "--shard", shard])
    assert get_priors(sharded) == get_priors(unsharded)
    assert all(boxes for boxes, _ in get_priors(unsharded).values())
