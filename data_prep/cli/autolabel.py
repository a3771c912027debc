"""`refseg-prep autolabel`."""

import argparse
from collections.abc import Sequence

from refseg_jax.errors import UserError, add_error_context

from .arguments import (
    DEFAULT_MAX_NEGATIVES,
    add_dtype_argument,
    add_overwrite_argument,
    add_shard_argument,
    format_next_steps,
    parse_count,
    parse_fraction,
    parse_local_path,
)

# Prediction accepts far less, but a wrong training label is worse than an omitted one.
DEFAULT_MIN_PRESENCE = 0.9


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    """Add the `autolabel` subcommand to `subparsers`."""
    description = "create a model-labelled dataset from unlabelled images and phrases"
    parser = subparsers.add_parser("autolabel", help=description, description=description)
    parser.add_argument("images", type=parse_local_path, help="a directory of images, at any depth")
    parser.add_argument("out", type=parse_local_path, help="the local dataset directory to create")
    parser.add_argument("phrases", nargs="+", metavar="PHRASE", help='what to label in each image, such as "forklift"')
    parser.add_argument("--model", help="the model that labels the images (default: cascade-base)")
    parser.add_argument(
        "--min-presence",
        type=parse_fraction,
        default=DEFAULT_MIN_PRESENCE,
        metavar="P",
        help=f"omit a phrase that is found in an image with a lower presence (default: {DEFAULT_MIN_PRESENCE})",
    )
    parser.add_argument(
        "--min-score",
        type=parse_fraction,
        default=0.0,
        metavar="S",
        help="remove the instances with a lower score (default: 0, which keeps all that the model finds)",
    )
    parser.add_argument(
        "--max-negatives",
        type=parse_count,
        default=DEFAULT_MAX_NEGATIVES,
        metavar="N",
        help=f"the most phrases that an image lacks to store as absent expressions (default: {DEFAULT_MAX_NEGATIVES})",
    )
    parser.add_argument(
        "--val-fraction", type=parse_fraction, metavar="F", help="the fraction of images to hold out (default: 0.1)"
    )
    add_shard_argument(parser)
    add_dtype_argument(parser)
    add_overwrite_argument(parser)
    parser.set_defaults(run=_label_images)


def _label_images(args: argparse.Namespace) -> None:
    if not args.images.is_dir():
        raise UserError(f"{args.images} is not a directory")
    phrases = _parse_phrases(args.phrases)

    from ..model_labels.autolabel_job import AutolabelJob, AutolabelOptions
    from ..model_labels.labelling_model import LabellingModel

    options = AutolabelOptions(phrases, args.min_presence, args.min_score, args.max_negatives, args.val_fraction)
    job = AutolabelJob(args.images, args.out, LabellingModel(args.model, args.dtype), options, args.overwrite)
    if job.is_stored():
        print(job.format_stored_message())
    elif job.run_shard(args.shard):
        print(format_next_steps(args.out))


def _parse_phrases(arguments: Sequence[str]) -> tuple[str, ...]:
    """Return the phrases among `arguments` that differ in more than case and spacing, sorted."""
    from refseg_jax.data.tokenization import has_word

    from ..annotations.texts import normalize_label, parse_text

    phrases: dict[str, str] = {}
    for argument in arguments:
        with add_error_context(f"the phrase {argument!r:.80}"):
            phrase = parse_text(argument)
            if not has_word(phrase):
                raise UserError("it must contain a word")
        phrases.setdefault(normalize_label(phrase), phrase)
    return tuple(sorted(phrases.values()))
