"""Convert an official PolyFormer checkpoint to a model directory, which loads offline or from the Hub."""

import argparse

from ..errors import UserError
from ..io import files
from ._arguments import MODEL_HELP


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `refseg convert` to `parser`."""
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("out", help="the model directory to create; it must not exist, or must be empty")


def run(args: argparse.Namespace) -> None:
    """Read `args.model`, and save it as the model directory `args.out`."""
    output_directory = files.parse_path(args.out)
    if not files.is_missing_or_empty(output_directory):
        raise UserError(f"{output_directory} exists already: specify a new directory")

    from ..models.best_model import report_better_model
    from ..models.bundle import read_model, save_model
    from ..runtime.process import enable_compilation_cache

    enable_compilation_cache()
    save_model(read_model(args.model), output_directory)
    report_better_model(args.model)
    print(f"Wrote {output_directory}")
