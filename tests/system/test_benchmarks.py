"""The benchmark scripts on tiny models. No test checks a timing."""

import dataclasses
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
from helpers.refer_files import make_dataset

import refseg_jax
from refseg_jax.models.modules import trace_parameter_shapes
from refseg_jax.models.registry import build_module
from refseg_jax.training.optimizer import split_frozen

BENCHMARK_DIRECTORY = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture(autouse=True)
def import_benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)


def run_script(script, *arguments):
    return subprocess.run([sys.executable, BENCHMARK_DIRECTORY / script, *arguments], capture_output=True, text=True)


def read_table(markdown):
    """Return the cells of each row by column name, by the row's first cell."""
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in markdown.splitlines()[7:] if line)
    return {row[0].replace("`", ""): dict(zip(header, row, strict=True)) for row in rows}


@pytest.mark.slow
def test_accelerator_script_records_a_failure_and_runs_the_other_cases(tmp_path):
    cases = ["cascade-one", "training", "pcan-parity:bfloat16"]
    options = ["--tiny", "--jobs=2", "--no-baselines", f"--cascade-model={tmp_path}", f"--out={tmp_path / 'out'}"]
    process = run_script("accelerator.py", *cases, *options)
    report = (tmp_path / "out" / "results.md").read_text("utf-8")
    table = read_table(report)
    assert [(name, row["Status"]) for name, row in table.items()] == list(
        zip(cases, ["**failed**", "ok", "ok"], strict=True)
    ), report
    assert process.returncode == 1
    assert "UserError" in table["cascade-one"]["Details"]
    assert "2 expressions on 2 images" in table["training"]["Details"]
    assert f"jax {jax.__version__}" in report


@pytest.mark.slow
def test_speed_prints_a_row_for_each_case(tmp_path):
    options = ["--tiny", f"--data={make_dataset(tmp_path / 'dataset')}", f"--out={tmp_path}"]
    table = read_table(run_script("speed.py", "pipeline", "scoring", *options).stdout)
    assert {name: row["Status"] for name, row in table.items()} == {"pipeline": "ok", "scoring": "ok"}


@pytest.mark.slow
def test_preparation_reports_the_number_of_stored_expressions(tmp_path):
    output = run_script("preparation.py", tmp_path, "--scale=0.001").stdout
    assert f"vg: {len(refseg_jax.open_dataset(tmp_path / 'big_vg')):,} expressions" in output


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize("preset", ["pcan_r50", "pcan_swin_b"])
def test_pcan_baseline_trains_as_many_parameters_as_our_model(preset):
    import torch
    from baselines.pcan import Pcan
    from baselines.pcan_loss import compute_loss
    from suite.model_configs import make_model_config

    config = dataclasses.replace(make_model_config(preset, is_tiny=True), decoder_layers=2)
    baseline = Pcan(config)
    inputs = torch.randn(2, 3, 24, 32), torch.full((2, 5), 3), torch.full((2, 4), 0.5), torch.ones(2, 6, 8)
    compute_loss(baseline, *inputs).backward()
    trained, _ = split_frozen(trace_parameter_shapes(build_module(config)), (), config.constant_parameters)
    expected_count = sum(spec.size for spec in trained.values())
    actual_counts = [
        sum(x.numel() for x in baseline.parameters() if x.requires_grad),
        sum(x.numel() for x in baseline.parameters() if x.grad is not None),
    ]
    assert actual_counts == [expected_count, expected_count]


def test_timeout_kills_the_running_case_and_skips_the_rest(tmp_path):
    from suite.runner import Runner
    from suite.workload import Workload

    children = set(psutil.Process().children(recursive=True))
    runner = Runner(Workload(tmp_path, "cpu", "float32"), tmp_path / "log.txt", deadline=time.monotonic() + 0.3)
    statuses = {index: rows[0].status for index, rows in runner.run_cases(["device", "device"], job_count=1)}
    assert statuses[0] in ("timed out", "not run")  # a stalled machine may miss the deadline before the first case
    assert statuses[1] == "not run"
    assert set(psutil.Process().children(recursive=True)) <= children


def test_speed_up_is_over_the_median_baseline_of_the_same_dtype():
    from suite.report import format_report
    from suite.timing import Row

    rows = [Row("cascade-one", 0.5), Row("cascade-one:bfloat16", 0.25), Row("cascade-one, further", 0.1)]
    rows += [Row("cascade-one-baseline", seconds) for seconds in (1.0, 1.5, 9.0)]
    table = read_table(format_report("\n" * 4, [*rows, Row("cascade-one-baseline, further", 0.05)]))
    assert [table[row.name]["Speed-up"] for row in rows[:3]] == ["3.00×", "", "0.50×"]
    assert (table["cascade-one"]["ms"], table["cascade-one"]["Per second"]) == ("500", "2")


def test_worst_error_finds_a_wrong_array_and_tolerates_noise_around_zero():
    from suite.parity_cases import compute_worst_error

    expected = {"large": np.array([300.0, 400.0]), "small": np.array([3.0, 4.0]), "zero": np.array([1e-9])}
    assert compute_worst_error(expected | {"small": np.array([3.0, 5.0])}, expected) == (0.2, "small")
    assert compute_worst_error(expected | {"zero": np.array([-1e-9])}, expected)[0] < 1e-8
    assert compute_worst_error(expected | {"large": np.array([np.nan, 0])}, expected)[1] == "large"
