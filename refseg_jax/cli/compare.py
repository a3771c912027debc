"""Compare two evaluations of the same data, with paired intervals and the examples that changed most."""

import argparse

from ..io.files import parse_path
from ._arguments import parse_local_directory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `refseg compare` to `parser`."""
    parser.add_argument("first", metavar="RUN_A", help="a run directory, or one result directory such as RUN/eval/NAME")
    parser.add_argument("second", metavar="RUN_B", help="the one to compare with it; differences are B minus A")
    parser.add_argument("--dataset", metavar="DIRECTORY:SPLIT", help="the evaluated dataset, if it has moved since")
    parser.add_argument(
        "--out",
        type=parse_local_directory,
        default="runs/comparisons",
        help="the directory of the HTML page, which gets an unused name (default: runs/comparisons)",
    )


def run(args: argparse.Namespace) -> None:
    """Print and save a comparison for each dataset and protocol that `args.first` and `args.second` have in common."""
    from ..evaluation.comparison import compare_evaluations
    from ..evaluation.comparison_report import format_comparison, render_comparison_page
    from ..evaluation.stored_results import open_evaluated_dataset, pair_results, rescore_result
    from ..io.file_names import FileNameAllocator

    for index, (first, second) in enumerate(pair_results(parse_path(args.first), parse_path(args.second))):
        dataset = open_evaluated_dataset((first, second), args.dataset)
        comparison = compare_evaluations(rescore_result(first, dataset), rescore_result(second, dataset), dataset)
        page = render_comparison_page(comparison)
        page_path = FileNameAllocator(args.out).create_file(".html", second.directory.name)
        page_path.write_text(page, encoding="utf-8", errors="replace")
        print("\n" * bool(index) + format_comparison(comparison), f"report: {page_path}", sep="\n\n")
