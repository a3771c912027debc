"""The training batches."""

import dataclasses
import importlib.util
import shutil
from pathlib import Path
from types import SimpleNamespace

import grain
import jax
import numpy as np
import pytest
from helpers.label_files import write_image
from helpers.refer_files import IMAGE_DIRECTORY, make_dataset

from refseg_jax.data import loader as loader_module
from refseg_jax.data.canvases import compute_canvas_indices
from refseg_jax.data.leakage import find_trainable_records
from refseg_jax.data.loader import BatchLoader
from refseg_jax.data.sampler import Sampler
from refseg_jax.data.sources import open_dataset
from refseg_jax.data.tokenization import build_word_tokenizer
from refseg_jax.data.workers import AUTOMATIC_WORKER_COUNT
from refseg_jax.models.contrastive.config import ContrastConfig
from refseg_jax.models.pcan.config import PcanConfig, PcanRecipe
from refseg_jax.models.polyformer.config import PolyFormerConfig
from refseg_jax.models.registry import build_processor


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return open_dataset(make_dataset(tmp_path_factory.mktemp("data") / "dataset"))


def make_loader(dataset, seed=0):
    processor = build_processor(PolyFormerConfig(image_size=32, prompt="{}"))
    sampler = Sampler([dataset], find_trainable_records([dataset], []), 4, seed)
    tokenizer = build_word_tokenizer(dataset.get_corpus())
    return BatchLoader([dataset], sampler, processor, tokenizer, images=4, micro_batches=2)


def are_trees_equal(first, second):
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))


def test_batch_depends_only_on_seed_and_step(dataset):
    worker_batches = list(make_loader(dataset).stream_batches(3, 7, workers=2))
    assert are_trees_equal(worker_batches, [make_loader(dataset)(step) for step in range(3, 7)])
    assert not are_trees_equal(worker_batches[0], worker_batches[2])
    assert not are_trees_equal(worker_batches[0], make_loader(dataset, seed=1)(3))


def test_large_batch_is_copied_out_of_shared_memory(dataset):
    processor = build_processor(PolyFormerConfig(image_size=1280, prompt="{}"))  # large enough for a threaded copy
    loader = dataclasses.replace(make_loader(dataset), processor=processor)
    [batch] = loader.stream_batches(0, 1, workers=AUTOMATIC_WORKER_COUNT)
    assert type(batch.images["pixels"]) is np.ndarray and batch.images["pixels"].flags.owndata
    assert are_trees_equal(batch, loader(0))


def test_tokens_are_aligned_with_their_targets(dataset):
    loader = make_loader(dataset)
    batch = loader(0)
    assert batch.images["pixels"].shape == (2, 2, 32, 32, 3)
    assert batch.valid.sum() == len(loader.get_example_ids(0))
    assert batch.valid.sum() == sum(len(loader.sampler.get_group(position).expression_indices) for position in range(4))
    mentions_left = (batch.tokens == loader.tokenizer.token_to_id("left")).any(-1)
    assert np.allclose(batch.targets["points"][..., 0, 0], np.where(mentions_left, 4 / 48, 26 / 48))


def test_host_reads_only_its_own_records_and_gets_the_global_shapes(dataset, monkeypatch):
    loader = make_loader(dataset)
    expected = jax.tree.map(lambda array: array[:, 1:], loader(0))
    read_indices, read_record = [], dataset.read_record

    def record_read(record_index):
        read_indices.append(record_index)
        return read_record(record_index)

    monkeypatch.setattr(dataset, "read_record", record_read)
    assert are_trees_equal(dataclasses.replace(loader, local_image_indices=[1])(0), expected)
    assert sorted(read_indices) == sorted(loader.sampler.get_group(position).record_index for position in (1, 3))


@pytest.mark.parametrize(("free_bytes", "is_shared"), [(64 * 2**20, False), (2**34, True)])
def test_batches_use_shared_memory_only_if_it_can_hold_them(dataset, monkeypatch, free_bytes, is_shared):
    processor = build_processor(PolyFormerConfig(image_size=512, prompt="{}"))
    loader = dataclasses.replace(make_loader(dataset), processor=processor, images=16)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    thresholds, make_options = [], grain.experimental.DatasetOptions

    def record_options(min_shm_size):
        thresholds.append(min_shm_size)
        return make_options(min_shm_size=min_shm_size)

    monkeypatch.setattr(grain.experimental, "DatasetOptions", record_options)
    loader.stream_batches(0, 1, workers=4)
    assert (thresholds[0] <= 16 * 512 * 512 * 3) == is_shared


def test_accelerator_run_has_two_pairs_of_lengths_and_the_same_content(monkeypatch):
    monkeypatch.setattr(loader_module, "LENGTH_SAMPLE_GROUPS", 1)  # so that later batches exceed the regular length
    dataset = open_dataset("hard_scenes:val")
    cpu_loaders = [dataclasses.replace(make_loader(dataset, seed), images=1, micro_batches=1) for seed in range(8)]
    cpu_loader = min(cpu_loaders, key=lambda loader: loader(0).targets["types"].shape[-1])
    loader = dataclasses.replace(cpu_loader, accelerator_count=1)
    cpu_lengths, lengths = set(), set()
    for step in range(20):
        expected, batch = cpu_loader(step), loader(step)
        cpu_lengths.add((expected.tokens.shape[-1], expected.targets["types"].shape[-1]))
        lengths.add((batch.tokens.shape[-1], batch.targets["types"].shape[-1]))
        np.testing.assert_array_equal(batch.tokens[batch.token_mask], expected.tokens[expected.token_mask])
        points, expected_points = (item.targets["points"][item.targets["types"] >= 0] for item in (batch, expected))
        np.testing.assert_array_equal(points, expected_points)
    assert len(cpu_lengths) > 2
    assert lengths == {(32, loader(0).targets["types"].shape[-1]), (64, PolyFormerConfig.max_tokens)}


def test_hosts_agree_on_the_canvas_of_each_step(tmp_path):
    def make_portraits(instances, refs):
        for image in instances["images"][::2]:
            image["height"] = 96
            write_image(tmp_path / "dataset_source" / IMAGE_DIRECTORY / image["file_name"], image["id"], (48, 96))

    dataset = open_dataset(make_dataset(tmp_path / "dataset", splits={"train": range(1, 11)}, edit=make_portraits))
    recipe = PcanRecipe(contrast=ContrastConfig(groups=0))
    processor = build_processor(PcanConfig(short_side=32, long_side=64, aspect_ratios=(1.5, 2.0), recipe=recipe))
    sampler = Sampler([dataset], [np.ones(10, bool)], 6, seed=0)
    sampler = sampler.split_into_buckets(compute_canvas_indices(processor, [dataset]), groups_per_step=2)
    canvas_sizes = []
    for step in range(5):
        first, second = (BatchLoader([dataset], sampler, processor, None, 2, 1, [host])(step) for host in range(2))
        assert jax.tree.map(np.shape, first) == jax.tree.map(np.shape, second)
        canvas_sizes.append(first.images["pixels"].shape[2:4])
    # Five landscape and five portrait images give two steps of each, and one mixed step.
    assert sorted(canvas_sizes) == [(32, 48), (32, 48), (64, 32), (64, 32), (64, 64)]


@pytest.mark.skipif(not importlib.util.find_spec("gcsfs"), reason="needs gcsfs: pip install '.[gcs]'")
def test_records_in_a_bucket_are_read_concurrently(dataset, bucket):
    url = bucket.create_directory()
    for path in filter(Path.is_file, dataset.directory.rglob("*")):
        bucket.write(f"{url}/{path.relative_to(dataset.directory)}", path.read_bytes())
    loader = dataclasses.replace(make_loader(dataset), images=8)
    remote_loader = dataclasses.replace(loader, datasets=[open_dataset(f"{url}:train")])
    with bucket.delay_downloads(0.1):
        batch = remote_loader(0)
        assert bucket.get_peak_download_count() >= 4
    assert are_trees_equal(batch, loader(0))
