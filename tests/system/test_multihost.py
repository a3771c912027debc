"""Training in two processes with two CPU devices each, compared with training on a single device."""

import dataclasses
import json
import signal

import numpy as np
import pytest
from helpers.processes import TIMEOUT_SECONDS, TrainingRun, list_saved_steps, read_log, read_losses, read_weights
from helpers.refer_files import make_dataset
from helpers.run_configs import disable_evaluation, replace_section
from helpers.tiny_models import PCAN, POLYFORMER, make_run_config, replace_recipe

import refseg_jax
from refseg_jax.training.trainer import train

pytestmark = pytest.mark.slow

TWO_HOSTS = {"process_count": 2, "device_count": 2}
MODEL_CONFIGS = {  # without dropout, so that the loss does not depend on the mesh
    "polyformer": replace_recipe(POLYFORMER, dropout=0.0, drop_path=0.0, vision_drop_path=0.0),
    "pcan": replace_recipe(PCAN, contrast=dataclasses.replace(PCAN.recipe.contrast, priors="annotations")),
}


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """The val split has 7 images and 29 expressions, so neither divides evenly among the devices."""

    def add_expression(_, refs):
        refs[-1]["sentences"].append({"sent_id": 9999, "sent": "the dog"})

    splits = {"train": range(1, 10), "val": range(10, 17)}
    return make_dataset(tmp_path_factory.mktemp("data") / "shapes", splits=splits, edit=add_expression)


def read_predictions(workdir):
    return json.loads((workdir / "eval" / "shapes_val" / "predictions.json").read_text())


# The next test covers PolyFormer with FSDP, and test_sharded_step.py covers data-parallel PCAN.
@pytest.mark.parametrize(("model_name", "fsdp"), [("polyformer", 1), ("pcan", 0)])
def test_two_hosts_match_a_single_device(dataset_directory, model_name, fsdp, tmp_path):
    config = make_run_config(MODEL_CONFIGS[model_name], dataset_directory, steps=6)
    workdir, reference_workdir = tmp_path / "run", tmp_path / "reference"
    train(config, reference_workdir)
    run = TrainingRun(config, workdir, f"--config.mesh.fsdp={fsdp}", "--config.eval.batch_size=3", **TWO_HOSTS)
    run.wait_for_exit(0)
    assert len(read_losses(workdir)) == 6
    np.testing.assert_allclose(read_losses(workdir), read_losses(reference_workdir), rtol=1e-5)

    predictions = read_predictions(workdir)
    expected_ids = [example.id for example in refseg_jax.open_dataset(dataset_directory, "val")]
    assert [prediction["id"] for prediction in predictions] == expected_ids
    assert len(predictions) == 29
    for actual, expected in zip(predictions, read_predictions(reference_workdir), strict=True):
        assert actual["segmentation"] == expected["segmentation"]
        np.testing.assert_allclose(actual["bbox"], expected["bbox"], atol=1e-3)
        np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-3)
    assert run.output.count("mIoU") == len(list(workdir.glob("tensorboard/*"))) == 1
    assert "Gloo" not in run.output


def test_run_resumes_on_another_mesh_after_sigterm_and_after_a_host_failure(dataset_directory, tmp_path):
    config = make_run_config(MODEL_CONFIGS["polyformer"], dataset_directory, steps=200, checkpoint_every=0)
    config = disable_evaluation(replace_section(config, "optimizer", learning_rate=1e-6))
    workdir, reference_workdir = tmp_path / "run", tmp_path / "reference"
    train(config, reference_workdir)

    def has_passed_last_checkpoint():
        return len(read_log(workdir)) > max(list_saved_steps(workdir), default=0) + 2

    with TrainingRun(config, workdir, "--config.mesh.fsdp=0", **TWO_HOSTS) as run:
        run.wait_until(has_passed_last_checkpoint)
        run.processes[1].terminate()
        run.wait_for_exit(143)
    assert list_saved_steps(workdir) == [read_log(workdir)[-1]["step"]]
    with TrainingRun(config, workdir) as run:
        run.wait_until(has_passed_last_checkpoint)
        run.processes[0].terminate()
        run.wait_for_exit(143)
    assert list_saved_steps(workdir)[1] == read_log(workdir)[-1]["step"]
    with TrainingRun(config, workdir, "--config.mesh.fsdp=0", **TWO_HOSTS) as run:
        run.wait_until(has_passed_last_checkpoint)
        run.processes[1].kill()
        assert run.processes[0].wait(TIMEOUT_SECONDS) not in (0, 1, 128 + signal.SIGTERM)

    actual_losses, expected_losses = read_losses(workdir), read_losses(reference_workdir)
    assert len(actual_losses) > list_saved_steps(workdir)[1] + 2
    # Consecutive steps differ by far more than the tolerance, so a step on the wrong examples would be detected.
    assert np.median(np.abs(np.diff(expected_losses))) > 1e-3
    np.testing.assert_allclose(actual_losses, expected_losses[: len(actual_losses)], rtol=1e-5)
    train(config, workdir)
    actual_weights, expected_weights = read_weights(workdir), read_weights(reference_workdir)
    assert actual_weights.keys() == expected_weights.keys()
    for name, expected in expected_weights.items():
        np.testing.assert_allclose(actual_weights[name], expected, atol=1e-4, err_msg=name)


def test_invalid_batch_size_stops_every_process_and_suggests_valid_sizes(dataset_directory, tmp_path):
    config = make_run_config(POLYFORMER, dataset_directory, batch_size=12)
    delay_second_process = "import jax, time; time.sleep(4 * jax.process_index())"
    run = TrainingRun(config, tmp_path / "run", prelude=delay_second_process, **TWO_HOSTS)
    run.wait_for_exit(1)
    assert not run.workdir.exists()
    assert "12 expressions cannot be divided among 4 devices; use a multiple of 8, such as 8 or 16" in run.output
    assert "Traceback" not in run.output
