"""Runs the script and the notebook of examples/ in processes of their own, with tiny models and few steps."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.goldens import FORMAT_1
from helpers.tiny_models import POLYFORMER, make_untrained_model

import refseg_jax
from refseg_jax.models.bundle import save_model

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
TIMEOUT_SECONDS = 900
# Libraries add warning filters as they are imported, so the filters are not part of this state.
NOTEBOOK_PARAMETERS = """
import gc, os, signal, warnings, jax

def get_process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    main_spec = sys.modules["__main__"].__spec__
    return handlers, main_spec, gc.get_threshold(), warnings.formatwarning, os.getcwd(), dict(jax.config.values)

IMAGE_COUNT = 12
OVERRIDES = {"train.steps": 2, "train.batch_size": 2, "data.workers": 1}
initial_state = get_process_state()
"""
NOTEBOOK_CHECKS = """
assert get_process_state() == initial_state
assert after["miou"] >= before["miou"]
assert after["miou"] == refseg_jax.evaluate("runs/shapes/model_best", "data/shapes:val")["miou"]
"""


def test_custom_loss_script_trains_with_workers_and_its_model_loads_without_it(tmp_path):
    overrides = [f"data.train={FORMAT_1}/dataset:train", f"data.eval={FORMAT_1}/dataset:val", "data.workers=1"]
    overrides += ["train.steps=2", "train.batch_size=3", "optimizer.name=adamw"]
    overrides += ["model.decoder_layers=1", "model.vision.depths=1", "model.vision.widths=16", "model.image_size=16"]
    command = [sys.executable, EXAMPLES / "custom_loss.py", *overrides]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=TIMEOUT_SECONDS)
    assert output.count("Training to step") == 1  # the script has no `__main__` guard

    workdir = tmp_path / "runs/custom_loss"
    entry = json.loads((workdir / "metrics.jsonl").read_text().splitlines()[0])
    builtin_loss = entry["loss_box"] + entry["loss_polygon"] + 0.01 * entry["loss_class"]
    assert entry["loss"] - builtin_loss == pytest.approx(0.1 * entry["loss_giou"], rel=1e-3)
    assert entry["loss_giou"] > 0
    assert refseg_jax.load(workdir).capabilities.model_name == "polyformer"
    for name in ("model", "model_best"):
        card = (workdir / name / "README.md").read_text()
        assert all(phrase in card for phrase in ("`dataset:train`", "| mIoU |", "at step 2", "custom loss `giou`"))
        assert str(FORMAT_1) not in card


def test_notebook_runs_and_training_leaves_the_kernel_unchanged(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    save_model(make_untrained_model(POLYFORMER), tmp_path / "cascade-base")  # a local path takes precedence
    notebook = nbformat.read(EXAMPLES / "predict_and_fine_tune.ipynb", 4)
    [parameter_cell] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    parameter_cell.source = NOTEBOOK_PARAMETERS
    notebook.cells.append(nbformat.v4.new_code_cell(NOTEBOOK_CHECKS))
    client = nbclient.NotebookClient(notebook, timeout=TIMEOUT_SECONDS, startup_timeout=TIMEOUT_SECONDS)
    client.execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 2
