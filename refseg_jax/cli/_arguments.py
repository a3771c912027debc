"""Arguments that several commands share."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..inference.predictor import Predictor

MODEL_HELP = (
    "a name that `refseg models` lists, such as cascade-base; a run or model directory; an export; an official "
    "PolyFormer .pt file; a Hub id; or an hf:// path"
)


def add_model_arguments(parser: argparse.ArgumentParser, default_model: str | None = None) -> None:
    """Add the arguments that `load_predictor` reads to `parser`. With a `default_model`, the model is optional."""
    if default_model:
        parser.add_argument("model", nargs="?", default=default_model, help=f"{MODEL_HELP} (default: {default_model})")
    else:
        parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="the compute precision (default: float32 on a CPU, bfloat16 on an accelerator)",
    )
    parser.add_argument("--refine", choices=["sam2"], help="replace each mask with SAM 2.1's for the predicted box")


def add_min_score_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--min-score` to `parser`."""
    parser.add_argument(
        "--min-score",
        type=lambda text: parse_bounded_float(text, 0, 1),
        default=0.0,
        help="remove the instances with a lower score; in [0, 1] (default: 0)",
    )


def load_predictor(args: argparse.Namespace) -> Predictor:
    """Load the model that `args.model`, `args.dtype` and `args.refine` specify."""
    from ..inference.loading import load

    return load(args.model, args.dtype, refine=args.refine)


def parse_local_directory(text: str) -> Path:
    """Convert the argument `text` to a path, and reject a URL such as `gs://bucket`."""
    if "://" in text:
        raise argparse.ArgumentTypeError(f"must be a local directory, got {text}")
    return Path(text).expanduser()


def parse_bounded_float(text: str, minimum: float, maximum: float) -> float:
    """Convert the argument `text` to a number in [`minimum`, `maximum`]."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not minimum <= value <= maximum:
        raise argparse.ArgumentTypeError(f"must be a number in [{minimum}, {maximum}], got {text}")
    return value
