"""Reading prepared datasets."""

import shutil

import pytest
from helpers.mutations import flip_bit
from helpers.refer_files import make_dataset

from refseg_jax import UserError, open_dataset
from refseg_jax.data.storage import stored_dataset


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("data") / "dataset")


def test_corpus_has_every_word_and_no_id(dataset_directory, monkeypatch):
    monkeypatch.setattr(stored_dataset, "CORPUS_CHUNK_ROWS", 5)
    dataset = open_dataset(dataset_directory)
    expected = {word for example in dataset for word in example.expression.split()}
    assert set(" ".join(dataset.get_corpus()).split()) == expected


@pytest.mark.parametrize("name", ["train.targets.npy", "train.sizes.npy"])
def test_missing_table_is_detected(dataset_directory, tmp_path, name):
    directory = shutil.copytree(dataset_directory, tmp_path / "dataset")
    (directory / "tables" / name).unlink()
    with pytest.raises(UserError, match=f"{name} is missing"):
        open_dataset(directory).get_image_sizes()


@pytest.mark.parametrize("pattern", ["tables/train.txt", "*-train.array_record*"])
def test_flipped_bit_is_detected(dataset_directory, tmp_path, pattern):
    directory = shutil.copytree(dataset_directory, tmp_path / "dataset")
    flip_bit(next(directory.glob(pattern)), b"left cup")
    with pytest.raises(UserError, match="corrupt"):
        list(open_dataset(directory))
