"""Templated expressions."""

import json
import pickle
import random

import numpy as np
from PIL import Image
from refseg_jax.data_prep import cli
from refseg_jax.data_prep.templates import describe_groups, describe_objects

import refseg_jax


def collect_descriptions(boxes, groups):
    return {pair for seed in range(200) for pair in describe_objects(np.array(boxes), groups, random.Random(seed))}


def test_every_description_has_one_correct_target():
    boxes = [[0.7, 0.4, 0.9, 0.6], [0.0, 0.4, 0.2, 0.6], [0.35, 0.4, 0.55, 0.6], [0.9, 0.4, 1.0, 0.6]]
    descriptions = collect_descriptions(boxes, {"dog": [0, 1, 2], "ball": [3]})
    targets = dict(descriptions)
    assert len(targets) == len(descriptions)
    expected = {
        "ball": 3,
        "the leftmost dog": 1,
        "the dog on the right": 0,
        "the dog in the middle": 2,
        "the second dog from the right": 2,
        "the dog next to the ball": 0,
    }
    assert {text: targets[text] for text in expected} == expected
    assert not targets.keys() & {"dog", "the top dog", "the biggest dog", "the dog to the left of the ball"}


def test_objects_with_nearly_equal_positions_get_no_description():
    assert collect_descriptions([[0.1, 0.1, 0.5, 0.5], [0.12, 0.12, 0.52, 0.52]], {"dog": [0, 1]}) == set()


def test_command_describes_single_objects_by_category(tmp_path):
    Image.new("RGB", (100, 50)).save(tmp_path / "a.jpg")
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "Dog"}, {"id": 2, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [x, 10, 20, 20]} for x in (70, 5)],
    }
    content["annotations"][0]["expression"] = "ignored"
    content["annotations"].append({"image_id": 1, "category_id": 2, "bbox": [0, 0, 9, 9], "iscrowd": 1})
    (tmp_path / "labels.json").write_text(json.dumps(content))
    cli.main(["templates", str(tmp_path / "labels.json"), str(tmp_path / "dataset"), "--val-fraction=0"])
    examples = list(refseg_jax.open_dataset(tmp_path / "dataset"))
    boxes = {"left" in example.expression: example.box.tolist() for example in examples if len(example.targets) == 1}
    assert boxes == {True: [5, 10, 25, 30], False: [70, 10, 90, 30]}
    assert sorted((example.label, len(example.targets)) for example in examples) == [("dog", 1), ("dog", 1), ("dog", 2)]


def test_plurals_refer_to_a_category_or_to_its_objects_on_one_side():
    boxes = np.array([[0, 0, 0.2, 1], [0.2, 0, 0.4, 1], [0.7, 0, 0.9, 1]])
    descriptions = [describe_groups(boxes, {"person": [0, 1, 2]}, random.Random(seed)) for seed in range(50)]
    targets = {text: indices for group in descriptions for text, indices, _ in group}
    assert targets.pop("the people on the left") == (0, 1)
    assert set(targets.values()) == {(0, 1, 2)}
    assert {"person", "all the people", "every person"} <= targets.keys()


def test_negatives_name_an_absent_category_and_come_from_training_expressions(tmp_path):
    for name, color in (("1.jpg", "red"), ("2.jpg", "blue")):
        Image.new("RGB", (100, 50), color).save(tmp_path / name)
    content = {
        "images": [{"id": index, "file_name": f"{index}.jpg"} for index in (1, 2)],
        "categories": [{"id": 1, "name": "dog"}, {"id": 2, "name": "cat"}],
        "annotations": [{"id": i, "image_id": i, "category_id": i, "bbox": [5, 5, 20, 20]} for i in (1, 2)],
    }
    sentences = [(1, "train", "spotted dog"), (1, "train", "left one"), (1, "val", "wet dog"), (2, "train", "fat cat")]
    refs = [{"ann_id": target, "split": split, "sentences": [{"sent": text}]} for target, split, text in sentences]
    (tmp_path / "instances.json").write_text(json.dumps(content))
    (tmp_path / "refs(unc).p").write_bytes(pickle.dumps(refs))
    cli.main(["templates", str(tmp_path / "instances.json"), str(tmp_path / "dataset"), "--val-fraction=0"])
    negatives = [example for example in refseg_jax.open_dataset(tmp_path / "dataset") if not example.is_present]
    assert {(example.id[0], example.label) for example in negatives} == {("1", "cat"), ("2", "dog")}
    borrowed_texts = {example.expression for example in negatives} & {text for _, _, text in sentences}
    assert borrowed_texts == {"spotted dog", "fat cat"}
