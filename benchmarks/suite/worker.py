"""Runs one case for `runner.py`: python -m suite.worker NAME WORKLOAD_JSON RESULT_FILE"""

import json
import pkgutil
import sys
from pathlib import Path

import pydantic

from .cases import CASES
from .workload import Workload

if __name__ == "__main__":
    name, workload_json, result_path = sys.argv[1:]
    workload = pydantic.TypeAdapter(Workload).validate_json(workload_json)
    rows = pkgutil.resolve_name(CASES[name].entry_point)(workload, *CASES[name].arguments)
    Path(result_path).write_text(json.dumps(rows))
