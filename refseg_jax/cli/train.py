"""Fine-tune a model on your own dataset, with no config. A stopped run resumes when you repeat the command."""

import argparse
import math

from ._arguments import parse_bounded_float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `refseg train` to `parser`."""
    parser.add_argument("dataset", metavar="DATASET", help="a directory that `refseg-prep` wrote, such as data/mine")
    parser.add_argument(
        "--model",
        default="cascade-base",
        help="the starting model: a name that `refseg models` lists, a run or model directory, an official "
        "PolyFormer .pt file, or a Hub id (default: cascade-base)",
    )
    parser.add_argument("--workdir", metavar="DIR", help="the run directory (default: runs/<the name of DATASET>)")
    parser.add_argument(
        "--max-minutes",
        type=lambda text: parse_bounded_float(text, 0, math.inf),
        default=60.0,
        metavar="N",
        help="shorten the schedule if its training steps would take longer on this machine (default: 60)",
    )


def run(args: argparse.Namespace) -> None:
    """Fine-tune `args.model` on `args.dataset`, and print the held-out scores before and after."""
    from ..runtime.devices import check_required_accelerator
    from ..runtime.process import enable_compilation_cache
    from ..training.fine_tuning import fine_tune

    check_required_accelerator()
    enable_compilation_cache()
    fine_tune(args.dataset, model=args.model, workdir=args.workdir, max_minutes=args.max_minutes)
