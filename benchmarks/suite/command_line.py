"""What `speed.py` and `accelerator.py` share: their options, and the loop that runs cases and writes the report."""

import argparse
import contextlib
import importlib.util
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .cases import CASES, add_baselines
from .processes import call_in_subprocess
from .report import describe_machine, format_report, format_row
from .runner import Runner, make_environment
from .timing import Row
from .workload import Workload


def _check_case(case: str) -> str:
    name, _, dtype = case.partition(":")
    if name not in CASES or dtype not in ("", "float32", "bfloat16"):
        raise argparse.ArgumentTypeError(f"expected NAME[:float32|:bfloat16] with a NAME of {', '.join(CASES)}")
    return case


def parse_count(text: str) -> int:
    """Convert the value of an option that must be a positive integer."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def make_parser(description: str, default_cases: str, default_output: Path) -> argparse.ArgumentParser:
    """Return a parser of the options that both scripts have."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_option = parser.add_argument
    add_option("cases", nargs="*", type=_check_case, default=default_cases.split(), help=f"default: {default_cases}")
    add_option("--out", type=Path, default=default_output, help="receives results.md and log.txt (%(default)s)")
    add_option("--directory", type=Path, help="keep the generated models, datasets and compiled functions here")
    add_option("--data", type=Path, help="a prepared dataset that supplies images, polygons and expressions")
    add_option("--scale", type=parse_count, default=1, help="a multiplier of the batch sizes and the dataset sizes")
    add_option("--cascade-model", help="a cascade to time in place of random weights, such as cascade-base")
    add_option("--no-baselines", action="store_true", help="omit the baselines, which run if PyTorch is installed")
    add_option("--tiny", action="store_true", help="use tiny models, to test the benchmarks themselves")
    return parser


@contextlib.contextmanager
def open_workload(args: argparse.Namespace) -> Iterator[tuple[Workload, str]]:
    """Yield the workload that `args` describe, and a description of the devices."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the runner kills its processes
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        directory = (args.directory or Path(temporary_directory)).resolve()
        directory.mkdir(parents=True, exist_ok=True)
        platform, devices = call_in_subprocess("suite.report:describe_devices", environment=make_environment(directory))
        dtype = "float32" if platform == "cpu" else "bfloat16"
        yield Workload(directory, platform, dtype, args.tiny, args.scale, args.data, args.cascade_model), devices


def select_cases(args: argparse.Namespace, workload: Workload) -> list[str]:
    """Return `args.cases` with their baselines, if PyTorch can run those on the same kind of device."""
    has_baselines = not args.no_baselines and workload.platform != "tpu" and importlib.util.find_spec("torch")
    return add_baselines(args.cases) if has_baselines else args.cases


def run_and_report(
    workload: Workload, devices: str, cases: list[str], output_directory: Path, job_count: int, deadline: float
) -> None:
    """Run `cases`, and rewrite the report after each. Exit with code 1 unless every row's status is "ok"."""
    output_directory.mkdir(parents=True, exist_ok=True)
    report_path, log_path = output_directory / "results.md", output_directory / "log.txt"
    log_path.write_text("")
    machine, rows = describe_machine(workload, devices), []
    rows_by_case = [[Row(case, status="not run")] for case in cases]
    for index, case_rows in Runner(workload, log_path, deadline).run_cases(cases, job_count):
        rows_by_case[index] = case_rows
        rows = [row for case_rows in rows_by_case for row in case_rows]
        report_path.write_text(format_report(machine, rows), "utf-8")
        print(*(format_row(row, rows) for row in case_rows), sep="\n", file=sys.stderr, flush=True)
    print(format_report(machine, rows))
    print(f"Wrote {report_path}, and the output of each case to {log_path}", file=sys.stderr)
    if any(row.status != "ok" for row in rows):
        sys.exit(1)
