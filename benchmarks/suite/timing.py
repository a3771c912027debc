"""The result of a benchmark case, and the timing of a function. This module imports neither JAX nor PyTorch."""

import contextlib
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import filelock
import psutil

from .workload import IMAGE_EXPRESSIONS, Workload

ACCELERATOR_MIN_SECONDS = 1.0  # an accelerator's short calls are repeated for at least this long
DRAIN_SECONDS = 0.5  # for the device to finish the work that suspended processes have queued


class Row(NamedTuple):
    """One row of the results. Times are per expression, and 0 where they were not measured."""

    name: str = ""  # the runner prepends the name of the case
    seconds: float = 0  # the median wall time after the first call
    cpu_seconds: float = 0  # over all threads
    first_seconds: float = 0  # of the complete first call, including compilation
    peak_bytes: int = 0  # on the device that computes
    note: str = ""
    status: str = "ok"  # or "failed", "out of memory", "timed out" or "not run"


def time_function(function: Callable[[], object], workload: Workload, run_count: int, item_count: int = 1) -> Row:
    """Time a first call of `function`, and at least `run_count` more. Each must finish `item_count` expressions."""

    def time_call() -> tuple[float, float]:
        start, cpu_start = time.perf_counter(), time.process_time()
        function()
        return time.perf_counter() - start, time.process_time() - cpu_start

    first_seconds, _ = time_call()
    with suspend_other_cases(workload):
        end_time = time.monotonic() + (0 if workload.is_cpu else ACCELERATOR_MIN_SECONDS)
        durations: list[tuple[float, float]] = []
        while len(durations) < run_count or time.monotonic() < end_time:
            durations.append(time_call())
    seconds, cpu_seconds = (statistics.median(column) / item_count for column in zip(*durations, strict=True))
    return Row(seconds=seconds, cpu_seconds=cpu_seconds, first_seconds=first_seconds)


def time_expressions(predict_masks: Callable[[list[str]], object], workload: Workload) -> tuple[Row, Row]:
    """Time `predict_masks` on one expression about an image, and on each further expression in the same call."""
    single = time_function(lambda: predict_masks(IMAGE_EXPRESSIONS[:1]), workload, run_count=5)
    multiple = time_function(lambda: predict_masks(IMAGE_EXPRESSIONS), workload, run_count=3)
    further_count = len(IMAGE_EXPRESSIONS) - 1
    seconds = (multiple.seconds - single.seconds) / further_count
    cpu_seconds = (multiple.cpu_seconds - single.cpu_seconds) / further_count
    return single, Row("further expression", seconds, cpu_seconds, note=f"{seconds / single.seconds:.1%} of the first")


@contextlib.contextmanager
def suspend_other_cases(workload: Workload) -> Iterator[None]:
    """Hold the timing lock, and suspend the runner's other cases, whose compilation would disturb a measurement."""
    if workload.runner_pid is None:
        yield
        return
    with filelock.FileLock(workload.directory / "timing.lock"):
        own_processes = {psutil.Process(), *psutil.Process().children(recursive=True)}
        other_processes = set(psutil.Process(workload.runner_pid).children(recursive=True)) - own_processes
        try:
            signal_processes(other_processes, psutil.Process.suspend)
            time.sleep(DRAIN_SECONDS)
            yield
        finally:
            signal_processes(other_processes, psutil.Process.resume)


def signal_processes(processes: Iterable[psutil.Process], send_signal: Callable[[psutil.Process], None]) -> None:
    """Call `send_signal` on each of `processes` that still exists."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            send_signal(process)


def get_peak_host_bytes(who: int = resource.RUSAGE_SELF) -> int:
    """Return the peak resident memory of this process, or of its largest finished child for `RUSAGE_CHILDREN`."""
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
