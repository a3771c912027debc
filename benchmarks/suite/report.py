"""Formats the rows as a Markdown table, below the hardware and the versions that produced them."""

import contextlib
import importlib.metadata
import os
import platform
import re
import shutil
import statistics
import subprocess
from pathlib import Path

import psutil

from .cases import get_baseline_name
from .timing import Row
from .workload import Workload

PACKAGES = ("refseg-jax", "jax", "jaxlib", "libtpu", "nvidia-cudnn-cu13", "flax", "torch", "transformers")
COLUMNS = ("Case", "Status", "ms", "Per second", "Speed-up", "CPU ms", "First call, s", "Peak GiB", "Details")
LEGEND = "Times are per expression, except the first call, which includes compilation. The baselines use PyTorch."


def describe_devices() -> tuple[str, str]:
    """Return JAX's platform and a description of its devices. This claims the devices for the calling process."""
    import jax  # the runner, which imports this module, must leave the devices to the cases

    return jax.default_backend(), f"{jax.device_count()} × {jax.devices()[0].device_kind}"


def describe_machine(workload: Workload, devices: str) -> str:
    """Return a Markdown list of the `devices`, the host, the versions and the settings."""
    if workload.platform == "gpu" and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
        devices += f", driver {subprocess.run(query, capture_output=True, text=True).stdout.strip()}"
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    settings = [f"{workload.dtype} unless a case names its dtype", f"scale {workload.scale}"]
    if workload.is_tiny:
        settings.append("**tiny models**")
    if flags := os.environ.get("XLA_FLAGS"):
        settings.append(f"`XLA_FLAGS={flags}`")
    return (
        f"- Devices: {devices}\n"
        f"- Host: {match[1] if match else platform.machine()}, {os.process_cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()} {platform.release()}\n"
        f"- Versions: {', '.join(versions)}\n"
        f"- Settings: {', '.join(settings)}\n"
    )


def format_row(row: Row, all_rows: list[Row]) -> str:
    """Return the table line of `row`. Its speed-up is over the median of its baseline's rows in `all_rows`."""
    case, separator, part = row.name.partition(", ")
    baseline_name = get_baseline_name(case) + separator + part
    baseline_times = [other.seconds for other in all_rows if other.name == baseline_name and other.seconds > 0]
    is_timed = row.seconds > 0
    cells = [
        f"`{case}`{separator}{part}",
        row.status if row.status == "ok" else f"**{row.status}**",
        _format_number(1000 * row.seconds),
        _format_number(1 / row.seconds) if is_timed else "",
        f"{statistics.median(baseline_times) / row.seconds:.2f}×" if is_timed and baseline_times else "",
        _format_number(1000 * row.cpu_seconds),
        _format_number(row.first_seconds),
        _format_number(row.peak_bytes / 2**30),
        row.note.replace("|", r"\|"),
    ]
    return f"| {' | '.join(cells)} |"


def format_report(machine: str, rows: list[Row]) -> str:
    """Return the Markdown page with the description `machine` and the table of `rows`."""
    header = f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|"
    return "\n".join([machine, LEGEND, "", header, *(format_row(row, rows) for row in rows), ""])


def _format_number(value: float) -> str:
    return "" if not value else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
