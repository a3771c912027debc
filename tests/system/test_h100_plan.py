"""`--mode=plan --device-kind=h100`, which runs XLA's GPU compiler on a machine without a GPU."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

TESTS_DIRECTORY = Path(__file__).parents[1]
# `.ci/run` installs JAX's CUDA plugin there, because in site-packages every process would load it.
PLUGIN_DIRECTORY = Path(sys.prefix) / "cuda_plugin"
IS_PLUGIN_INSTALLED = importlib.util.find_spec("jax_cuda13_plugin") is not None
CONFIG_SOURCE = """
from helpers.tiny_models import POLYFORMER
from refseg_jax.training.config import base_config

def get_config():
    config = base_config(POLYFORMER)
    config.data.update(train="scenes:train", eval="")
    config.train.update(batch_size=64, micro_batches=2)
    return config
"""


def run_plan(directory, *arguments, python_path=()):
    (directory / "tiny.py").write_text(CONFIG_SOURCE)
    command = [sys.executable, "-m", "refseg_jax.main", f"--config={directory / 'tiny.py'}", "--mode=plan", *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [TESTS_DIRECTORY, *python_path]))}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.skipif(not IS_PLUGIN_INSTALLED and not PLUGIN_DIRECTORY.exists(), reason="needs the `cuda` extra")
def test_plan_for_two_hosts_reduces_each_gradient_once(tmp_path):
    process = run_plan(tmp_path, "--device-kind=h100", "--devices=16", python_path=[PLUGIN_DIRECTORY])

    assert process.returncode == 0, process.stderr
    plan = dict(re.split(r"\s\s+", line) for line in process.stdout.splitlines())
    gradient_gib = 4 * int(re.search(r"\(([\d,]+) trainable", plan["Parameters"])[1].replace(",", "")) / 2**30
    collectives = re.fullmatch(r"\d+ all-reduce \((\S+) GiB per device\)", plan["Collectives per step"])
    assert float(collectives[1]) == pytest.approx(gradient_gib, rel=0.02)
    assert "fits in" in plan["Memory per device"]
    assert float(plan["Memory per device"].split()[0]) > 4 * gradient_gib  # the weights, two moments, the gradients
    assert float(re.search(r"write (\S+) GB", plan["Kernels per step"])[1]) > 7 * gradient_gib


@pytest.mark.skipif(IS_PLUGIN_INSTALLED, reason="the `cuda` extra is installed")
def test_plan_without_the_plugin_names_the_extra(tmp_path):
    process = run_plan(tmp_path, "--device-kind=h100")
    assert process.returncode == 1
    assert "pip install -e '.[cuda]'" in process.stderr
    assert "Traceback" not in process.stderr
