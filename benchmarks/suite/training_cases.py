"""The cases that run the training command in a subprocess, and read its metric log."""

import contextlib
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from refseg_jax.training.metric_log import read_metric_log

from .fixtures import get_model_directory, get_uniform_dataset
from .timing import Row, get_peak_host_bytes, suspend_other_cases
from .workload import Workload

MIN_QUICKSTART_MIOU = 0.8  # on a CPU, every seed in docs/benchmarks.md reaches it
POLL_SECONDS = 0.02


@contextlib.contextmanager
def start_training(preset: str, overrides: dict[str, object], workdir: Path) -> Iterator[psutil.Popen]:
    """Start the training command. At the end of the block, it is killed if it still runs."""
    command = [sys.executable, "-m", "refseg_jax.main", f"--config={preset}", f"--workdir={workdir}"]
    command += [f"--config.{key}={value}" for key, value in overrides.items()]
    print(subprocess.list2cmdline(command), flush=True)
    # The features of random networks do not belong in the user's cache.
    process = psutil.Popen(command, env=os.environ | {"XDG_CACHE_HOME": str(workdir.with_name("cache"))})
    try:
        yield process
    finally:
        if process.poll() is None:
            children = process.children(recursive=True)
            process.kill()
            psutil.wait_procs(children, timeout=5)  # they exit with their parent, and release the shared memory
        process.wait()


def read_step_entries(workdir: Path) -> list[dict[str, Any]]:
    """Return the log's entries for training steps. Raise `RuntimeError` if a step was skipped."""
    entries = read_metric_log(workdir)
    if skipped_steps := [entry["step"] for entry in entries if "skipped_examples" in entry]:
        raise RuntimeError(f"the loss or the gradient is not finite at step {skipped_steps[0]}")
    return [entry for entry in entries if "seconds_per_step" in entry]


def wait_for_entries(process: psutil.Popen, workdir: Path, entry_count: int) -> list[dict[str, Any]]:
    """Return the result of `read_step_entries`, once it has at least `entry_count` entries."""
    while len(entries := read_step_entries(workdir)) < entry_count:
        if process.poll() is not None:
            sys.exit(1)  # the command's error is the last line of the output
        time.sleep(POLL_SECONDS)
    return entries


def time_training(workload: Workload, preset: str, expressions_per_image: int = 1, remat: bool = False) -> list[Row]:
    """Time the training command on a stored dataset of JPEGs, including its input pipeline."""
    image_count = workload.get_training_image_count(preset)
    batch_size, log_every = image_count * expressions_per_image, 1 if workload.is_cpu else 20
    overrides: dict[str, object] = {
        "data.train": get_uniform_dataset(workload, 8 * image_count, expressions_per_image).name,
        "data.eval": "",
        "train.init_from": get_model_directory(workload, preset),
        "train.dtype": workload.dtype,
        "train.remat": remat,
        "train.expressions_per_image": expressions_per_image,
        "train.batch_size": batch_size,
        "train.micro_batches": workload.scale,
        "train.steps": 1_000_000,
        "train.checkpoint_every": 0,
        "train.log_every": log_every,
    }
    if workload.is_cpu:
        overrides["data.workers"] = 0
    if preset == "polyformer_b":
        overrides["model.recipe.augment_probability"] = 0  # augmentation would change the number of target tokens
    else:
        overrides["model.recipe.contrast.priors"] = "annotations"

    with tempfile.TemporaryDirectory(dir=workload.directory, ignore_cleanup_errors=True) as directory:
        workdir = Path(directory, "run")
        with start_training(preset, overrides, workdir) as process:
            first_entry, *_ = wait_for_entries(process, workdir, 1)
            with suspend_other_cases(workload):
                # These steps began before the lock was held, or read batches that were queued during compilation.
                warm_up_count = int(workload.runner_pid is not None) if workload.is_cpu else 3
                start = len(wait_for_entries(process, workdir, len(read_step_entries(workdir)) + warm_up_count))
                start_cpu_seconds = _count_cpu_seconds(process)
                entries = wait_for_entries(process, workdir, start + 3)[start:]
                cpu_seconds = _count_cpu_seconds(process) - start_cpu_seconds
                process.suspend()  # so that it does not disturb the next holder of the lock
    speed, step_seconds, flops, wait_seconds = (
        statistics.median(entry[key] for entry in entries)
        for key in ("expressions_per_second", "seconds_per_step", "flops_per_second", "input_wait_per_step")
    )
    row = Row(
        seconds=1 / speed,
        cpu_seconds=cpu_seconds / (len(entries) * log_every * batch_size),
        first_seconds=log_every * first_entry["seconds_per_step"] - (log_every - 1) * step_seconds,
        peak_bytes=get_peak_host_bytes(resource.RUSAGE_CHILDREN) if workload.is_cpu else 0,
        note=f"{step_seconds:.3g} s per step of {batch_size} expressions on {image_count} images, "
        f"{flops / 1e12:.3g} TFLOP/s, {wait_seconds / step_seconds:.0%} waiting for input",
    )
    return [row]


def _count_cpu_seconds(process: psutil.Process) -> float:
    return sum(sum(member.cpu_times()[:2]) for member in [process, *process.children(recursive=True)])


def check_resumed_training(workload: Workload, preset: str) -> list[Row]:
    """Stop a run of `preset` with SIGTERM, resume it with the same command, and check that it learns."""
    overrides: dict[str, object] = {}
    if preset == "cascade_base":
        overrides = {
            "data.train": get_uniform_dataset(workload, 4 if workload.is_tiny else 16, 4).name,
            "data.eval": "",
            "train.init_from": get_model_directory(workload, preset),
            "train.steps": 600,
            "train.log_every": 20,
        }
    if workload.is_tiny:
        overrides |= {"data.workers": 0, "train.steps": 100, "train.log_every": 5}
    with tempfile.TemporaryDirectory(dir=workload.directory) as directory:
        workdir = Path(directory, "run")
        with start_training(preset, overrides, workdir) as process:
            wait_for_entries(process, workdir, 1)
            process.terminate()
            process.wait()
        stopped_entries = read_step_entries(workdir)
        with start_training(preset, overrides, workdir) as process:
            if process.wait():
                sys.exit(1)
        entries, final_entry = read_step_entries(workdir), read_metric_log(workdir)[-1]

    # A run that restarted from step 0 would have replaced the first entries, whose times never repeat.
    is_resumed = len(entries) > len(stopped_entries) and entries[: len(stopped_entries)] == stopped_entries
    first_loss, last_loss = entries[0]["loss"], entries[-1]["loss"]
    note = (
        f"`{preset}` {'resumed' if is_resumed else 'did not resume'} at step {stopped_entries[-1]['step']} of "
        f"{entries[-1]['step']}, loss {first_loss:.3g} to {last_loss:.3g}"
    )
    has_passed = is_resumed and last_loss < first_loss
    if preset != "cascade_base":
        miou = next(value for key, value in final_entry.items() if key.endswith("/miou"))
        min_miou = 0 if workload.is_tiny else MIN_QUICKSTART_MIOU
        note += f", mIoU {miou:.3f} (minimum {min_miou})"
        has_passed &= miou >= min_miou
    return [Row(note=note, status="ok" if has_passed else "failed")]
