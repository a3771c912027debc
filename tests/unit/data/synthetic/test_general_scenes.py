"""The `general_scenes` dataset."""

import collections
import hashlib

import numpy as np
import pytest
import shapely

import refseg_jax
from refseg_jax.data.synthetic import scenes
from refseg_jax.data.tokenization import build_word_tokenizer, find_unknown_words

SUPERLATIVES = {"leftmost": (min, 0), "rightmost": (max, 0), "top": (min, 1), "bottom": (max, 1)}  # reduction, axis


@pytest.fixture(scope="module")
def dataset():
    return refseg_jax.open_dataset("general_scenes", "val")


@pytest.fixture(scope="module")
def examples(dataset):
    return list(dataset)


def get_words(annotation, image):
    """Return the color and the shape of `annotation`, using only the pixels and the polygon."""
    ring = annotation.parts[0]
    point = shapely.Polygon(ring).buffer(-2).representative_point()
    [color] = [name for name, value in scenes.COLORS.items() if value == tuple(image[int(point.y), int(point.x)])]
    unit_ring = ((ring - ring.min(0)) / np.ptp(ring, axis=0)).round(6).tolist()
    [shape] = [name for name, vertices in scenes.SHAPES.items() if np.array(vertices).tolist() == unit_ring]
    return {color, shape}


def test_scenes_match_their_checksum(examples):
    description = " ".join(f"{example.expression} {example.box.round().tolist()}" for example in examples)
    assert hashlib.sha256(description.encode()).hexdigest()[:12] == "da7bb7063236"


def test_each_expression_matches_exactly_its_targets(examples):
    hard_count = 0
    for example in examples:
        words = set(example.expression.split())
        objects = [(item, get_words(item, example.image)) for item in example.record.objects]
        requirements = list(filter(None, [words & scenes.COLORS.keys(), words & scenes.SHAPES.keys()]))
        matches = [item for item, item_words in objects if all(item_words & options for options in requirements)]
        for word in words & SUPERLATIVES.keys() if matches else ():
            select, axis = SUPERLATIVES[word]
            matches = [select(matches, key=lambda item, axis=axis: item.box[axis] + item.box[axis + 2])]
        assert list(map(id, matches)) == list(map(id, example.targets)), example
        scene_words = set().union(*(item_words for _, item_words in objects))
        hard_count += not matches and all(scene_words & options for options in requirements)
    assert hard_count / sum(not example.is_present for example in examples) == pytest.approx(0.25, abs=0.1)


def test_a_quarter_is_absent_and_a_quarter_is_plural(dataset, examples):
    assert dataset.target_counts.tolist() == [len(example.targets) for example in examples]
    kinds = collections.Counter(min(2, len(example.targets)) for example in examples)
    assert [kinds[kind] / len(examples) for kind in range(3)] == pytest.approx([0.25, 0.5, 0.25], abs=0.05)


def test_summaries_and_prior_boxes_match_the_records(dataset, examples):
    for index, example in enumerate(examples[:60]):
        assert dataset.get_summary(index)[1:3] == (len(example.targets), sum(map(len, example.polygons)))
        boxes = [*example.prior_boxes.tolist(), *(target.box.tolist() for target in example.targets)]
        assert sorted(boxes) == sorted(item.box.tolist() for item in example.record.objects)


def test_tokenizer_of_the_training_split_covers_all_words(examples):
    tokenizer = build_word_tokenizer(refseg_jax.open_dataset("general_scenes").get_corpus())
    assert not [word for example in examples for word in find_unknown_words(tokenizer, example.expression)]


def test_every_combination_of_target_counts_can_be_generated():
    training = refseg_jax.open_dataset("general_scenes")
    combinations, record_indices = np.unique(training.target_counts.reshape(-1, 3), axis=0, return_index=True)
    assert len(combinations) == 4**3
    for expected, record_index in zip(combinations.tolist(), record_indices.tolist(), strict=True):
        assert [len(example.targets) for example in training.read_examples(record_index)] == expected
