"""How `refseg_jax.train` and `refseg_jax.evaluate` interpret their arguments. No network runs here."""

import json
import multiprocessing.spawn
import shutil
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from helpers.fake_segmenter import FakeSegmenter, make_box_prediction
from helpers.goldens import FORMAT_1
from helpers.tiny_models import PCAN, make_run_config
from refseg_jax.configs import quickstart

import refseg_jax
from refseg_jax import Predictor, UserError
from refseg_jax.inference.predictor import ModelOrigin
from refseg_jax.training import api


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Records the calls that would train, and makes `train` return the path that it would load."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(api, "load", lambda path: path)
    with mock.patch.multiple(api, autospec=True, fine_tune=mock.DEFAULT, run_training=mock.DEFAULT) as mocks:
        yield mocks


@pytest.mark.parametrize(
    ("make_source", "expected_path"),
    [
        (lambda: "quickstart", "runs/quickstart/model_best"),
        (lambda: FORMAT_1 / "config.py", "runs/config/model_best"),
        (quickstart.get_config, "runs/polyformer/model_best"),
        (lambda: make_run_config(PCAN), "runs/pcan/model_best"),
    ],
)
def test_config_is_trained_with_its_overrides(calls, make_source, expected_path):
    overrides = {"train.steps": 7, "train.remat": True, "train.frozen": ("text",), "optimizer.learning_rate": 1e-5}
    assert refseg_jax.train(make_source(), overrides=overrides) == Path(expected_path)
    config, _ = calls["run_training"].call_args.args
    assert (config.train.steps, config.train.remat, config.train.frozen) == (7, True, ("text",))
    assert config.optimizer.learning_rate == 1e-5


def test_config_object_is_not_modified_and_without_validation_gives_the_last_model(calls):
    config, model = quickstart.get_config(), Predictor(FakeSegmenter(), ModelOrigin("runs/first", np.zeros(0)))
    assert refseg_jax.train(config, "out", model=model, overrides={"data.eval": ""}) == Path("out/model")
    assert calls["run_training"].call_args.args[0].train.init_from == "runs/first"
    assert config.to_dict() == quickstart.get_config().to_dict()


def test_dataset_is_fine_tuned_even_if_a_preset_has_its_name(calls):
    shutil.copytree(FORMAT_1 / "dataset", "quickstart")
    refseg_jax.train("quickstart", model=Path("start"), overrides={"seed": 1})
    refseg_jax.train(refseg_jax.open_dataset("scenes"), "out", max_minutes=5)
    assert calls["fine_tune"].call_args_list == [
        mock.call("quickstart", overrides={"seed": "1"}, model="start"),
        mock.call("scenes:train", overrides={}, workdir="out", max_minutes=5),
    ]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("quikstart", {}, "neither a dataset.*quickstart"),
        ({"train": {}}, {}, "got dict"),
        ("quickstart", {"max_minutes": 1}, "max_minutes is for a dataset"),
        ("quickstart", {"overrides": {"train.step": 1}}, "did you mean train.steps"),
        (make_run_config(PCAN), {"overrides": {"optimizer.muon_factor": 2}}, "has no effect"),
        ("scenes", {"model": Predictor(FakeSegmenter())}, "model must be"),
    ],
)
def test_invalid_training_argument_is_rejected(calls, source, options, message):
    with pytest.raises(UserError, match=message):
        refseg_jax.train(source, **options)


def test_process_state_is_restored_after_a_failure(calls, tmp_path, monkeypatch):
    def inspect_and_fail(*_):
        assert jax.config.jax_compilation_cache_dir == str(tmp_path / "refseg-jax/compiled")
        assert multiprocessing.spawn.get_preparation_data("worker")["init_main_from_name"] == "__main__"
        raise KeyboardInterrupt

    calls["run_training"].side_effect = inspect_and_fail
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache_directory, main_spec = jax.config.jax_compilation_cache_dir, sys.modules["__main__"].__spec__
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        options = dict(jax.config.values)
        with pytest.raises(KeyboardInterrupt):
            refseg_jax.train("quickstart")
        assert (jax.config.values, sys.modules["__main__"].__spec__) == (options, main_spec)
    finally:
        jax.config.update("jax_compilation_cache_dir", cache_directory)


def test_loaded_models_are_evaluated_on_val_without_replacing_each_others_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = refseg_jax.open_dataset(FORMAT_1 / "dataset", "val")
    full_image = Predictor(FakeSegmenter(lambda image, _: make_box_prediction([0, 0, *image.size], image)))
    metrics = refseg_jax.evaluate(full_image, FORMAT_1 / "dataset")
    assert metrics["miou"] == pytest.approx(np.mean([example.mask.mean() for example in examples]))
    assert (metrics["trained_on_images"], list(tmp_path.iterdir())) == ("unknown", [])

    for model in (full_image, Predictor(FakeSegmenter()), full_image):
        refseg_jax.evaluate(model, examples, "out")
    assert sorted(path.name for path in Path("out/eval").iterdir()) == ["dataset_val", "dataset_val_2"]
    assert json.loads(Path("out/eval/dataset_val/metrics.json").read_text()) == metrics
    with pytest.raises(UserError, match="protocol"):
        refseg_jax.evaluate(full_image, examples, protocol="coco")
