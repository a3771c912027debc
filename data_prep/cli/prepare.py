"""The subcommands that convert an annotation format to a dataset."""

import argparse
from typing import TYPE_CHECKING

from refseg_jax.errors import UserError
from refseg_jax.io import files

from ..issues import InvalidAnnotationError, IssueLog
from .arguments import (
    DEFAULT_MAX_NEGATIVES,
    add_overwrite_argument,
    format_next_steps,
    parse_count,
    parse_fraction,
    parse_local_path,
)

if TYPE_CHECKING:
    from ..writer.jobs import JobSource

# The description of each subcommand, and that of its `source` argument.
USER_FORMATS = {
    "coco": ("COCO JSON, from CVAT, Roboflow or Label Studio", "the JSON file, or a directory with one per split"),
    "labelme": ("LabelMe's JSON files", "a directory of JSON files, or one JSON file"),
    "yolo": ("YOLO's polygons or boxes", "the dataset's directory, or its data.yaml"),
    "table": ("a table with the columns image, expression and mask", "a CSV, TSV or JSON Lines file"),
    "templates": ("names, positions and relations generated from COCO JSON", "the JSON file, or a directory of them"),
}
PUBLISHED_FORMATS = {
    "refer": (
        "RefCOCO, RefCOCO+, RefCOCOg, gRefCOCO or ReferIt, in the layout of the refer toolkit",
        "the directory that contains refcoco/ and images/",
    ),
    "visual-genome": ("Visual Genome's regions", "the directory of region_descriptions.json and image_data.json"),
    "davis": ("Ref-DAVIS17", "the directory that contains DAVIS/ and davis_text_annotations/"),
    "flickr30k": ("Flickr30k Entities", "the directory that contains Sentences/ and Annotations/"),
    "seqtr": ("SeqTR's instances.json", "the file, or its directory"),
}


def add_parsers(subparsers: argparse._SubParsersAction) -> None:
    """Add a subcommand for each annotation format to `subparsers`."""
    parsers = {
        name: _add_format_parser(subparsers, name, description, source_help)
        for name, (description, source_help) in (USER_FORMATS | PUBLISHED_FORMATS).items()
    }
    for name in USER_FORMATS:
        parsers[name].add_argument(
            "--val-fraction",
            type=parse_fraction,
            metavar="F",
            help="the fraction of images to hold out (default: 0.1, unless the annotations have splits)",
        )
    for name in ("coco", "yolo"):
        parsers[name].add_argument(
            "--max-negatives",
            type=parse_count,
            default=DEFAULT_MAX_NEGATIVES,
            metavar="N",
            help="the most labels that an image lacks to store as absent expressions; "
            f"use 0 if not every object is labeled (default: {DEFAULT_MAX_NEGATIVES})",
        )
    parsers["refer"].add_argument(
        "--name",
        default="refcoco",
        help="the dataset: refcoco (default), refcoco+, refcocog, grefcoco or refclef (ReferIt)",
    )
    parsers["refer"].add_argument(
        "--split-by", help="the partition (default: unc; for refcocog umd, which also has google; for refclef berkeley)"
    )
    parsers["visual-genome"].add_argument(
        "--val-fraction",
        type=parse_fraction,
        default=0.0,
        metavar="F",
        help="the fraction of images to hold out (default: 0)",
    )
    parsers["seqtr"].add_argument(
        "--image-data",
        type=parse_local_path,
        metavar="JSON",
        help="Visual Genome's image_data.json, if it is not found automatically",
    )


def _add_format_parser(
    subparsers: argparse._SubParsersAction, name: str, description: str, source_help: str
) -> argparse.ArgumentParser:
    parser = subparsers.add_parser(name, help=description, description=description)
    parser.add_argument("source", type=parse_local_path, help=source_help)
    parser.add_argument("out", help="the dataset directory to create, local or gs://bucket/directory")
    if name != "davis":
        parser.add_argument(
            "--images", type=parse_local_path, metavar="DIR", help="the image directory, if not found automatically"
        )
    parser.add_argument("--skip-bad", action="store_true", help="skip invalid images and annotations, and list them")
    add_overwrite_argument(parser)
    parser.set_defaults(run=_prepare_dataset, images=None)
    return parser


def _prepare_dataset(args: argparse.Namespace) -> None:
    from ..writer.dataset_writer import write_dataset
    from ..writer.replacement import check_output_directory

    output_directory = files.parse_path(args.out)
    check_output_directory(output_directory, args.overwrite)  # before reading the annotations, which can take minutes
    if args.images and not args.images.is_dir():
        raise UserError(f"--images: {args.images} is not a directory")
    issues = IssueLog(args.skip_bad)
    try:
        summary = write_dataset(_read_source(args, issues), output_directory, issues, overwrite=args.overwrite)
    except InvalidAnnotationError as error:
        raise UserError(f"{error}\nNothing was written. --skip-bad skips invalid input, and lists it.") from None
    print(summary)
    print(format_next_steps(output_directory))


def _read_source(args: argparse.Namespace, issues: IssueLog) -> JobSource:
    from ..readers import coco, davis, flickr30k, labelme, refer, seqtr, table, visual_genome, yolo
    from ..templates import read_templates
    from ..writer.jobs import make_user_source

    match args.command:
        case "refer":
            return refer.read_refer(args.source, args.name, args.split_by, args.images)
        case "visual-genome":
            return visual_genome.read_visual_genome(args.source, args.images, args.val_fraction, issues)
        case "davis":
            return davis.read_davis(args.source, issues)
        case "flickr30k":
            return flickr30k.read_flickr30k(args.source, args.images, issues)
        case "seqtr":
            return seqtr.read_seqtr(args.source, args.images, args.image_data, issues)
        case "coco":
            jobs = coco.read_coco(args.source, args.images, issues, max_negatives=args.max_negatives)
        case "yolo":
            jobs = yolo.read_yolo(args.source, args.images, issues, args.max_negatives)
        case _:
            readers = {"labelme": labelme.read_labelme, "table": table.read_table, "templates": read_templates}
            jobs = readers[args.command](args.source, args.images, issues)
    return make_user_source(jobs, args.val_fraction, issues)
