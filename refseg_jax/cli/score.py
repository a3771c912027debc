"""Score any tool's predictions on a dataset, and write a report."""

import argparse

from ..errors import UserError
from ..io.files import parse_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `refseg score` to `parser`."""
    parser.add_argument("dataset", metavar="DATASET:SPLIT", help="the ground truth, such as data/refcoco:val")
    parser.add_argument(
        "predictions", type=parse_path, help="a JSON list of COCO results, each with its expression's id"
    )
    parser.add_argument(
        "--protocol",
        choices=["native", "polyformer"],
        default="native",
        help="compare masks at the image's size, or at 512×512 as PolyFormer's authors do (default: native)",
    )
    parser.add_argument(
        "--out",
        type=parse_path,
        default="runs/scores",
        help="the directory in which a subdirectory of results is created (default: runs/scores)",
    )


def run(args: argparse.Namespace) -> None:
    """Score `args.predictions` on `args.dataset`, print the metrics, and save the report under `args.out`."""
    from ..data.sources import open_datasets
    from ..evaluation.results import format_results, get_directory_names, save_evaluation
    from ..evaluation.scoring import score_file

    datasets = open_datasets(args.dataset, "the dataset")
    if len(datasets) != 1:
        raise UserError(f"expected exactly one DATASET:SPLIT, got {args.dataset!r}")
    [dataset] = datasets
    evaluation = score_file(args.predictions, dataset, args.protocol)
    print(f"{dataset.name}: {format_results(evaluation.metrics)}")
    missing_count = evaluation.metrics["missing"]
    if missing_count:
        print(f"  expressions without a prediction, counted as misses: {missing_count}")
    resized_count = sum(prediction.rings is None for prediction in evaluation.predictions) - missing_count
    if args.protocol == "polyformer" and resized_count:
        print(f"  predictions without polygons, whose masks were resized to 512×512 instead: {resized_count}")
    [directory_name] = get_directory_names(datasets)
    output_directory = save_evaluation(evaluation, dataset, args.out / directory_name, with_predictions=False)
    print(f"  report: {output_directory / 'report.html'}")
