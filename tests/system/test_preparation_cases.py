"""The installed `refseg-prep` on the shared edge cases."""

import json
import shutil
import subprocess
import sys

import pytest
from helpers.goldens import SHARED


@pytest.mark.slow
@pytest.mark.shared
@pytest.mark.parametrize("directory_name", ["cases", "cases_reported"])
def test_edge_cases_give_expected_examples_or_errors(directory_name, tmp_path):
    directory = shutil.copytree(SHARED / directory_name, tmp_path / "cases", copy_function=shutil.copyfile)
    for path in directory.glob("coco-path-field/expected.json"):  # it lists only the examples that have a target
        case = json.loads(path.read_text())
        path.write_text(json.dumps(case | {"args": [*case["args"], "--max-negatives", "0"]}))
    command = [sys.executable, SHARED / "cases" / "check.py", directory]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
