"""Which examples a run trains on, and in which shapes."""

import dataclasses

import numpy as np
import pytest
from helpers.tiny_models import PCAN

from refseg_jax.data.sources import open_dataset
from refseg_jax.models.bundle import ModelBundle
from refseg_jax.training import training_data
from refseg_jax.training.config import DataConfig, RunConfig, TrainConfig
from refseg_jax.training.training_data import TrainingData

PRESENCE_PCAN = dataclasses.replace(PCAN, presence_head=True)


@pytest.fixture
def dataset(monkeypatch):
    """A small split with absent targets, which `data.train="small"` names."""
    dataset = open_dataset("general_scenes:val")
    monkeypatch.setattr(training_data, "open_datasets", lambda names, _: [dataset] if names else [])
    monkeypatch.setattr(
        training_data.leakage, "find_trainable_records", lambda *_: [np.ones(dataset.record_count, bool)]
    )
    return dataset


def make_config(model_config, **train_options):
    return RunConfig(model_config, data=DataConfig("small"), train=TrainConfig(**train_options))


def test_model_without_presence_trains_only_on_examples_with_a_target(dataset, capsys):
    data = TrainingData(make_config(PCAN, batch_size=1))
    present_ids = [example.id for example in dataset if example.is_present]
    assert f"excluding {len(dataset) - len(present_ids)} expressions without a target" in "".join(capsys.readouterr())
    loader = data.make_loader(ModelBundle(PCAN, None, None), 1, [0])
    actual_ids = [example_id for step in range(data.total_steps) for example_id in loader.get_example_ids(step)]
    assert sorted(actual_ids) == sorted(present_ids)


def test_model_with_presence_trains_on_all_examples(dataset):
    assert TrainingData(make_config(PRESENCE_PCAN)).sampler.expression_count == len(dataset)


def test_presence_is_inherited_from_the_initial_model(dataset, monkeypatch):
    monkeypatch.setattr(training_data, "read_model", lambda *_, **__: ModelBundle(PRESENCE_PCAN, None, None))
    assert TrainingData(make_config(PCAN, init_from="source")).sampler.expression_count == len(dataset)
