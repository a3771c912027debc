"""Time the main code paths with random weights at the published model sizes. docs/benchmarks.md has the results.

    python benchmarks/speed.py [CASE[:bfloat16] ...] [--data data/refcoco] [--rounds 2]

Each case runs in its own process, and is followed by its PyTorch baseline if it has one. They use the
CPU, one GPU or all TPU chips of one host. Nothing is downloaded, except a model that --cascade-model names.
"""

import math
from pathlib import Path

from suite.command_line import make_parser, open_workload, parse_count, run_and_report, select_cases

DEFAULT_CASES = (
    "device one evaluation real-lengths training training-4 training-remat pipeline pipeline-4 scoring scoring-512 "
    "pcan-r50-one pcan-r50-training pcan-swin-one pcan-swin-training cascade-one glip"
)


def main() -> None:
    """Run the cases that the command line names."""
    parser = make_parser(__doc__, DEFAULT_CASES, Path("runs/speed"))
    parser.add_argument("--rounds", type=parse_count, default=1, help="the number of times that all the cases run (1)")
    parser.add_argument("--jobs", type=parse_count, default=1, help="cases that compile at a time; one is timed (1)")
    args = parser.parse_args()
    with open_workload(args) as (workload, devices):
        cases = select_cases(args, workload) * args.rounds
        run_and_report(workload, devices, cases, args.out, args.jobs, deadline=math.inf)


if __name__ == "__main__":
    main()
