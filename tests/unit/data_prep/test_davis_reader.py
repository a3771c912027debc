"""`refseg-prep davis`, on a generated source."""

import numpy as np
import pytest
from helpers.davis_files import ANNOTATORS, FRAME_COUNT, HEIGHT, WIDTH, make_label_map, prepare_davis, write_davis
from PIL import Image

from refseg_jax import open_dataset


@pytest.fixture
def source(tmp_path):
    return write_davis(tmp_path / "source")


def test_quirks_of_the_official_files_are_handled(source, tmp_path):
    binary_mask = make_label_map(1) % 2 * 255  # DAVIS 2016's format
    Image.fromarray(binary_mask).save(source / "DAVIS/Annotations/480p/motorbike/00001.png")
    examples = {example.id: example for example in prepare_davis(source / "DAVIS", tmp_path / "dataset")}
    assert len(examples) == 3 * FRAME_COUNT * len(ANNOTATORS)
    assert {examples[f"davis:classic-car/00000/2/{annotator}"].expression for annotator in ANNOTATORS} == {"a café"}
    np.testing.assert_array_equal(examples["davis:classic-car/00003/2/annot1"].mask, make_label_map(3) == 2)
    np.testing.assert_array_equal(examples["davis:motorbike/00001/1/annot2"].mask, make_label_map(1) == 1)


def test_training_split_omits_absent_objects(source, tmp_path):
    prepare_davis(source, tmp_path / "dataset")
    dataset = open_dataset(tmp_path / "dataset", "train")
    assert len(dataset) == (2 * FRAME_COUNT - 1) * len(ANNOTATORS)
    assert all(example.mask.any() and example.polygons for example in dataset)


def test_unsupervised_annotations_alone_are_rejected_if_their_objects_differ(source, tmp_path):
    annotations = (source / "DAVIS/Annotations").rename(source / "DAVIS/Annotations_unsupervised")
    label_map = make_label_map(0)
    label_map[:5, :20] = 3
    Image.fromarray(label_map).save(annotations / "480p/bear/00000.png")
    with pytest.raises(SystemExit, match=r"unsupervised.*DAVIS-2017-trainval-480p\.zip"):
        prepare_davis(source, tmp_path / "dataset")


@pytest.mark.parametrize(
    ("filename", "content", "expected_message"),
    [
        ("Davis17_annot1.txt", 'bear 1 "a"\nbear "b"', "annot1.txt, line 2: expected a video"),
        ("Davis17_annot1.txt", 'bear 1 "a"\nbear 1 "b"', "line 2: .*object 1 of bear.* expression"),
        ("Davis17_annot1.txt", 'bear 1 "a"', "annot1.txt has no expression for .*classic-car"),
        ("Davis17_annot1.txt", 'bear 7 "a"', "object 7 of bear has an expression, but .* mask"),
        ("val.txt", "unicorn", "unicorn does not exist"),
        ("bear/00001.png", Image.new("RGB", (WIDTH, HEIGHT)), "00001.png .*RGB"),
        ("bear/00001.png", Image.new("P", (5, 4)), "00001.png: .*5×4"),
        ("bear/00001.png", "", "00001.png is not an image"),
    ],
)
def test_invalid_source_is_rejected(source, tmp_path, filename, content, expected_message):
    [path] = source.rglob(filename)
    if isinstance(content, str):
        path.write_text(content)
    else:
        content.save(path)
    with pytest.raises(SystemExit, match=expected_message):
        prepare_davis(source, tmp_path / "dataset")
    assert not (tmp_path / "dataset").exists()
