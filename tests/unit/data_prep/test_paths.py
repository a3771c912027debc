"""Resolution of the image paths in annotation files."""

import pytest
from helpers.label_files import get_mask_areas, prepare_examples, write_coco, write_image


@pytest.mark.parametrize(
    ("labels", "stated", "actual"),
    [
        ("c.json", "a.png", "images/a.png"),
        ("c.json", "images\\day 1\\a.png", "images/day 1/a.png"),
        ("c.json", "C:\\Users\\me\\Pictures\\a.png", "images/a.png"),
        ("c.json", "a.png", "A.PNG"),
        ("c.json", "caf\u00e9.png", "cafe\u0301.png"),
        ("result.json", "../../label-studio/media/upload/1/8f-a.png", "images/8f-a.png"),
        ("result.json", "/data/local-files/?d=a.png", "images/a.png"),
        ("annotations/instances_default.json", "a.png", "images/default/a.png"),
        ("annotations/instances_default.json", "a.png", "images/a.png"),
        ("annotations/instances_val2017.json", "a.png", "val2017/a.png"),
    ],
)
def test_image_path_is_resolved(tmp_path, prepare_source, labels, stated, actual):
    file = write_image(tmp_path / actual)
    [example] = prepare_source("coco", write_coco(tmp_path / labels, names=[stated]))["train"]
    assert example.record.encoded_image == file.read_bytes()


def test_images_option_has_priority(tmp_path, prepare_source):
    write_image(tmp_path / "a.png", 1)
    file = write_image(tmp_path / "elsewhere" / "a.png", 2)
    [example] = prepare_source("coco", write_coco(tmp_path / "c.json"), "--images", file.parent)["train"]
    assert example.record.encoded_image == file.read_bytes()


@pytest.mark.parametrize(
    ("names", "message"), [(["left/a.png"], "left/a.png is not in"), (["x/a.png", "y/a.png"], "both resolve to")]
)
def test_missing_image_does_not_resolve_to_another_with_its_name(tmp_path, prepare_source, names, message):
    write_image(tmp_path / "a.png")
    (tmp_path / "left").mkdir()
    with pytest.raises(SystemExit, match=message):
        prepare_source("coco", write_coco(tmp_path / "c.json", names=names))


def test_each_split_uses_its_own_subdirectory_of_images_option(tmp_path):
    files = {
        name: write_image(tmp_path / "images" / name / "a.png", seed) for seed, name in enumerate(["train", "val", "."])
    }
    for name in ("train", "val"):
        write_coco(tmp_path / "in" / f"{name}.json")
    splits = prepare_examples("coco", tmp_path / "in", tmp_path / "out", "--images", tmp_path / "images")
    assert all(example.record.encoded_image == files[name].read_bytes() for name, [example] in splits.items())


def test_label_studio_urls_are_unquoted(tmp_path):
    write_image(tmp_path / "day 1" / "a.png")
    source = write_coco(tmp_path / "c.json", names=["/data/local-files/?d=day%201/a.png"])
    assert get_mask_areas(prepare_examples("coco", source, tmp_path / "out")["train"]) == {"cup": 64}
