"""The LabelMe reader."""

import base64

import numpy as np
import pytest
from helpers.goldens import SHARED
from helpers.label_files import (
    HEIGHT,
    SQUARE,
    WIDTH,
    get_mask_areas,
    write_file,
    write_image,
)
from PIL import Image

from refseg_jax.io.images import encode_png


def write_labelme(path, shapes, **fields):
    return write_file(
        path, {"shapes": shapes, "imagePath": "a.png", "imageWidth": WIDTH, "imageHeight": HEIGHT} | fields
    )


@pytest.mark.shared
def test_real_labelme_files(prepare_source):
    areas = get_mask_areas(prepare_source("labelme", SHARED / "data" / "formats" / "labelme")["train"])
    assert areas["rectangle"] == 100 * 100 + 151 * 102
    assert areas["circle"] == pytest.approx(np.pi * (30**2 + 41**2), rel=0.01)
    assert {"shelf", "sofa", "octagon"} < areas.keys()
    assert not {"__ignore__", "line", "point"} & areas.keys()


def test_shape_types_groups_and_embedded_image(tmp_path, prepare_source, capsys):
    cropped_mask = base64.b64encode(encode_png(Image.new("L", (4, 3), 1))).decode()
    shapes = [
        {"label": "old", "points": np.reshape(SQUARE, (4, 2)).tolist()},
        {"label": "four", "shape_type": "rectangle", "points": [[9, 9], [9, 1], [1, 1], [1, 9]]},
        {"label": "brush", "shape_type": "mask", "points": [[38, 5], [41, 7]], "mask": cropped_mask},
        {"label": "pair", "shape_type": "rectangle", "points": [[0, 0], [2, 2]], "group_id": 0},
        {"label": "pair", "shape_type": "rectangle", "points": [[4, 4], [6, 6]], "group_id": 0},
        {"label": "__ignore__", "shape_type": "rectangle", "points": [[4, 4], [6, 6]]},
    ]
    embedded = base64.b64encode(write_image(tmp_path / "b.png").read_bytes()).decode()
    write_labelme(tmp_path / "in" / "a.json", shapes, imageData=embedded, imagePath="a.json")
    write_file(tmp_path / "in" / "settings.json", [])
    write_file(tmp_path / "in" / "._a.json", b"\0\5")
    assert get_mask_areas(prepare_source("labelme", tmp_path / "in")["train"]) == {
        "old": 64,
        "four": 64,
        "brush": 6,
        "pair": 8,
    }
    assert "merged" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("stated", "actual"), [("..\\images\\a.png", "images/a.png"), ("D:\\a.png", "images/a.png"), ("b.jpg", "in/a.PNG")]
)
def test_image_path_is_resolved(tmp_path, prepare_source, stated, actual):
    write_image(tmp_path / actual)
    shape = {"label": "cup", "points": np.reshape(SQUARE, (4, 2)).tolist()}
    write_labelme(tmp_path / "in" / "a.JSON", [shape], imagePath=stated)
    assert get_mask_areas(prepare_source("labelme", tmp_path / "in")["train"]) == {"cup": 64}


def make_rectangle(label, *corners):
    return {"label": label, "shape_type": "rectangle", "points": np.reshape(corners, (2, 2)).tolist()}


def test_background_shape_erases_only_earlier_shapes(tmp_path, prepare_source):
    write_image(tmp_path / "a.png")
    shapes = [
        make_rectangle("washer", 2, 2, 14, 14),
        make_rectangle("erased", 6, 6, 8, 8),
        make_rectangle("_background_", 5, 5, 11, 11),
        make_rectangle("pin", 7, 7, 9, 9),
        {"label": "sign", "shape_type": "quadrilateral", "points": [[20, 2], [30, 2], [30, 6], [20, 6]]},
    ]
    examples = prepare_source("labelme", write_labelme(tmp_path / "a.json", shapes))["train"]
    assert get_mask_areas(examples) == {"washer": 12**2 - 6**2, "pin": 4, "sign": 40}


def test_mask_with_a_hole_keeps_its_polarity_and_rounds_its_position(tmp_path, prepare_source):
    write_image(tmp_path / "a.png")
    ring = np.pad(np.zeros((2, 2), np.uint8), 1, constant_values=255)
    encoded = base64.b64encode(encode_png(Image.fromarray(ring))).decode()
    shape = {"label": "ring", "shape_type": "mask", "points": [[10.8, 6.3], [13.8, 9.3]], "mask": encoded}
    [example] = prepare_source("labelme", write_labelme(tmp_path / "a.json", [shape]))["train"]
    assert (example.box.tolist(), example.mask.sum()) == ([11, 6, 15, 10], 12)


@pytest.mark.parametrize("shape_type", ["polygon", "rectangle", "circle"])
def test_normalized_coordinates_are_rejected(tmp_path, prepare_source, shape_type):
    write_image(tmp_path / "a.png")
    shape = {"label": "cup", "shape_type": shape_type, "points": [[0.1, 0.1], [1, 0.1], [1, 1]]}
    with pytest.raises(SystemExit, match=r"shape 1: .*fractions"):
        prepare_source("labelme", write_labelme(tmp_path / "a.json", [shape]))
