"""Skipped steps, the best checkpoint, the speed metrics and the profiler."""

import json
import time

import jax
import numpy as np
import pytest
from helpers.processes import list_saved_steps, read_log, read_weights
from helpers.refer_files import make_dataset
from helpers.run_configs import disable_evaluation, make_short_run_config

from refseg_jax import UserError
from refseg_jax.data.loader import BatchLoader
from refseg_jax.training import validation
from refseg_jax.training.run_directory import RunDirectory
from refseg_jax.training.trainer import train
from refseg_jax.training.training_data import TrainingData

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("data") / "shapes")


def inject_nan(monkeypatch, steps):
    load_batch = BatchLoader.__call__

    def load_batch_with_nan(self, index):
        batch = load_batch(self, index)
        if index + 1 in steps:
            batch.targets["points"][0, 0, 0, 0] = np.nan
        return batch

    monkeypatch.setattr(BatchLoader, "__call__", load_batch_with_nan)


def are_trees_equal(first, second):
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_non_finite_step_is_skipped_and_logs_its_examples(micro_batches, dataset_directory, tmp_path, monkeypatch):
    config = make_short_run_config(dataset_directory, micro_batches=micro_batches, checkpoint_every=1)
    inject_nan(monkeypatch, {2})
    states = {}

    def copy_state(self, step, state, model):
        states[step] = jax.tree.map(np.array, state)

    monkeypatch.setattr(RunDirectory, "save_checkpoint", copy_state)
    train(disable_evaluation(config), tmp_path)
    assert are_trees_equal(states[1], states[2])
    assert not are_trees_equal(states[2].trained, states[3].trained)
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(states))

    data, expected_ids = TrainingData(config), []
    for position in range(4, 8):  # the images of step 2
        _, record_index, expression_indices, _ = data.sampler.get_group(position)
        examples = data.train_datasets[0].read_examples(record_index, expression_indices)
        expected_ids += [example.id for example in examples]
    skipped_entries = [entry for entry in read_log(tmp_path) if "skipped_examples" in entry]
    assert skipped_entries == [{"step": 2, "skipped_examples": expected_ids}]
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()


def test_diverged_run_stops_and_keeps_finite_weights(dataset_directory, tmp_path, monkeypatch):
    inject_nan(monkeypatch, range(1, 6))
    with pytest.raises(UserError, match="the 5 steps up to 5 "):
        train(disable_evaluation(make_short_run_config(dataset_directory, log_every=50, checkpoint_every=3)), tmp_path)
    assert list_saved_steps(tmp_path) == [3]
    assert all(np.isfinite(array).all() for array in read_weights(tmp_path).values())


def test_best_checkpoint_is_preserved_with_the_latest_ones(dataset_directory, tmp_path, monkeypatch):
    scores, evaluate = iter([0.1, 0.5, 0.2, 0.3, 0.4]), validation.evaluate

    def evaluate_with_next_score(*arguments):
        evaluation = evaluate(*arguments)
        evaluation.metrics["miou"] = next(scores)
        return evaluation

    monkeypatch.setattr(validation, "evaluate", evaluate_with_next_score)
    train(make_short_run_config(dataset_directory, eval_every=1, checkpoint_every=0), tmp_path)
    assert list_saved_steps(tmp_path) == [2, 4, 5]
    assert json.loads((tmp_path / "model_best" / "best.json").read_text())["step"] == 2


def test_run_logs_flops_and_input_wait_and_writes_a_profile(dataset_directory, tmp_path, monkeypatch):
    load_batch = BatchLoader.__call__

    def load_batch_slowly(self, index):
        time.sleep(0.05)
        return load_batch(self, index)

    monkeypatch.setattr(BatchLoader, "__call__", load_batch_slowly)
    train(disable_evaluation(make_short_run_config(dataset_directory, profile=(2, 3))), tmp_path)
    log = read_log(tmp_path)
    assert all(0 < entry["input_wait_per_step"] < entry["seconds_per_step"] for entry in log)
    assert all(1e6 < entry["flops_per_second"] * entry["seconds_per_step"] < 1e8 for entry in log)
    assert len(list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))) == 1
