"""`refseg-prep boxes`."""

import argparse
from pathlib import Path

from refseg_jax.errors import UserError

from .arguments import add_dtype_argument, add_shard_argument, add_split_arguments, get_stated_splits, open_splits


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    """Add the `boxes` subcommand to `subparsers`."""
    parser = subparsers.add_parser("boxes", help="add the prior boxes that PCAN trains against")
    add_split_arguments(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--detector", help="GLIP's .pth file, GLIPModel/GLIP, or a Hugging Face zero-shot detector")
    source.add_argument("--from", dest="file", type=Path, metavar="JSON", help="a JSON list of {id, bbox, score}")
    source.add_argument("--from-annotations", action="store_true", help="use the boxes of each image's other objects")
    add_shard_argument(parser)
    add_dtype_argument(parser)
    parser.add_argument("--replace", action="store_true", help="replace stored boxes from another source")
    parser.set_defaults(run=_add_boxes)


def _add_boxes(args: argparse.Namespace) -> None:
    from ..prior_boxes.job import add_prior_boxes
    from ..prior_boxes.sources import load_detector_source, make_annotation_source, read_file_source

    directory, split_names = get_stated_splits(args)
    datasets = open_splits(directory, split_names)
    if args.from_annotations:
        source = make_annotation_source()
    elif args.file:
        source, covered_splits = read_file_source(args.file, open_splits(directory))
        uncovered_splits = [dataset.split for dataset in datasets if dataset.split not in covered_splits]
        if uncovered_splits and split_names:
            raise UserError(f"{args.file} has no detections for the split {uncovered_splits[0]}")
        datasets = [dataset for dataset in datasets if dataset.split in covered_splits]
    else:
        source = load_detector_source(args.detector, args.dtype)
    add_prior_boxes(datasets, source, args.shard, replace=args.replace)
