"""Check and time all three models on a GPU or TPU, and write a table that you can send us. Nothing is downloaded.

    python benchmarks/accelerator.py [CASE[:float32] ...] [--out DIRECTORY]

Compilation takes most of the time, so on a GPU several cases run at once, and the others are suspended while one is
timed. A TPU allows one process at a time. A case that fails or times out is recorded, and the others continue.
"""

import os
import sys
import time
from pathlib import Path

from suite.command_line import make_parser, open_workload, parse_count, run_and_report, select_cases

# The cases start in this order. Those that compile longest are first, so that parallel jobs finish together.
DEFAULT_CASES = (
    "training pcan-resume polyformer-resume polyformer-goldens pcan-r50-training evaluation training-4 "
    "pcan-parity:bfloat16 polyformer-parity:bfloat16 cascade-resume polyformer-parity:float32 pcan-parity:float32 one "
    "cascade-one pcan-r50-one cascade-parity:bfloat16 cascade-parity:float32 glip-goldens device"
)
MAX_JOB_COUNT = 6
CORES_PER_JOB = 2


def main() -> None:
    """Run the cases that the command line names."""
    start_time = time.monotonic()
    parser = make_parser(__doc__, DEFAULT_CASES, Path("runs/accelerator"))
    parser.add_argument("--jobs", type=parse_count, help=f"cases at a time (up to {MAX_JOB_COUNT}; 1 on a TPU)")
    parser.add_argument("--timeout", type=float, default=570, help="seconds after which all cases stop (570)")
    args = parser.parse_args()
    with open_workload(args) as (workload, devices):
        if workload.is_cpu and not args.tiny:
            sys.exit("JAX found only the CPU. Install its plugin with `pip install -e '.[cuda]'`, or '.[tpu]'")
        parallel_job_count = max(1, min(MAX_JOB_COUNT, (os.process_cpu_count() or 1) // CORES_PER_JOB))
        job_count = 1 if workload.platform == "tpu" else args.jobs or parallel_job_count
        run_and_report(workload, devices, select_cases(args, workload), args.out, job_count, start_time + args.timeout)


if __name__ == "__main__":
    main()
