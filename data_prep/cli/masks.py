"""`refseg-prep masks`."""

import argparse

from .arguments import add_dtype_argument, add_shard_argument, add_split_arguments, get_stated_splits, open_splits

SAM_IMAGE_SIZES = (512, 768, 1024)


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    """Add the `masks` subcommand to `subparsers`."""
    parser = subparsers.add_parser("masks", help="give box-only objects model-labelled masks from SAM 2.1")
    add_split_arguments(parser)
    parser.add_argument("--model", help="a Hugging Face repository or a directory of SAM 2 (default: SAM 2.1 tiny)")
    parser.add_argument(
        "--image-size",
        type=int,
        choices=SAM_IMAGE_SIZES,
        default=1024,
        help="the side of SAM's input in pixels; 512 is about 4 times as fast, and coarser (default: 1024)",
    )
    add_shard_argument(parser)
    add_dtype_argument(parser)
    parser.add_argument("--replace", action="store_true", help="replace masks that another model or size gave")
    parser.set_defaults(run=_add_masks)


def _add_masks(args: argparse.Namespace) -> None:
    from refseg_jax.io.downloads import SAM2_TINY
    from refseg_jax.runtime.process import enable_compilation_cache

    from ..model_labels.mask_job import add_masks, count_box_only_expressions
    from ..model_labels.mask_source import MaskSource

    datasets = []
    for dataset in open_splits(*get_stated_splits(args)):
        if count_box_only_expressions(dataset):
            datasets.append(dataset)
        else:
            print(f"{dataset.name} has no box-only objects")
    if not datasets:
        return
    enable_compilation_cache()
    source = MaskSource(SAM2_TINY if args.model is None else args.model, args.image_size, args.dtype)
    add_masks(datasets, source, args.shard, replace=args.replace)
