"""`refseg-prep show`."""

import argparse

from refseg_jax.errors import UserError
from refseg_jax.io import files

from .arguments import parse_example_count


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    """Add the `show` subcommand to `subparsers`."""
    parser = subparsers.add_parser("show", help="write an HTML page of a dataset's examples and statistics")
    parser.add_argument("dataset", help="the dataset directory, local or gs://bucket/directory")
    parser.add_argument(
        "--count", type=parse_example_count, default=24, metavar="N", help="examples per split (default: 24)"
    )
    parser.add_argument("--out", metavar="HTML", help="the file to write (default: show.html in the dataset)")
    parser.set_defaults(run=_show_dataset)


def _show_dataset(args: argparse.Namespace) -> None:
    from refseg_jax.data.sources import parse_dataset_name

    from ..show import write_page
    from ..writer.replacement import PAGE_FILE_NAME

    directory_name, split = parse_dataset_name(args.dataset)
    dataset_directory = files.parse_path(directory_name)
    output_path = files.parse_path(args.out) if args.out else dataset_directory / PAGE_FILE_NAME
    if output_path.suffix.lower() not in (".html", ".htm") or output_path.is_dir():
        raise UserError(f"--out must be an .html file, got {output_path}")
    write_page(dataset_directory, output_path, args.count, split)
    print(f"Wrote {output_path}")
