"""Opening datasets of format 1, whose manifests may lack `source_name` or `splits_share_images`."""

import json
import shutil

import pytest
from helpers.goldens import FORMAT_1

from refseg_jax import open_dataset
from refseg_jax.data.leakage import shares_images_by_design
from refseg_jax.data.storage.migrations import migrate_manifest
from refseg_jax.io import files


@pytest.mark.parametrize(
    ("first_id", "splits", "source_name", "splits_share_images"),
    [
        ("refcoco:1", ["train", "val"], "refcoco", False),
        ("refcoco+:1", ["train", "val", "testA"], "refcoco+", False),
        ("refcocog:1", ["train", "val"], "refcocog", True),
        ("refcocog:1", ["train", "val", "test"], "refcocog", False),
        ("davis:bear/00000/1/annot1", ["train", "val"], "davis", False),
        ("davis-train:bear/00000/1/annot1", ["train", "val"], "davis", False),
        ("a.png:0", ["train", "val"], "", False),
    ],
)
def test_missing_keys_are_derived_from_the_first_id(first_id, splits, source_name, splits_share_images):
    manifest = {"splits": {split: [] for split in splits}}
    expected = manifest | {"source_name": source_name, "splits_share_images": splits_share_images}
    assert migrate_manifest(manifest, first_id) == expected


def test_stored_keys_take_precedence_over_the_id():
    manifest = {"splits": {"train": [], "val": []}, "source_name": "", "splits_share_images": False}
    assert migrate_manifest(manifest, "refcocog:1") == manifest


def test_format_1_dataset_is_migrated_when_opened():
    dataset = open_dataset(FORMAT_1 / "dataset", "val")
    assert (dataset.source_name, shares_images_by_design(dataset), dataset.is_video) == ("refcoco", False, False)


def test_format_1_examples_have_one_target_and_no_label():
    dataset = open_dataset(FORMAT_1 / "dataset", "train")
    assert [(len(example.targets), example.label) for example in dataset] == [(1, "")] * 6
    assert dataset.target_counts.tolist() == [1] * 6
    assert dataset.get_image_sizes().tolist() == [[48, 32]] * dataset.record_count


def test_dataset_properties_follow_the_manifest_instead_of_the_ids(tmp_path):
    directory = shutil.copytree(FORMAT_1 / "dataset", tmp_path / "dataset")
    manifest = json.loads((directory / "refseg.json").read_text())
    (directory / "refseg.json").write_text(json.dumps(manifest | {"source_name": "davis", "splits_share_images": True}))
    training, validation = open_dataset(directory, "train"), open_dataset(directory, "val")
    assert (training.source_name, shares_images_by_design(training)) == ("davis", True)
    assert (training.is_video, validation.is_video) == (False, True)


def test_remote_format_1_records_are_read_only_once_for_their_sizes(bucket, monkeypatch):
    directory = files.parse_path(bucket.create_directory())
    with files.write_atomically(directory) as temporary_path:
        shutil.copytree(FORMAT_1 / "dataset", temporary_path)
    remote, local = open_dataset(directory), open_dataset(FORMAT_1 / "dataset")
    expected = [[48, 32]] * local.record_count
    assert (remote.get_image_sizes().tolist(), remote.compute_fingerprint()) == (expected, local.compute_fingerprint())
    monkeypatch.setattr(type(remote), "_read_serialized_record", None)
    assert open_dataset(directory).get_image_sizes().tolist() == expected
