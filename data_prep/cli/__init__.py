"""The `refseg-prep` command. Each subcommand imports its implementation when it runs, so that --help is fast."""

import argparse
import io
import sys
from collections.abc import Sequence

from refseg_jax import __version__
from refseg_jax.errors import exit_on_user_error
from refseg_jax.runtime.process import set_up_process

from . import autolabel, boxes, masks, prepare, show


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `refseg-prep`. Each subcommand sets `run` to its function."""
    parser = argparse.ArgumentParser("refseg-prep", description="Prepare datasets for refseg-jax.")
    parser.add_argument("--version", action="version", version=f"refseg-jax {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    prepare.add_parsers(subparsers)
    show.add_parser(subparsers)
    boxes.add_parser(subparsers)
    masks.add_parser(subparsers)
    autolabel.add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run `refseg-prep` with the arguments `argv`, by default those of the process."""
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the summary quotes labels and file names
    set_up_process()
    with exit_on_user_error():
        args.run(args)
