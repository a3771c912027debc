"""Segment what a phrase refers to in images and videos, and train, compare, export or serve the models."""

import argparse
import importlib
import pkgutil
import textwrap
from collections.abc import Sequence

from .. import __version__
from ..errors import exit_on_user_error
from ..runtime.process import set_up_process

EPILOG = """\
examples:
  segment an image:
    refseg predict cascade-base image.jpg "the dog on the left"
  train on your own labels (`refseg-prep --help` lists the other formats):
    refseg-prep labelme labels/ data/mine
    refseg train data/mine
  train or evaluate with a preset or a config file:
    python -m refseg_jax.main --config=quickstart
"""


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `refseg`, with a subcommand for each public module of this package.

    Such a module defines `add_arguments(parser)` and `run(args)`, and its docstring is its help text. It defers slow
    imports to `run`, so that `--help` is fast.
    """
    parser = argparse.ArgumentParser(
        "refseg",
        description=textwrap.fill(__doc__),
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"refseg-jax {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module_info in pkgutil.iter_modules(__path__):
        if module_info.name.startswith("_"):
            continue
        command = importlib.import_module(f"{__name__}.{module_info.name}")
        subparser = subparsers.add_parser(module_info.name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the `refseg` command with the arguments `argv`, which default to those of the process."""
    args = build_parser().parse_args(argv)
    set_up_process()
    with exit_on_user_error():
        args.run(args)
