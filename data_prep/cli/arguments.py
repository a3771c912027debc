"""Argument types for argparse, and the arguments and messages that several subcommands share."""

import argparse
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from refseg_jax.errors import UserError
from refseg_jax.io import files

if TYPE_CHECKING:
    from refseg_jax.data.storage.stored_dataset import StoredDataset

MAX_EXAMPLE_COUNT = 1000
DEFAULT_MAX_NEGATIVES = 3  # per image; a COCO image has about as many categories


def parse_local_path(text: str) -> Path:
    """Return `text` as a path, which must not be in GCS."""
    if files.is_remote(text):
        raise argparse.ArgumentTypeError(f"{text} must be on this machine: copy it, or mount its bucket")
    return Path(text).expanduser()


def parse_fraction(text: str) -> float:
    """Return `text` as a number in [0, 1)."""
    if not re.fullmatch(r"0|0?\.\d+", text):
        raise argparse.ArgumentTypeError(f"expected a fraction in [0, 1), such as 0.1, got {text}")
    return float(text)


def parse_example_count(text: str) -> int:
    """Return `text` as an integer in [1, `MAX_EXAMPLE_COUNT`]."""
    if not text.isdecimal() or not 1 <= int(text) <= MAX_EXAMPLE_COUNT:
        raise argparse.ArgumentTypeError(f"expected an integer in [1, {MAX_EXAMPLE_COUNT}], got {text}")
    return int(text)


def parse_count(text: str) -> int:
    """Return `text` as a non-negative integer."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a non-negative integer, got {text}")
    return int(text)


def parse_shard(text: str) -> tuple[int, int]:
    """Return the shard index and the shard count of `text`, which has the form "I/N"."""
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with I in [0, N - 1], got {text}")
    return int(match[1]), int(match[2])


def format_next_steps(directory: Path) -> str:
    """Return the lines that end the output of a command that wrote the dataset `directory`."""
    name = shlex.quote(str(directory))
    return f"\nWrote {directory}. To inspect it: refseg-prep show {name}\nTo train on it: refseg train {name}"


def add_shard_argument(parser: argparse.ArgumentParser) -> None:
    """Add --shard to `parser`."""
    parser.add_argument(
        "--shard", type=parse_shard, default=(0, 1), metavar="I/N", help="compute shard I of N, indexed from 0"
    )


def add_dtype_argument(parser: argparse.ArgumentParser) -> None:
    """Add --dtype to `parser`. Its default is the same on all hardware, so that any machine can compute a shard."""
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32", help="the model's dtype (default: float32)"
    )


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    """Add --overwrite to `parser`."""
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace the dataset at OUT after the new dataset is completely written",
    )


def add_split_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `get_stated_splits` reads to `parser`."""
    parser.add_argument("dataset", type=parse_local_path, help="the local dataset directory")
    parser.add_argument("--splits", help="comma-separated split names (default: all)")


def get_stated_splits(args: argparse.Namespace) -> tuple[Path, list[str]]:
    """Return the directory of `args.dataset`, and the splits that it or `args.splits` states, if any."""
    from refseg_jax.data.sources import parse_dataset_name

    directory_name, stated_split = parse_dataset_name(args.dataset)
    if stated_split and args.splits not in (None, stated_split):
        raise UserError(f"{args.dataset} states a split, which conflicts with --splits {args.splits}")
    split_names = args.splits or stated_split
    return Path(directory_name), [name.strip() for name in split_names.split(",")] if split_names else []


def open_splits(directory: Path, splits: Sequence[str] = ()) -> list[StoredDataset]:
    """Open the `splits` of the dataset in `directory`, by default all, without their model-labelled masks."""
    from refseg_jax.data.storage.stored_dataset import StoredDataset, list_split_files

    splits = splits or list(list_split_files(directory))
    return [StoredDataset(directory, split, with_model_masks=False) for split in dict.fromkeys(splits)]
