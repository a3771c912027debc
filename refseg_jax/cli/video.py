"""Segment the object that each expression refers to, in every frame of a video."""

import argparse
import sys
from pathlib import Path

from ..errors import UserError
from ..runtime.counts import format_count
from ._arguments import (
    add_min_score_argument,
    add_model_arguments,
    load_predictor,
    parse_bounded_float,
    parse_local_directory,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `refseg video` to `parser`."""
    add_model_arguments(parser)
    parser.add_argument("video", help="a video file, or a directory of frames")
    parser.add_argument("expressions", nargs="+", metavar="expression", help="a phrase to segment in every frame")
    parser.add_argument(
        "--out",
        type=parse_local_directory,
        default="out",
        help="the output directory, which gets a new subdirectory named after the video (default: out)",
    )
    add_min_score_argument(parser)
    parser.add_argument(
        "--fps",
        type=lambda text: parse_bounded_float(text, 0.01, 1000),
        help="the frame rate of a directory of frames (default: 24)",
    )
    parser.add_argument(
        "--no-track",
        action="store_false",
        dest="track",
        help="predict each frame independently; by default, cascade follows one object for each singular expression",
    )


def run(args: argparse.Namespace) -> None:
    """Write the overlay video, the masks and the predictions to a new subdirectory of `args.out`."""
    from ..inference.image_paths import split_sources_and_expressions
    from ..io.video_files import open_clip

    sources, expressions = split_sources_and_expressions(args.video, args.expressions)
    if len(sources) > 1:
        raise UserError(f"{sources[-1]} is a file, not an expression: give one video, or one directory of frames")
    # Before loading the model, so that invalid input is reported at once.
    clip = open_clip(Path(args.video).expanduser(), args.fps)

    from ..inference.video import SKIPPED_FRAMES_FILENAME, segment_clip

    predictor = load_predictor(args)
    if not predictor.capabilities.emits_masks:
        raise UserError(f"{args.model} was trained on boxes alone, so it predicts no masks: add --refine sam2")
    directory = segment_clip(predictor, clip, expressions, args.out, args.min_score, track=args.track)
    skipped_count = len(clip.skipped_frames)
    decoded_count = clip.frame_count - skipped_count
    overlay_path = directory / "overlay.mp4"
    print(f"{format_count(decoded_count, 'frame')} -> {overlay_path}, with masks and predictions.jsonl beside it")
    if skipped_count:
        print(
            f"skipped {skipped_count:,} of {clip.frame_count:,} frames, which could not be decoded: "
            f"see {directory / SKIPPED_FRAMES_FILENAME}",
            file=sys.stderr,
        )
