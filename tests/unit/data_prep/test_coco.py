"""The COCO reader."""

import json

import numpy as np
import pytest
import shapely
from helpers.goldens import SHARED
from helpers.label_files import (
    HEIGHT,
    SQUARE,
    WIDTH,
    get_mask_areas,
    prepare_examples,
    write_coco,
    write_file,
    write_image,
)
from pycocotools import mask as coco_mask

DISTANT_SQUARE = [20, 2, 24, 2, 24, 6, 20, 6]  # covers 16 pixels


@pytest.mark.shared
def test_real_coco_masks_equal_pycocotools(prepare_source):
    source = SHARED / "data" / "coco" / "instances.json"
    content = json.loads(source.read_text())
    expected = {}
    images, categories = ({item["id"]: item for item in content[key]} for key in ("images", "categories"))
    for annotation in content["annotations"]:
        image = images[annotation["image_id"]]
        rle = coco_mask.frPyObjects(annotation["segmentation"], image["height"], image["width"])
        key = f"coco:{image['id']}", categories[annotation["category_id"]]["name"]
        expected.setdefault(key, []).append(coco_mask.merge(rle) if isinstance(rle, list) else rle)
    examples = prepare_source("coco", source)["train"]
    actual = {(example.record.source_id, example.expression): example for example in examples}
    assert {key for key, example in actual.items() if example.is_present} == expected.keys()
    assert len(actual) - len(expected) == 3 * len(images)
    for key, rles in expected.items():
        assert [target.rle["counts"] for target in actual[key].targets] == [rle["counts"].decode() for rle in rles]
        assert actual[key].target.rle["counts"] == coco_mask.merge(rles)["counts"].decode()


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ([{"image_id": "0", "category_id": 1.0, "id": "x"}], {"cup": 64}),
        ([{"segmentation": np.reshape(SQUARE, (4, 2)).tolist()}], {"cup": 64}),
        ([{"segmentation": [np.reshape(SQUARE, (4, 2)).tolist()]}], {"cup": 64}),
        ([{"segmentation": [[]], "bbox": ["2", "2", "8", "8"]}], {"cup": None}),
        ([{"expressions": " my mug "}, {"expressions": ["", None]}], {"my mug": 64, "cup": 64}),
        ([{"attributes": {"occluded": False, "Expression": "left one"}}], {"left one": 64}),
        (
            [{"expressions": ["Mug", "a"]}, {"expressions": ["mug"], "segmentation": [DISTANT_SQUARE]}],
            {"Mug": 80, "a": 64},
        ),
        ([{}, {"segmentation": None, "bbox": [20, 2, 4, 4]}], {"cup": None}),
        ([{}, {"category_id": 2, "segmentation": [[50, 0, 60, 0, 60, 9]]}], {"cup": 64}),
    ],
)
def test_annotation_variants_give_expected_masks(tmp_path, prepare_source, annotations, expected):
    write_image(tmp_path / "a.png")
    assert get_mask_areas(prepare_source("coco", write_coco(tmp_path / "c.json", annotations))["train"]) == expected


@pytest.mark.parametrize(
    ("annotation", "box"),
    [
        ({}, [2, 2, 10, 10]),
        ({"bbox": [30, 12, -18, -4], "segmentation": []}, [12, 8, 30, 12]),
        ({"bbox": [2, 10, 8, -8]}, [2, 2, 10, 10]),
        ({"bbox": [0, 0, 0, 0]}, [2, 2, 10, 10]),
        ({"bbox": [0.05, 0.1, 0.2, 0.4]}, [2, 2, 10, 10]),
        ({"bbox": [-5, 2, 50, 30], "segmentation": []}, [0, 2, WIDTH, HEIGHT]),
        ({"bbox": [10, 8, 10, 4], "segmentation": [], "attributes": {"rotation": 90.0}}, [13, 5, 17, 15]),
    ],
)
def test_boxes_are_repaired_clipped_and_rotated(tmp_path, prepare_source, annotation, box):
    write_image(tmp_path / "a.png")
    [example] = prepare_source("coco", write_coco(tmp_path / "c.json", [annotation], width=None, height=None))["train"]
    assert example.box == pytest.approx(box)


def test_polygon_is_clipped_and_its_mask_equals_pycocotools(tmp_path, prepare_source):
    ring = [-7.3, 5.1, 30.2, -9.4, 47.7, 26.6]
    write_image(tmp_path / "a.png")
    [example] = prepare_source("coco", write_coco(tmp_path / "c.json", [{"segmentation": [ring]}]))["train"]
    expected = shapely.Polygon(np.reshape(ring, (3, 2))) & shapely.box(0, 0, WIDTH, HEIGHT)
    assert (shapely.Polygon(example.polygons[0]) ^ expected).area < 1e-9
    assert example.box == pytest.approx(expected.bounds)
    assert np.array_equal(example.mask, coco_mask.decode(coco_mask.frPyObjects([ring], HEIGHT, WIDTH))[..., 0])


@pytest.mark.parametrize(
    "layout", ["{0}/_annotations.coco.json {0}/a.png", "annotations/instances_{0}.json images/{0}/a.png"]
)
def test_directory_layout_determines_splits(tmp_path, layout):
    for seed, name in enumerate(["Train", "valid", "test"]):
        labels, image = layout.format(name).split()
        write_image(tmp_path / "in" / image, seed)
        write_coco(tmp_path / "in" / labels, [{"expressions": [name]}])
    splits = prepare_examples("coco", tmp_path / "in", tmp_path / "out")
    assert {split: example.expression for split, [example] in splits.items()} == {
        "train": "Train",
        "val": "valid",
        "test": "test",
    }


@pytest.mark.parametrize(
    ("file", "split"),
    [
        ("eval.json", "val"),
        ("myValSet.json", "val"),
        ("test_rig_valid.json", "val"),
        ("val_images/c.json", "val"),
        ("test tubes/c.json", "train"),
    ],
)
def test_split_is_inferred_from_path(tmp_path, file, split):
    for name, text in (("train.json", "a"), (file, "b")):
        path = write_coco(tmp_path / "in" / name, [{"expressions": text}], [f"{text}.png"])
        write_image(path.with_name(f"{text}.png"))
    splits = prepare_examples("coco", tmp_path / "in", tmp_path / "out", "--val-fraction", 0)
    assert "b" in [example.expression for example in splits[split]]


def test_annotations_of_one_image_are_merged_across_files(tmp_path):
    write_image(tmp_path / "in" / "a.png")
    write_coco(tmp_path / "in" / "monday.json")
    write_coco(tmp_path / "in" / "tuesday.json", [{"segmentation": [DISTANT_SQUARE]}])
    [example] = prepare_examples("coco", tmp_path / "in", tmp_path / "out")["train"]
    assert get_mask_areas([example]) == {"cup": 64 + 16}


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        ({"segmentation": [], "bbox": [0.1, 0.2, 0.5, 0.5]}, "fractions"),
        ({"segmentation": [[0.1, 0.1, 0.9, 0.1, 0.9, 0.9]]}, "fractions"),
        ({"segmentation": [[0, 0, 1, 0, 1, 1.01, 0, 1]]}, "fractions"),
        ({"segmentation": [], "bbox": [0.7, 0.7, 0.5, 0.5]}, "fractions"),
        ({"segmentation": [[0, 1] * (WIDTH // 2)] * HEIGHT}, "bitmap"),
    ],
)
def test_normalized_coordinates_and_bitmaps_are_rejected(tmp_path, annotation, message):
    write_image(tmp_path / "a.png")
    with pytest.raises(SystemExit, match=message):
        prepare_examples("coco", write_coco(tmp_path / "c.json", [annotation]), tmp_path / "out")


def test_duplicate_category_id_is_rejected(tmp_path):
    content = json.loads(write_coco(tmp_path / "c.json").read_text())
    content["categories"].append({"id": 1, "name": "dog"})
    with pytest.raises(SystemExit, match="two categories have the id 1"):
        prepare_examples("coco", write_file(tmp_path / "c.json", content), tmp_path / "out")


def test_label_without_a_word_is_stored_and_reported(prepare_source, tmp_path, capsys):
    write_image(tmp_path / "a.png")
    assert (
        len(prepare_source("coco", write_coco(tmp_path / "a.json", [{"expressions": ["+", "★", "3"]}]))["train"]) == 3
    )
    assert "1 × kept: a label without a word" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "has no 'annotations'"),
        ({"annotations": [{"image_id": 0, "segments_info": []}]}, "panoptic segments"),
        ({"annotations": [{"image_id": 0, "caption": "a cup"}]}, "captions"),
    ],
)
def test_file_without_instances_is_ignored_unless_it_is_the_only_one(tmp_path, prepare_source, fields, message):
    write_image(tmp_path / "in" / "a.png")
    write_file(tmp_path / "in" / "other.json", {"images": [{"id": 0, "file_name": "a.png"}], **fields})
    with pytest.raises(SystemExit, match=message):
        prepare_source("coco", tmp_path / "in")
    write_coco(tmp_path / "in" / "c.json")
    assert get_mask_areas(prepare_source("coco", tmp_path / "in")["train"]) == {"cup": 64}


def test_path_field_distinguishes_images_with_one_file_name(tmp_path, prepare_source):
    names = ["a.png", "night/a.png"]
    expected = [write_image(tmp_path / name, seed).read_bytes() for seed, name in enumerate(names)]
    content = json.loads(write_coco(tmp_path / "c.json", names=names).read_text())
    for entry in content["images"]:
        entry.update(path=f"/datasets/yard/{entry['file_name']}", file_name="a.png")
    examples = prepare_source("coco", write_file(tmp_path / "c.json", content))["train"]
    assert [example.record.encoded_image for example in examples] == expected
