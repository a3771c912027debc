"""`refseg score` in a process that cannot import JAX."""

import json
import subprocess
import sys

from helpers.refer_files import SQUARE, make_dataset


def test_score_runs_without_jax_and_writes_to_the_default_directory(tmp_path):
    dataset_directory = make_dataset(tmp_path / "dataset", splits={"val": [1]})
    (tmp_path / "results.json").write_text(json.dumps([{"id": "refcoco:100", "segmentation": SQUARE}]))
    script = "import sys; sys.modules['jax'] = None; from refseg_jax.cli import main; main()"
    command = [sys.executable, "-c", script, "score", f"{dataset_directory}:val", "results.json"]
    assert "mIoU 0.250" in subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "4 expressions" in (tmp_path / "runs/scores/dataset_val/report.html").read_text("utf-8")
