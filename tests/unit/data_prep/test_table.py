"""The reader for CSV, TSV and JSON Lines tables."""

import shutil

import numpy as np
import pytest
from helpers.label_files import HEIGHT, WIDTH, get_mask_areas, prepare_examples, write_file, write_image
from PIL import Image

from refseg_jax.io.images import encode_png

MASK = np.zeros((HEIGHT, WIDTH), bool)
MASK[4:16, 6:18] = True


@pytest.mark.parametrize(
    "content",
    [
        'image,expression,mask\na.png,"café, left",a.png',
        "\ufeffsep=;\r\nMy labels;;\r\n\r\n Mask ;Image Path;TEXT;notes\r\nmasks\\a.png;a.png;café, left ;;\r\n;;\r\n",
        "image\texpression\tmask\ra.png\tcafé, left\ta.png\r".encode("utf-16"),
        '[draft]\nimage,expression,mask,\n"""C:\\me\\a.png""","café, left",a.png,seen',
        'image, expression, mask\na.png, "café, left", masks/a.png',
        '{"Image": "a.png", "expression": "cafe\u0301,\xa0left", "mask": "a.png"}\n\n',
        '[{"image": "a.png", "expressions": ["café, left"], "mask": "a.png"}]',
    ],
)
def test_table_dialects_give_same_example(tmp_path, prepare_source, content):
    write_image(tmp_path / "a.png")
    write_file(tmp_path / "masks" / "a.png", encode_png(Image.fromarray(MASK)))
    examples = prepare_source("table", write_file(tmp_path / "labels.csv", content))["train"]
    assert get_mask_areas(examples) == {"café, left": MASK.sum()}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,mask\na.png,m.png", "no header row"),
        ("image,mask,expression\na.png,m.png,cup, left", "line 2: it has more fields"),
        ('image,mask,expression\na.png,m.png,"cup\na.png,m.png,mug\n', "quote"),
        ("image,expression,mask\n\na.png,,m.png", "line 3: it has no expression"),
        ("image,expression,mask\na.png,café,m.png".encode("cp1252"), "CSV UTF-8"),
        ("image,expression,mask\na.png,cup,missing.png", "missing.png"),
        ("image,expression,mask\na.png,cup,a.png", "same file as its image"),
        ("image,expression,mask\na.png,cup,small.png", "small.png: its mask is 8×8"),
        ("image,expression,mask\na.png,cup,m.png\na.png,plate,m.png", "mask_value"),
        ("image,expression,mask\na.png," + "very " * 501 + ",m.png", "at most 500 words"),
        ("image,expression,mask,mask_value\na.png,cup,m.png,1\na.png,plate,m.png,", "line 3: .*several objects"),
        ("image,expression,mask,mask_value\na.png,cup,m.png,1.5", "mask_value must be a non-negative integer"),
        ('{"image": "a.png"', "line 1"),
        ("image,mask,expression,,\na.png,m.png,cup, left,", "line 2: it has more fields"),
        ("image,expression,mask\na.png,#N/A,m.png", "#N/A is not an expression"),
        ("image,expressions,mask\na.png,\"['cup', 'mug']\",m.png", "not an expression"),
    ],
)
def test_invalid_table_is_rejected_with_cause(tmp_path, prepare_source, content, message):
    write_image(tmp_path / "a.png")
    Image.fromarray(np.uint8(MASK) + np.uint8(2) * np.roll(MASK, 20, 1)).save(tmp_path / "m.png")
    Image.new("1", (8, 8), 1).save(tmp_path / "small.png")
    with pytest.raises(SystemExit, match=message):
        prepare_source("table", write_file(tmp_path / "labels.csv", content))


def test_split_and_mask_value_columns(tmp_path):
    Image.fromarray(np.uint8(MASK) + np.uint8(2) * (np.arange(WIDTH) == 30)).save(tmp_path / "m.png")
    shutil.copy(tmp_path / "m.png", tmp_path / "n.png")
    rows = ["a.png,cup,m.png,Train,1", "a.png,rod,m.png,Train,2.0e+00", "b.png,both,n.png,Validation,"]
    write_file(tmp_path / "t.csv", "\n".join(["image,expression,mask,split,mask_value", *rows]))
    write_image(tmp_path / "a.png")
    write_image(tmp_path / "b.png")
    splits = prepare_examples("table", tmp_path / "t.csv", tmp_path / "out")
    assert (get_mask_areas(splits["train"]), get_mask_areas(splits["val"])) == ({"cup": 144, "rod": 20}, {"both": 164})


def test_row_without_split_inherits_that_of_its_image(tmp_path):
    Image.new("1", (WIDTH, HEIGHT), 1).save(tmp_path / "m.png")
    for name in "abc":
        write_image(tmp_path / f"{name}.png")
    rows = ["a.png,a1,m.png,testA", "a.png,a2,m.png,", "b.png,b,m.png,TESTA", "c.png,c,m.png,train", "./c.png,c,m.png,"]
    source = write_file(tmp_path / "t.csv", "\n".join(["image,expression,mask,split", *rows]))
    splits = prepare_examples("table", source, tmp_path / "out")
    texts = {split: sorted(example.expression for example in examples) for split, examples in splits.items()}
    assert texts == {"train": ["c"], "testA": ["a1", "a2", "b"]}


LARGE_MASK = np.arange(WIDTH) + np.arange(HEIGHT)[:, None] > 8  # all but one corner
BORDER_MASK = np.roll(MASK, 4, axis=0)  # touches the bottom edge


def write_mask_table(directory, white_masks, suffix="png", mask_value=""):
    """Write a table with one row for each of `white_masks`, whose expression is its index."""
    rows = ["image,expression,mask,mask_value"]
    for index, mask in enumerate(white_masks):
        write_image(directory / f"{index}.png")
        Image.fromarray(mask * np.uint8(255)).save(directory / f"m{index}.{suffix}")
        rows.append(f"{index}.png,{index},m{index}.{suffix},{mask_value}")
    return write_file(directory / "t.csv", "\n".join(rows))


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize(
    ("white_masks", "mask_value", "expected"),
    [
        ([~MASK], "", [MASK]),
        ([~MASK, ~MASK, ~BORDER_MASK], "", [MASK, MASK, BORDER_MASK]),
        ([~MASK, *[LARGE_MASK] * 4], "", [MASK, *[~LARGE_MASK] * 4]),
        ([~MASK, ~MASK, ~MASK, ~LARGE_MASK], "", [MASK, MASK, MASK, LARGE_MASK]),
        ([MASK, LARGE_MASK, LARGE_MASK], "", [MASK, LARGE_MASK, LARGE_MASK]),
        ([BORDER_MASK, LARGE_MASK], "", [BORDER_MASK, LARGE_MASK]),
        ([MASK, ~BORDER_MASK], "", [MASK, ~BORDER_MASK]),
        ([~BORDER_MASK], 0, [BORDER_MASK]),
        ([~MASK], 255, [~MASK]),
    ],
)
def test_black_object_on_white_is_inverted(tmp_path, prepare_source, suffix, white_masks, mask_value, expected):
    examples = prepare_source("table", write_mask_table(tmp_path, white_masks, suffix, mask_value))["train"]
    assert np.array_equal([example.mask for example in examples], expected)


@pytest.mark.parametrize("white_masks", [[~BORDER_MASK], [MASK, MASK, ~MASK], [~MASK, ~MASK, ~MASK, MASK]])
def test_ambiguous_background_color_is_rejected(tmp_path, prepare_source, white_masks):
    with pytest.raises(SystemExit, match=rf"m{len(white_masks) - 1}\.png could have a white or a black .*mask_value"):
        prepare_source("table", write_mask_table(tmp_path, white_masks))


@pytest.mark.parametrize("object_slice", [np.s_[6:, :18], np.s_[14:]])
def test_black_objects_that_all_cover_a_corner_are_rejected(tmp_path, prepare_source, object_slice):
    white_mask = np.ones((HEIGHT, WIDTH), bool)
    white_mask[object_slice] = False
    with pytest.raises(SystemExit, match=r"could have a white or a black .*mask_value"):
        prepare_source("table", write_mask_table(tmp_path, [white_mask] * 3))


def test_mask_outside_the_sample_determines_the_background_color(tmp_path, prepare_source):
    examples = prepare_source("table", write_mask_table(tmp_path, [LARGE_MASK, ~MASK, *[LARGE_MASK] * 15]))["train"]
    assert [example.mask.sum() for example in examples] == [45, 144, *[45] * 15]


def test_blank_mask_value_is_rejected_if_another_row_selects_255(tmp_path, prepare_source):
    write_image(tmp_path / "a.png")
    Image.fromarray(np.uint8(MASK) + np.uint8(255) * np.roll(MASK, 20, 1)).save(tmp_path / "m.png")
    content = "image,expression,mask,mask_value\na.png,cup,m.png,255\na.png,plate,m.png,"
    with pytest.raises(SystemExit, match=r"line 3: .*several objects"):
        prepare_source("table", write_file(tmp_path / "t.csv", content))
