"""Train the rows of an ablation study from several seeds, and write their table. Run it again to resume."""

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `refseg ablate` to `parser`."""
    parser.add_argument("study", type=Path, help="a TOML file; the results and the table are written next to it")
    parser.add_argument("--rows", nargs="+", default=(), metavar="TITLE", help="train only these rows")
    parser.add_argument("--seeds", nargs="+", type=int, default=(), metavar="SEED", help="train only these seeds")
    parser.add_argument("--workdir", type=Path, help="the parent of the run directories; default: runs/<study>")


def run(args: argparse.Namespace) -> None:
    """Train the runs of `args.study` that have no result, and print its table."""
    from ..runtime.multihost import PREEMPTED_EXIT_CODE
    from ..runtime.process import enable_compilation_cache
    from ..training.ablation import AblationStudy, PreemptedError

    enable_compilation_cache()
    study = AblationStudy(args.study, args.workdir or Path("runs", args.study.stem))
    try:
        study.run(args.rows, args.seeds)
    except PreemptedError:
        sys.exit(PREEMPTED_EXIT_CODE)
    print(study.format_table(), end="")
