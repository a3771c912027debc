"""A short training run: its outputs, resuming it, and using its model."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from helpers.processes import list_saved_steps, read_log, read_weights
from helpers.refer_files import IMAGE_DIRECTORY, make_dataset
from helpers.run_configs import replace_section
from helpers.tiny_models import PCAN, POLYFORMER, make_run_config
from pycocotools import mask as coco_mask
from refseg_jax.data_prep.cli import main as run_data_prep

import refseg_jax
from refseg_jax import UserError, cli, main
from refseg_jax.models.bundle import read_model
from refseg_jax.runtime.sharding import make_mesh
from refseg_jax.training.config import OptimizerConfig
from refseg_jax.training.initialization import initialize_model
from refseg_jax.training.optimizer import split_frozen
from refseg_jax.training.run_directory import RunDirectory
from refseg_jax.training.trainer import train


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    directory = make_dataset(tmp_path_factory.mktemp("data") / "shapes")
    run_data_prep(["boxes", str(directory), "--from-annotations"])
    return directory


@pytest.fixture(
    scope="module",
    params=[POLYFORMER, pytest.param(PCAN, marks=pytest.mark.slow)],
    ids=lambda model_config: model_config.name,
)
def finished_run(request, dataset_directory, tmp_path_factory):
    """The config and the directory of a run of 4 steps."""
    config = make_run_config(
        request.param, dataset_directory, checkpoint_every=2, eval_every=2, frozen=("text.layer0",)
    )
    workdir = tmp_path_factory.mktemp("run")
    assert train(config, workdir)
    return config, workdir


def read_evaluation_file(workdir, name, evaluation_name="shapes_val"):
    return json.loads((workdir / "eval" / evaluation_name / name).read_text())


def test_run_directory_has_checkpoints_logs_and_the_best_model(finished_run):
    _, workdir = finished_run
    assert sorted(path.name for path in (workdir / "checkpoints").iterdir()) == ["2", "4"]
    assert any(b"gradient_norm" in path.read_bytes() for path in (workdir / "tensorboard").iterdir())
    log = read_log(workdir)
    assert [entry["step"] for entry in log if entry.get("expressions_per_second", 0) > 0] == [1, 2, 3, 4]
    scores = {entry["step"]: entry["shapes_val/miou"] for entry in log if "shapes_val/miou" in entry}
    assert list(scores) == [2, 4]
    assert json.loads((workdir / "model_best" / "best.json").read_text())["step"] == max(scores, key=scores.get)


@pytest.mark.slow
def test_stored_results_match_the_loaded_model(finished_run, dataset_directory):
    _, workdir = finished_run
    results = read_evaluation_file(workdir, "predictions.json")
    model, ious = refseg_jax.load(workdir), []
    for example, result in zip(refseg_jax.open_dataset(dataset_directory, "val"), results, strict=True):
        prediction, mask = model.predict(example.image, example.expression), coco_mask.decode(result["segmentation"])
        assert result["id"] == example.id
        assert np.array_equal(prediction.mask, mask)
        assert np.allclose(result["bbox"], [*prediction.box[:2], *prediction.box[2:] - prediction.box[:2]], atol=1e-3)
        ious.append((mask & example.mask).sum() / (mask | example.mask).sum())
    metrics = read_evaluation_file(workdir, "metrics.json")
    assert (metrics["count"], metrics["protocol"], metrics["miou"]) == (10, "native", pytest.approx(np.mean(ious)))


def test_frozen_parameters_stay_identical_and_the_others_change(finished_run, dataset_directory):
    config, workdir = finished_run
    initial_model = initialize_model(config, [refseg_jax.open_dataset(dataset_directory)], make_mesh())
    trained, frozen = split_frozen(initial_model.params, config.frozen_modules, config.model.constant_parameters)
    final = read_weights(workdir)
    assert {name for name in final if name.startswith("text.layer0.") or "fixed_" in name} == frozen.keys()
    assert all(final[name].tobytes() == np.asarray(array).tobytes() for name, array in frozen.items())
    assert not any(np.array_equal(final[name], array) for name, array in trained.items() if name.endswith("kernel"))


def assert_same_weights_and_log(actual_workdir, expected_workdir):
    assert jax.tree.all(jax.tree.map(np.array_equal, read_weights(actual_workdir), read_weights(expected_workdir)))
    actual_log, expected_log = (
        [(entry["step"], entry.get("loss")) for entry in read_log(workdir)]
        for workdir in (actual_workdir, expected_workdir)
    )
    assert actual_log == expected_log


def test_run_resumes_from_an_earlier_checkpoint_to_the_same_weights(finished_run, tmp_path, capsys):
    config, expected_workdir = finished_run
    workdir = shutil.copytree(expected_workdir, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints" / "4")
    shutil.rmtree(workdir / "model")
    train(config, workdir)
    assert "from step 2" in capsys.readouterr().out
    assert_same_weights_and_log(workdir, expected_workdir)


@pytest.mark.slow
def test_interrupted_run_resumes_to_the_same_weights(finished_run, tmp_path, monkeypatch):
    config, expected_workdir = finished_run
    log_metrics = RunDirectory.log_metrics

    def interrupt_after_step_3(self, step, metrics):
        log_metrics(self, step, metrics)
        if step == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunDirectory, "log_metrics", interrupt_after_step_3)
        train(config, tmp_path)
    assert list_saved_steps(tmp_path) == [2]
    train(config, tmp_path)
    assert_same_weights_and_log(tmp_path, expected_workdir)


@pytest.mark.slow
def test_repeating_a_finished_run_changes_nothing(finished_run):
    config, workdir = finished_run
    expected_log = read_log(workdir)
    train(config, workdir)
    assert read_log(workdir) == expected_log
    assert [path.name for path in (workdir / "eval").iterdir()] == ["shapes_val"]


def test_run_with_other_settings_or_data_is_rejected(finished_run, tmp_path):
    config, workdir = finished_run
    expected_manifest = (workdir / "config.json").read_bytes()
    with pytest.raises(UserError, match=r"seed=0, not 1\n.*optimizer.name='adamw', not 'muon'"):
        train(dataclasses.replace(config, seed=1, optimizer=OptimizerConfig(name="muon")), workdir)
    with pytest.raises(UserError, match="already at step 4"):
        train(replace_section(config, "train", steps=3), workdir)
    overlapping_dataset = make_dataset(tmp_path / "other", splits={"val": [2]})
    with pytest.raises(UserError, match="trained on other examples"):
        train(replace_section(config, "data", eval=f"{overlapping_dataset}:val"), workdir)
    assert (workdir / "config.json").read_bytes() == expected_manifest


def test_unusable_run_directory_is_rejected(finished_run, tmp_path):
    config, workdir = finished_run
    with RunDirectory(tmp_path / "locked", config, {}), pytest.raises(UserError, match="another process is training"):
        train(config, tmp_path / "locked")
    shutil.copytree(workdir, tmp_path / "without_checkpoints", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(UserError, match="has a model but no checkpoint"):
        train(config, tmp_path / "without_checkpoints")
    (tmp_path / "model").mkdir()
    with pytest.raises(UserError, match="not a run directory"):
        train(config, tmp_path)


@pytest.mark.slow
def test_fine_tuning_inherits_the_architecture_and_extends_the_vocabulary(finished_run):
    config, workdir = finished_run
    config_type = type(config.model)
    scenes = refseg_jax.open_dataset("scenes", "val")
    model = initialize_model(make_run_config(config_type(), init_from=str(workdir)), [scenes], make_mesh())
    assert (model.config.width, model.config.vision) == (16, config.model.vision)
    assert model.config.recipe == config_type().recipe

    source_embeddings = read_weights(workdir)["text.words"]
    source_id = read_model(workdir).tokenizer.token_to_id("cup")
    actual_embedding = model.params["text"]["words"][model.tokenizer.token_to_id("cup")]
    assert np.array_equal(actual_embedding, source_embeddings[source_id])
    assert len(source_embeddings) <= model.tokenizer.token_to_id("hexagon") < model.config.text.vocab_size
    with pytest.raises(UserError, match=r"shape.*\(.*16.*\)"):
        initialize_model(make_run_config(config_type(width=48, heads=2), init_from=str(workdir)), [], make_mesh())


@pytest.mark.slow
def test_eval_mode_reproduces_the_final_validation(finished_run, dataset_directory, tmp_path):
    _, workdir = finished_run
    options = [f"--model={workdir / 'model'}", f"--workdir={tmp_path}", "--config.data.eval"]
    main.main(["--config=polyformer_b", "--mode=eval", *options, f"{dataset_directory}:val"])
    expected = read_evaluation_file(workdir, "metrics.json") | {"model": str(workdir / "model")}
    assert read_evaluation_file(tmp_path, "metrics.json") == expected
    assert read_evaluation_file(tmp_path, "metrics.json", "shapes_val_polyformer")["protocol"] == "polyformer"


@pytest.mark.slow
def test_predict_command_loads_a_run_directory(finished_run, dataset_directory, tmp_path):
    _, workdir = finished_run
    image_path = dataset_directory.with_name("shapes_source") / IMAGE_DIRECTORY / "1.jpg"
    cli.main(["predict", str(workdir), str(image_path), "../the cup", "the cup", "--out", str(tmp_path / "out")])
    assert sorted(path.name for path in (tmp_path / "out").glob("*.jpg")) == ["1_the_cup.jpg", "1_the_cup_2.jpg"]
    result = json.loads((tmp_path / "out" / "1_the_cup_2.json").read_text())
    assert np.allclose(result["box"], refseg_jax.load(workdir).predict(image_path, "the cup").box, atol=1e-3)
