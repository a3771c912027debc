"""The cases that check a device's results: against the goldens in tests/, and against float32 on the CPU."""

import concurrent.futures
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from .fixtures import get_model_directory, get_uniform_dataset
from .processes import CPU_ONLY, call_in_subprocess
from .timing import Row
from .workload import Workload

# The limits of `compute_worst_error`, by dtype and kind of array.
TOLERANCES = {"float32": {"outputs": 2e-4, "gradients": 1e-2}, "bfloat16": {"outputs": 0.1, "gradients": 0.5}}


def run_tests(workload: Workload, path: str) -> list[Row]:
    """Run those tests under `path` that need no other files, on the default device and with its full compiler."""
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider", path]
    command += ["-m", "not shared and not torch and not downloads and not large"]
    environment = {"XLA_FLAGS": "", **os.environ}  # the tests' default would disable LLVM's optimizations
    process = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, stdout=subprocess.PIPE, text=True)
    print(process.stdout)
    summary = process.stdout.strip().rpartition("\n")[2]
    return [Row(note=f"`{path}`: {summary}", status="failed" if process.returncode else "ok")]


def compute_worst_error(actual: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> tuple[float, str]:
    """Return the largest relative error of an array in the Euclidean norm, and that array's name.

    Some gradients are zero in theory, so a norm counts as at least a tenth of the median norm. NaN is infinitely wrong.
    """
    norms = {name: np.linalg.norm(array) for name, array in expected.items()}
    min_norm = 0.1 * np.median(list(norms.values()))
    errors = {name: np.linalg.norm(actual[name] - expected[name]) / max(norms[name], min_norm) for name in expected}
    return max((float(np.nan_to_num(error, nan=np.inf)), name) for name, error in errors.items())


def compare_with_cpu(workload: Workload, preset: str) -> list[Row]:
    """Compare the device's results for `preset` in `workload.dtype` with those of the CPU in float32.

    The CPU runs in a process of its own, since the default backend selects the fast paths.
    """
    if preset == "cascade_base":
        entry_point, source = "suite.parity_outputs:compute_cascade_outputs", get_model_directory(workload, preset)
        arguments: tuple = (source,)
    else:
        entry_point = "suite.parity_outputs:compute_outputs_and_gradients"
        arguments = preset, workload.is_tiny, get_uniform_dataset(workload, 2, 2).name
    with concurrent.futures.ThreadPoolExecutor() as executor:
        reference = executor.submit(call_in_subprocess, entry_point, *arguments, "float32", environment=CPU_ONLY)
        actual = call_in_subprocess(entry_point, *arguments, workload.dtype, environment={})
        expected = reference.result()
    notes, has_passed = [], True
    for kind in expected:
        (error, name), tolerance = compute_worst_error(actual[kind], expected[kind]), TOLERANCES[workload.dtype][kind]
        notes.append(f"{kind} {error:.2g} at `{name}` (limit {tolerance:g})")
        has_passed &= error <= tolerance
    return [Row(note=f"worst relative error: {', '.join(notes)}", status="ok" if has_passed else "failed")]
