"""Runs each case in a process of its own, so that a failure or a timeout affects only that case's rows."""

import concurrent.futures
import contextlib
import dataclasses
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock
import psutil
import pydantic

from .timing import Row, signal_processes
from .workload import Workload

OUT_OF_MEMORY_MESSAGES = ("out of memory", "resource_exhausted", "alloc_failed")


def make_environment(workload_directory: Path, *, is_offline: bool = True) -> dict[str, str]:
    """Return the environment of a case's process. The user's variables take precedence."""
    defaults = {
        "CUDA_VISIBLE_DEVICES": "0",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the cases share the GPU
        "JAX_COMPILATION_CACHE_DIR": str(workload_directory / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
        "HF_HUB_OFFLINE": str(int(is_offline)),
        "PYTHONUNBUFFERED": "1",
    }
    import_paths = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])])
    return defaults | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(import_paths)}


class Runner:
    """Runs cases on `workload` until `deadline`, a value of `time.monotonic`, and appends their output to a log."""

    def __init__(self, workload: Workload, log_path: Path, deadline: float = math.inf) -> None:
        self.workload = workload
        self.log_path = log_path
        self.deadline = deadline

    def run_cases(self, cases: list[str], job_count: int) -> Iterator[tuple[int, list[Row]]]:
        """Run `job_count` of `cases` at a time, and yield the index and the rows of each as it ends.

        A case that runs out of memory beside others is run again alone, and its index is then yielded twice.
        """
        retry_indices = []
        with concurrent.futures.ThreadPoolExecutor(job_count) as executor:
            try:
                futures = {executor.submit(self._run_case, case, job_count > 1): i for i, case in enumerate(cases)}
                for future in concurrent.futures.as_completed(futures):
                    rows = future.result()
                    if job_count > 1 and rows[0].status == "out of memory":
                        retry_indices.append(futures[future])
                    yield futures[future], rows
                for index in retry_indices:
                    yield index, self._run_case(cases[index], is_parallel=False)
            except BaseException:
                self.deadline = -math.inf  # each thread then kills its process
                raise

    def _run_case(self, case: str, is_parallel: bool) -> list[Row]:
        start_time = time.monotonic()
        if start_time >= self.deadline:
            return [Row(case, note="the timeout expired before it started", status="not run")]
        name, _, dtype = case.partition(":")
        runner_pid = os.getpid() if is_parallel else None
        workload = dataclasses.replace(self.workload, dtype=dtype or self.workload.dtype, runner_pid=runner_pid)
        with tempfile.TemporaryDirectory(dir=workload.directory) as directory:
            output_path, result_path = Path(directory, "output"), Path(directory, "rows.json")
            arguments = [name, pydantic.TypeAdapter(Workload).dump_json(workload).decode(), str(result_path)]
            exit_code = self._run_worker(arguments, output_path)
            output = output_path.read_text("utf-8", errors="replace")
            if result_path.exists():
                rows = [Row(*fields) for fields in json.loads(result_path.read_text())]
            else:
                rows = [_describe_failure(exit_code, output)]
                self._resume_other_cases()
        with self.log_path.open("a", encoding="utf-8") as log:
            log.write(f"==> {case}: {rows[0].status} after {time.monotonic() - start_time:.0f} s\n{output}\n")
        return [row._replace(name=f"{case}, {row.name}" if row.name else case) for row in rows]

    def _run_worker(self, arguments: list[str], output_path: Path) -> int | None:
        """Return the exit code of `worker.py`, or None if the deadline passes first. No subprocess outlives it."""
        command = [sys.executable, "-m", "suite.worker", *arguments]
        environment = make_environment(self.workload.directory, is_offline=not self.workload.cascade_model)
        with output_path.open("wb") as output:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, process_group=0
            )
        try:
            while process.poll() is None and time.monotonic() < self.deadline:
                time.sleep(0.1)
            return process.poll()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _resume_other_cases(self) -> None:
        """A case that is killed while it holds the timing lock leaves the others suspended."""
        with filelock.FileLock(self.workload.directory / "timing.lock"):
            signal_processes(psutil.Process().children(recursive=True), psutil.Process.resume)


def _describe_failure(exit_code: int | None, output: str) -> Row:
    if exit_code is None:
        return Row(status="timed out")
    is_out_of_memory = any(message in output.lower() for message in OUT_OF_MEMORY_MESSAGES)
    lines = output.strip().splitlines() or [""]
    message = next((line for line in reversed(lines) if "error" in line.lower()), lines[-1])
    return Row(note=f"exit code {exit_code}: {message:.200}", status="out of memory" if is_out_of_memory else "failed")
