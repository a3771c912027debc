"""Expressions with zero or several targets in a user's own annotations."""

import collections
import random

import pytest
from helpers.label_files import HEIGHT, SQUARE, WIDTH, prepare_examples, write_file, write_image
from refseg_jax.data_prep import cli
from refseg_jax.data_prep.annotations.negatives import LabelPool

import refseg_jax

CATEGORIES = ["cup", "plate", "fork", "unused"]
CUP, PLATE, FORK = ({"category_id": number} for number in range(3))
DISTANT = {"segmentation": [[20, 2, 24, 2, 24, 6, 20, 6]]}


def write_source(directory, annotations_by_image, entries=None, categories=CATEGORIES, file_name="c.json"):
    """Write a COCO file with the images `annotations_by_image`. `entries` has further fields for some of them."""
    content = {"images": [], "annotations": []}
    content["categories"] = [
        {"id": number} | (item if isinstance(item, dict) else {"name": item}) for number, item in enumerate(categories)
    ]
    for name, annotations in annotations_by_image.items():
        write_image(directory / f"{name}.png")
        entry = {"id": name, "file_name": f"{name}.png", "width": WIDTH, "height": HEIGHT}
        content["images"].append(entry | (entries or {}).get(name, {}))
        content["annotations"] += [{"image_id": name, "segmentation": [SQUARE]} | item for item in annotations]
    return write_file(directory / file_name, content)


def get_target_counts(splits):
    """Return the target count of each expression of `train`, by the stem of its image's name."""
    counts = collections.defaultdict(dict)
    for example in splits["train"]:
        counts[example.id.rpartition("/")[2].partition(".")[0]][example.expression] = len(example.targets)
    return counts


def test_coco_objects_stay_separate_and_lacking_categories_are_absent(tmp_path, prepare_source):
    splits = prepare_source("coco", write_source(tmp_path, {"a": [CUP, CUP | DISTANT], "b": [PLATE], "c": []}))
    assert get_target_counts(splits) == {
        "a": {"cup": 2, "plate": 0},
        "b": {"plate": 1, "cup": 0},
        "c": {"cup": 0, "plate": 0},
    }
    cups, no_plate, *_ = splits["train"]
    assert [target.box.tolist() for target in cups.targets] == [[2, 2, 10, 10], [20, 2, 24, 6]]
    assert (cups.box.tolist(), cups.mask.sum(), cups.label) == ([2, 2, 24, 10], 64 + 16, "cup")
    assert (no_plate.is_present, no_plate.label, no_plate.polygons, no_plate.box.any()) == (False, "plate", [], False)
    assert (no_plate.mask.shape, no_plate.mask.any()) == ((HEIGHT, WIDTH), False)

    dataset = refseg_jax.open_dataset(tmp_path / "out")
    assert dataset.target_counts.tolist() == [2, 0, 1, 0, 0, 0]
    assert [dataset.get_summary(index)[1:] for index in (0, 1)] == [(2, 8, 32 + 16), (0, 0, 0)]


@pytest.mark.parametrize(
    "plate",
    [
        PLATE | {"iscrowd": 1},
        PLATE | {"segmentation": [[50, 0, 60, 0, 60, 9]]},  # outside the image
        PLATE | {"segmentation": [[1, 2, 3, 4]]},  # degenerate
        PLATE | {"segmentation": [[1, 2, 3]]},  # invalid when the image is read
        PLATE | {"expressions": [1.5]},  # invalid when the file is read
        PLATE | {"expressions": ["the left one"]},
        FORK | {"expressions": ["the fork on the Plate"]},
        {"category_id": 99},
        {"expressions": ["something round"]},
    ],
)
def test_category_that_may_be_present_is_not_a_negative(tmp_path, prepare_source, plate):
    source = write_source(tmp_path, {"a": [CUP | DISTANT, plate], "b": [PLATE]})
    counts = get_target_counts(prepare_source("coco", source, "--skip-bad"))
    assert counts["a"].get("plate") != 0
    assert counts["b"] == {"plate": 1, "cup": 0}


def test_parent_and_shorter_name_of_a_present_category_are_not_negatives(tmp_path, prepare_source):
    categories = ["dish", "cup", {"name": "Red_cup", "supercategory": "dish"}, "fork"]
    source = write_source(tmp_path, {str(number): [{"category_id": number}] for number in range(4)}, None, categories)
    assert get_target_counts(prepare_source("coco", source))["2"] == {"Red_cup": 1, "fork": 0}


def test_objects_with_own_expressions_give_labels_but_no_negatives(tmp_path, prepare_source):
    images = {"a": [CUP | {"expressions": "mine"}], "b": [PLATE | {"expressions": "yours"}], "c": []}
    examples = prepare_source("coco", write_source(tmp_path, images))["train"]
    assert [(example.expression, example.label) for example in examples] == [("mine", "cup"), ("yours", "plate")]


def test_category_name_includes_objects_with_own_expressions(tmp_path, prepare_source):
    source = write_source(tmp_path, {"a": [CUP | {"expressions": "mine"}, CUP | DISTANT]})
    assert get_target_counts(prepare_source("coco", source)) == {"a": {"mine": 1, "cup": 2}}


def test_repeated_annotation_is_one_object(tmp_path, prepare_source):
    assert get_target_counts(prepare_source("coco", write_source(tmp_path, {"a": [CUP, CUP]}))) == {"a": {"cup": 1}}


def test_lvis_fields_determine_the_negatives(tmp_path, prepare_source):
    entries = {
        "a": {"neg_category_ids": [3], "not_exhaustive_category_ids": [1]},
        "b": {"neg_category_ids": [], "not_exhaustive_category_ids": []},
    }
    source = write_source(tmp_path, {"a": [CUP, PLATE | DISTANT], "b": [FORK]}, entries)
    splits = prepare_source("coco", source)
    assert get_target_counts(splits) == {"a": {"cup": 1, "unused": 0}, "b": {"fork": 1}}
    assert len(splits["train"][0].record.objects) == 2


def test_negatives_come_from_the_own_file_and_respect_the_others(tmp_path, prepare_source):
    write_source(tmp_path / "in", {"a": [CUP], "b": [PLATE]}, file_name="first.json")
    write_source(
        tmp_path / "in", {"a": [PLATE | {"segmentation": [[1, 2, 3, 4]]}], "c": [PLATE]}, file_name="next.json"
    )
    write_source(tmp_path / "in", {"d": []}, file_name="unlabeled.json")
    counts = get_target_counts(prepare_source("coco", tmp_path / "in"))
    assert counts == {"a": {"cup": 1}, "b": {"plate": 1, "cup": 0}, "c": {"plate": 1}}


def test_image_that_another_split_annotates_is_not_a_background(tmp_path, prepare_source):
    write_source(tmp_path / "in", {"a": [CUP], "b": []}, file_name="train.json")
    write_source(tmp_path / "in", {"a": [], "b": [CUP]}, file_name="val.json")
    splits = prepare_source("coco", tmp_path / "in")
    assert [[example.id for example in examples] for examples in splits.values()] == [
        ["train/a.png:0"],
        ["val/b.png:0"],
    ]


def test_category_that_another_split_annotates_is_not_a_negative(tmp_path, prepare_source):
    write_source(tmp_path / "in", {"a": [CUP], "b": [PLATE], "c": [FORK]}, file_name="train.json")
    write_source(tmp_path / "in", {"a": [PLATE | DISTANT], "d": [CUP]}, file_name="val.json")
    splits = prepare_source("coco", tmp_path / "in")
    assert get_target_counts(splits)["a"] == {"cup": 1, "fork": 0}
    assert [example.expression for example in splits["val"] if example.id.startswith("val/a")] == ["plate"]


def test_unreadable_image_without_objects_is_dropped(tmp_path, prepare_source, capsys):
    source = write_source(tmp_path, {"a": [CUP], "missing": [], "corrupt": []})
    (tmp_path / "missing.png").unlink()
    write_file(tmp_path / "corrupt.png", "text")
    assert get_target_counts(prepare_source("coco", source)) == {"a": {"cup": 1}}
    assert "2 × dropped: an image without objects" in capsys.readouterr().out


def write_yolo(directory, lines_by_image):
    write_file(directory / "classes.txt", "\n".join(CATEGORIES))
    for name, lines in lines_by_image.items():
        write_image(directory / f"{name}.png")
        if lines is not None:
            write_file(directory / f"{name}.txt", lines)
    return directory


def test_only_an_existing_yolo_file_with_known_classes_gives_negatives(tmp_path, prepare_source):
    lines = {
        "two": "0 .2 .5 .1 .1\n0 .7 .5 .1 .1",
        "empty": "\n",
        "missing": None,
        "skipped": "1 .5 .5",
        "unknown": "1 .5 .5 .1 .1\n9 .5 .5 .1 .1",
    }
    assert get_target_counts(prepare_source("yolo", write_yolo(tmp_path / "in", lines), "--skip-bad")) == {
        "two": {"cup": 2, "plate": 0},
        "empty": {"cup": 0, "plate": 0},
        "skipped": {"cup": 0},
        "unknown": {"plate": 1},
    }


@pytest.mark.parametrize("format_name", ["coco", "yolo"])
@pytest.mark.parametrize(("limit", "expected"), [(0, [1, 1]), (1, [0, 0, 0, 1, 1])])
def test_option_limits_the_negatives(tmp_path, prepare_source, format_name, limit, expected):
    write_source(tmp_path / "in", {"a": [CUP], "b": [PLATE], "c": []})
    write_yolo(tmp_path / "in", {"a": "0 .5 .5 .1 .1", "b": "1 .5 .5 .1 .1", "c": ""})
    examples = prepare_source(format_name, tmp_path / "in", "--max-negatives", limit)["train"]
    assert sorted(len(example.targets) for example in examples) == expected


def test_labelme_instances_stay_separate_and_give_no_negatives(tmp_path, prepare_source):
    for name, labels in {"a": ["cup", "cup"], "b": ["plate"], "c": []}.items():
        write_image(tmp_path / "in" / f"{name}.png")
        shapes = [
            {"label": label, "shape_type": "rectangle", "points": [[10 * index, 2], [10 * index + 5, 8]]}
            for index, label in enumerate(labels)
        ]
        write_file(tmp_path / "in" / f"{name}.json", {"shapes": shapes, "imagePath": f"{name}.png"})
    assert get_target_counts(prepare_source("labelme", tmp_path / "in")) == {"a": {"cup": 2}, "b": {"plate": 1}}


@pytest.mark.parametrize("seed", range(20))
def test_selection_is_bounded_absent_and_independent_of_order(seed):
    rng = random.Random(seed)
    labels = [f"class{rng.randrange(rng.choice([4, 1200]))}" for _ in range(rng.choice([5, 2000]))]
    present, limit = rng.sample(labels, 4), rng.randrange(6)
    negatives = LabelPool(labels).select_negatives("a.jpg", present, limit)
    absent = set(labels) - set(present)
    assert set(negatives) <= absent
    assert len(set(negatives)) == len(negatives) == min(limit, len(absent))
    assert LabelPool(labels[::-1]).select_negatives("a.jpg", present[::-1], limit) == negatives


def test_labels_are_drawn_in_proportion_to_their_frequency():
    pool = LabelPool(["cup"] * 9 + ["fork"])
    counts = collections.Counter(pool.select_negatives(f"{number}.jpg", [], 1)[0] for number in range(1000))
    assert counts["fork"] == pytest.approx(100, abs=30)  # three standard deviations


@pytest.mark.parametrize("fraction", [0.1, 0.9])
@pytest.mark.parametrize("first", [0, 4, 8])
def test_automatic_split_gives_both_splits_a_target(tmp_path, first, fraction):
    images = {str(number): [CUP] if number in (first, first + 1) else [] for number in range(10)}
    splits = prepare_examples("coco", write_source(tmp_path, images), tmp_path / "out", "--val-fraction", fraction)
    assert [sum(example.is_present for example in examples) for examples in splits.values()] == [1, 1]
    assert len(splits["val"]) == 10 * fraction


def test_summary_page_and_boxes_cover_all_kinds_of_expression(tmp_path, prepare_source, capsys):
    fork = FORK | {"segmentation": [], "bbox": [30, 10, 5, 5]}
    prepare_source("coco", write_source(tmp_path, {"a": [CUP, CUP | DISTANT, fork], "b": []}))
    header, row = (line.split() for line in capsys.readouterr().out.splitlines()[:2])
    expected = {"images": "2", "objects": "3", "box-only": "1", "expressions": "4", "plural": "1", "absent": "2"}
    assert dict(zip(header[1:7], row[1:7], strict=True)) == expected

    cli.main(["boxes", str(tmp_path / "out"), "--from-annotations"])
    assert "100.0% of expressions with a target" in capsys.readouterr().out
    priors = [example.prior_boxes.tolist() for example in refseg_jax.open_dataset(tmp_path / "out")]
    assert priors == [[[30, 10, 35, 15]], [[2, 2, 10, 10], [20, 2, 24, 6]], [], []]

    cli.main(["show", str(tmp_path / "out")])
    page = (tmp_path / "out" / "show.html").read_text()
    assert [page.count(text) for text in ("· 2 objects", "· no target", "· box-only")] == [1, 2, 1]
    assert "<th>Box-only expressions</th><td>1</td>" in page
