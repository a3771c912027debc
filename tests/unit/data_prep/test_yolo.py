"""The YOLO reader."""

import pytest
from helpers.label_files import get_mask_areas, prepare_examples, write_file, write_image

POLYGON_AND_BOX_LINES = "0 .05 .1 .25 .1 .25 .5 .05 .5\r\n\r\n1.0\t0.5 0.5 0.25 0.5 \r\n"


def write_yolo(root, files):
    for number in range(4):
        write_image(root / "images" / f"p{number}.png")
        write_file(root / "labels" / f"p{number}.txt", "0 .5 .5 .25 .5")
    for name, content in {"classes.txt": "cup", **files}.items():
        write_file(root / name, content)
    return root


@pytest.mark.parametrize(
    ("source", "images", "labels", "files"),
    [
        ("", "images/{}", "labels/{}", {"data.yaml": "path: ../datasets/x\nnames:\n  0: cup\n  1: no"}),
        (
            "data.yaml",
            "{}/images",
            "{}/labels",
            {"data.yaml": "val: ../valid/images\nnames: [cup, no]", "README.txt": "x"},
        ),
        ("", "{}", "{}", {"classes.txt": "\ufeffcup\r\nno\r\n"}),
        ("", "obj_{}_data", "obj_{}_data", {"obj.names": "cup\nno", "train.txt": "data/obj_train_data/train.JPG"}),
        ("", "obj", "obj", {"obj.names": "cup\nno", "test.txt": "", "val.txt": "data/obj/valid.JPG"}),
        ("labels", "images/{}", "labels/{}", {"classes.txt": "cup\nno"}),
        ("", "images/{}", "labels/{}", {"classes.txt": "0 cup\n1: no"}),
        ("", "images", "labels", {"d.yml": "val: held.txt\nnames: [cup, no]", "held.txt": "./images/valid.JPG\n"}),
    ],
)
def test_layouts_give_splits_and_class_names(tmp_path, source, images, labels, files):
    for name in ("train", "valid"):
        write_image(tmp_path / "in" / images.format(name) / f"{name}.JPG")
        write_file(tmp_path / "in" / labels.format(name) / f"{name}.txt", POLYGON_AND_BOX_LINES)
    for name, content in files.items():
        write_file(tmp_path / "in" / name, content)
    splits = prepare_examples("yolo", tmp_path / "in" / source, tmp_path / "out")
    assert [get_mask_areas(splits[name]) for name in ("train", "val")] == [{"cup": 64, "no": None}] * 2
    assert "valid.txt" in splits["val"][1].id
    assert splits["val"][1].box.tolist() == [15, 5, 25, 15]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 .5 .5 .1 .1", "class 2 has no name"),
        ("0 2 2 10 2 10 10", "not fractions"),
        ("0 .1 .1 .2 .2 .3", "5 numbers"),
        ("0 0,5 0,5 0,1 0,1", "0,5"),
    ],
)
def test_invalid_line_is_reported_with_its_number(tmp_path, prepare_source, line, message):
    write_image(tmp_path / "a.png")
    write_file(tmp_path / "classes.txt", "cup\nplate")
    write_file(tmp_path / "a.txt", f"0 .5 .5 .1 .1\n{line}")
    with pytest.raises(SystemExit, match=rf"a\.txt: line 2: .*{message}"):
        prepare_source("yolo", tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"data.yaml": "names: [cup]\nval: lists/v.txt", "lists/v.txt": "images/p1.png\nimages/p2.png"},
        {"data.yaml": "names: [cup]\nval: v.txt\ntest: v.txt", "v.txt": "./images/p1.png\n./images/p2.png"},
        {"val.txt": "p1.png\r\n\r\np2.png\r\n"},
        {"valid.txt": "p1\np2"},
        {"autosplit_val.txt": "./images/p1.png\n/content/old/p2.png"},
    ],
)
def test_image_lists_define_val_split(tmp_path, files):
    splits = prepare_examples("yolo", write_yolo(tmp_path / "in", files), tmp_path / "out")
    assert [example.id for example in splits["val"]] == ["labels/p1.txt:0", "labels/p2.txt:0"]


def test_missing_val_image_is_reported(tmp_path):
    with pytest.raises(SystemExit, match=r"val\.txt lists images/p1\.jpeg"):
        prepare_examples("yolo", write_yolo(tmp_path / "in", {"val.txt": "images/p1.jpeg"}), tmp_path / "out")


@pytest.mark.parametrize(
    "lines",
    [
        "0 .5 .5 .25 .25 .91 1",
        "0 .5 .5 .25 .25 .91 7",
        "0 .5 .5 .25 .25 .91 1.000000\n0 .6 .5 .25 .25 .92 0.000000",
        "0 .1 .1 .5 .1 .5 .5 .91 1\n0 .2 .1 .5 .1 .5 .5 .92 1",
    ],
)
def test_lines_with_track_ids_are_rejected(tmp_path, prepare_source, lines):
    write_image(tmp_path / "a.png")
    write_file(tmp_path / "classes.txt", "cup")
    write_file(tmp_path / "a.txt", lines)
    with pytest.raises(SystemExit, match=r"line 1: .*track id"):
        prepare_source("yolo", tmp_path)


def test_polygons_that_end_on_the_bottom_edge_are_read(tmp_path, prepare_source):
    write_image(tmp_path / "a.png")
    write_file(tmp_path / "classes.txt", "cup\nplate")
    write_file(tmp_path / "a.txt", "0 .25 .5 .5 .5 .5 1 .25 1\n1 .25 .5 .5 .5 .5 1 .25 1")
    assert get_mask_areas(prepare_source("yolo", tmp_path)["train"]) == {"cup": 100, "plate": 100}


@pytest.mark.parametrize("directory", ["runs/segment/predict", "experiments/first"])
def test_labels_outside_the_listed_splits_are_ignored(tmp_path, prepare_source, directory):
    files = {f"{directory}/labels/{name}.txt": "0 .5 .5 .1 .1" for name in ("p1", "p2")}
    root = write_yolo(tmp_path / "in", {"data.yaml": "train: images\nnames: [cup]", **files})
    write_image(root / directory / "p1.jpg")
    examples = prepare_source("yolo", root)["train"]
    assert [example.id for example in examples] == [f"labels/p{number}.txt:0" for number in range(4)]
