"""Datasets, checkpoints, runs and models at gs:// paths, against the server of helpers/fake_gcs.py."""

import importlib.util
import itertools
import json
import shutil

import grain
import numpy as np
import pytest
from helpers.polyformer_files import write_official_checkpoint
from helpers.refer_files import make_dataset, prepare_refer, write_refer
from helpers.run_configs import make_short_run_config
from helpers.tiny_models import POLYFORMER, make_untrained_model
from refseg_jax.data_prep.cli import main as run_data_prep

import refseg_jax
from refseg_jax import UserError
from refseg_jax.data.storage.prior_store import PriorStore, make_rows
from refseg_jax.data.storage.stored_dataset import StoredDataset, list_split_files
from refseg_jax.io import files
from refseg_jax.models.bundle import read_model
from refseg_jax.training import run_lock
from refseg_jax.training.checkpoints import CheckpointManager
from refseg_jax.training.train_state import TrainState
from refseg_jax.training.trainer import train

# Not `importorskip`: gcsfs reads its settings on import, so the fake server must start first.
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("gcsfs"), reason="needs gcsfs: pip install '.[gcs]'")


@pytest.fixture
def directory(bucket):
    return files.parse_path(bucket.create_directory())


@pytest.fixture(scope="module")
def local_dataset(tmp_path_factory):
    dataset_directory = make_dataset(tmp_path_factory.mktemp("data") / "shapes")
    run_data_prep(["boxes", str(dataset_directory), "--from-annotations"])
    return dataset_directory


def upload_directory(local_directory, remote_directory):
    with files.write_atomically(remote_directory) as temporary_path:
        shutil.copytree(local_directory, temporary_path)


def list_ids(dataset):
    return [example.id for example in dataset]


def list_contents(dataset):
    return [
        (example.id, example.expression, example.image.tobytes(), example.mask.tobytes(), example.prior_boxes.tolist())
        for example in dataset
    ]


def test_remote_dataset_equals_the_local_one(bucket, directory, local_dataset):
    upload_directory(local_dataset, directory)
    assert directory.resolve() == directory
    assert list_contents(StoredDataset(directory, "train")) == list_contents(StoredDataset(local_dataset, "train"))
    [shard_name] = [name for name in bucket.list_names(directory) if "-val.array_record" in name]
    bucket.write(directory / shard_name, bucket.read(directory / shard_name)[:-1])
    with pytest.raises(UserError, match="corrupt"):
        StoredDataset(directory, "val")


@pytest.mark.slow
def test_data_worker_reads_from_the_bucket(directory, local_dataset):
    upload_directory(local_dataset, directory)
    ids = grain.MapDataset.source(StoredDataset(directory, "val")).map(lambda example: example.id).to_iter_dataset()
    ids_from_worker = ids.mp_prefetch(grain.MultiprocessingOptions(num_workers=1))
    assert list(ids_from_worker) == list_ids(StoredDataset(local_dataset, "val"))


def test_interrupted_preparation_is_rejected_and_can_be_repeated(bucket, directory, local_dataset, tmp_path):
    source = write_refer(tmp_path / "source")
    with bucket.fail_after_writes(4), pytest.raises(SystemExit, match="access denied"):
        prepare_refer(source, directory)
    with pytest.raises(UserError, match=r"incomplete: its upload .* interrupted"):
        refseg_jax.open_dataset(str(directory))
    prepare_refer(source, directory)
    assert list_ids(refseg_jax.open_dataset(str(directory))) == list_ids(StoredDataset(local_dataset, "train"))
    with pytest.raises(SystemExit, match="already exists"):
        prepare_refer(source, directory)


def prepare_until_interrupted(bucket, write_count, *arguments):
    """Run `prepare_refer`, and return whether it completed within `write_count` writes."""
    try:
        with bucket.fail_after_writes(write_count):
            prepare_refer(*arguments)
    except SystemExit as error:
        if "access denied" not in str(error):
            raise
        return False
    return True


def read_all_splits(directory):
    datasets = [StoredDataset(directory, split) for split in list_split_files(directory)]
    return [
        (dataset.split, dataset.compute_prior_fingerprint(), [example.image.tobytes() for example in dataset])
        for dataset in datasets
    ]


@pytest.mark.slow
def test_interrupted_overwrite_leaves_the_old_or_the_new_dataset(bucket, tmp_path):
    old = make_dataset(tmp_path / "old", splits={"train": [1], "val": [2]})
    run_data_prep(["boxes", str(old), "--from-annotations", "--splits", "train"])
    new = make_dataset(tmp_path / "new", splits={"train": [3, 4]})
    expected_states, state_indices = [read_all_splits(old), read_all_splits(new)], []
    for write_count in itertools.count():
        directory = files.parse_path(bucket.create_directory())
        for name in files.list_files(old):
            bucket.write(directory / name, (old / name).read_bytes())
        arguments = tmp_path / "new_source", directory, "--overwrite"
        is_complete = prepare_until_interrupted(bucket, write_count, *arguments)
        state_indices.append(expected_states.index(read_all_splits(directory)))
        if write_count % 12 == 0:  # a second interruption, and then a complete retry
            prepare_until_interrupted(bucket, 3, *arguments)
            assert read_all_splits(directory) in expected_states
            prepare_refer(*arguments)
        if write_count % 12 == 0 or is_complete:
            assert bucket.list_names(directory) == files.list_files(new)
        if is_complete:
            break
    assert state_indices == sorted(state_indices)
    assert set(state_indices) == {0, 1}


def test_upload_that_lacks_only_its_manifest_can_be_repeated(bucket, directory, tmp_path):
    source = write_refer(tmp_path / "source")
    prepare_refer(source, directory)
    bucket.delete(directory / "refseg.json")
    prepare_refer(source, directory)
    bucket.write(directory / "tables" / "notes.txt", b"mine")
    with pytest.raises(SystemExit, match=r"tables/notes\.txt"):
        prepare_refer(source, directory, "--overwrite")
    assert len(StoredDataset(directory, "train"))


def test_partially_uploaded_prior_boxes_are_ignored(bucket, directory):
    rows, source = make_rows("a", np.ones((1, 4)), np.ones(1)), {"name": "a", "fingerprint": "a", "threshold": 0}
    with bucket.fail_after_writes(2), pytest.raises(UserError):
        PriorStore.write(directory, "val", source, rows)
    assert PriorStore.open(directory, "val") is None
    PriorStore.write(directory, "val", source, rows)
    assert PriorStore.open(directory, "val").get_priors("a")[0].tolist() == [[1, 1, 1, 1]]


@pytest.mark.slow
def test_latest_checkpoints_are_preserved_and_restored(bucket, directory):
    manager = CheckpointManager(directory, max_to_keep=2)
    for step in (1, 2, 3):
        state = TrainState({"x": np.full(3, step, np.int32)}, {"y": np.ones(1, np.int32)}, (np.ones(1, np.int32),))
        wait_for_save = manager.save_async(step, state, {})
        wait_for_save()
    manager.close()
    assert {name.split("/")[0] for name in bucket.list_names(directory)} == {"2", "3"}
    manager = CheckpointManager(directory, max_to_keep=2)
    assert manager.restore_state(2, state).trained["x"].tolist() == [2, 2, 2]
    manager.close()


@pytest.mark.slow
def test_run_in_a_bucket_resumes_and_loads(bucket, directory, local_dataset, monkeypatch, capsys):
    monkeypatch.setattr(run_lock, "LEASE_RENEWAL_SECONDS", 0.3)
    upload_directory(local_dataset, directory / "shapes")
    config, workdir = make_short_run_config(directory / "shapes", checkpoint_every=4), directory / "run"
    train(config, workdir)
    names, weights = bucket.list_names(workdir), bucket.read(workdir / "model" / "model.safetensors")
    assert {"metrics.jsonl", "eval/shapes_val/metrics.json", "model_best/best.json"} <= set(names)
    assert any(name.startswith("tensorboard/") for name in names)
    assert ".lock" not in names

    # Simulate a process that was killed while it saved the last step.
    bucket.delete(workdir / "checkpoints" / "5" / "commit_success.txt")
    bucket.write(workdir / ".lock", b"dead process")
    bucket.write(workdir / "model" / "model.safetensors", weights[:-4] + b"old!")
    train(config, workdir)
    assert "from step 4" in capsys.readouterr().out
    assert bucket.read(workdir / "model" / "model.safetensors") == weights
    log = [json.loads(line) for line in bucket.read(workdir / "metrics.jsonl").splitlines()]
    assert [entry["step"] for entry in log if "loss" in entry] == [1, 2, 3, 4, 5]
    image = np.zeros((20, 30, 3), np.uint8)
    assert refseg_jax.load(str(workdir)).predict(image, "the left cup").mask.shape == (20, 30)


@pytest.mark.slow
def test_official_checkpoint_uses_the_tokenizer_next_to_it(directory, tmp_path):
    tokenizer_json = make_untrained_model(POLYFORMER).tokenizer.to_str()
    (directory / "a.pt").write_bytes(write_official_checkpoint("mini", tmp_path / "a.pt").read_bytes())
    (directory / "bert-base-uncased" / "tokenizer.json").write_text(tokenizer_json)
    assert read_model(directory / "a.pt").tokenizer.to_str() == tokenizer_json
