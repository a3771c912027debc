"""The names and the fingerprints of datasets."""

import json
import shutil

import pytest
from helpers.label_files import prepare_examples, write_coco, write_image
from helpers.refer_files import make_dataset
from refseg_jax.data_prep import cli

from refseg_jax import UserError, open_dataset
from refseg_jax.data.sources import open_datasets
from refseg_jax.data.storage.fingerprints import compute_shard_fingerprint


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("data") / "shapes")


@pytest.mark.parametrize("name", ["a,b", "a, b,", "run:1", "a:val,b c", "2026-01-01 10:30", "a@2 [0:1]"])
def test_directory_may_contain_separators(dataset_directory, tmp_path, name):
    directory = shutil.copytree(dataset_directory, tmp_path / name)
    datasets = open_datasets(f"{directory}:val, scenes:val,{directory}:train,", "data.train")
    assert [dataset.name for dataset in datasets] == [f"{directory}:val", "scenes:val", f"{directory}:train"]
    assert datasets[0][0].id == open_dataset(f"{directory}:val")[0].id == open_dataset(dataset_directory, "val")[0].id
    assert open_dataset(str(directory)).split == "train"


def test_invalid_names_are_reported(dataset_directory):
    with pytest.raises(UserError, match="shapes' is not DIRECTORY:SPLIT"):
        open_datasets(f"{dataset_directory},scenes:val", "data.train")
    with pytest.raises(UserError, match=r"^missing,a: no such dataset"):
        open_datasets("missing,a:val,scenes:val", "data.train")
    with pytest.raises(UserError, match="conflicts"):
        open_dataset("scenes:val", "train")


def test_fingerprint_depends_only_on_content(tmp_path):
    def prepare_dataset(name, seed=0, **annotation):
        write_image(tmp_path / name / "a.png", seed)
        source = write_coco(tmp_path / name / "c.json", names=["a.png"], annotations=[annotation])
        prepare_examples("coco", source, tmp_path / name / "out")
        return open_dataset(tmp_path / name / "out").compute_fingerprint()

    original = prepare_dataset("original")
    assert prepare_dataset("repeated") == original
    boxes = [prepare_dataset(f"box{x}", segmentation=[], bbox=[x, 1, 5, 5]) for x in (1, 2)]
    assert len({original, prepare_dataset("image", seed=1), prepare_dataset("label", category_id=2), *boxes}) == 5

    directory = tmp_path / "original" / "out"
    manifest = json.loads((directory / "refseg.json").read_text())
    del manifest["fingerprints"]  # an older dataset lacks this key
    (directory / "refseg.json").write_text(json.dumps(manifest))
    assert open_dataset(directory).compute_prior_fingerprint() == ""
    cli.main(["boxes", f"{directory}:train", "--from-annotations"])
    assert open_dataset(directory).compute_prior_fingerprint()
    assert open_dataset(directory).compute_fingerprint() == original


def test_fingerprint_of_several_shards_is_cached_until_one_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    paths = [write_image(tmp_path / name) for name in ("0.png", "1.png")]
    fingerprint = compute_shard_fingerprint(paths, [b"a"])
    assert compute_shard_fingerprint(paths, []) == fingerprint
    paths[1].write_bytes(b"")
    assert compute_shard_fingerprint(paths, [b"b"]) != fingerprint
