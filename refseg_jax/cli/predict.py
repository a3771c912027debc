"""Segment the objects that each expression refers to, in one image or many."""

import argparse
import contextlib
import itertools
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import UserError
from ._arguments import add_min_score_argument, add_model_arguments, load_predictor, parse_local_directory

if TYPE_CHECKING:
    from PIL import Image

    from ..inference.result import Result
    from ..structures.prediction import Instance
    from ..structures.requests import Capabilities


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `refseg predict` to `parser`."""
    add_model_arguments(parser)
    parser.add_argument("images", help="one or more image files, a directory, or a pattern such as 'trips/**/*.jpg'")
    parser.add_argument("expressions", nargs="+", metavar="expression", help="a phrase to segment in every image")
    parser.add_argument(
        "--out",
        type=parse_local_directory,
        default="out",
        help="the output directory for overlays, masks and JSON (default: out)",
    )
    parser.add_argument(
        "--format", choices=["coco", "labelme", "yolo"], help="also write annotations in this format, in OUT/FORMAT"
    )
    add_min_score_argument(parser)
    parser.add_argument(
        "--box",
        type=float,
        nargs=4,
        metavar=("X0", "Y0", "X1", "Y1"),
        help="segment this box, in pixels, instead of predicting one (PolyFormer and cascade)",
    )
    parser.add_argument("--attention", action="store_true", help="also draw the decoder's attention maps (PolyFormer)")


def run(args: argparse.Namespace) -> None:
    """Save each result in `args.out`. Unreadable images are skipped, and make the command fail at the end."""
    from ..inference.annotation_writers import open_annotation_writer
    from ..inference.image_paths import find_image_paths, split_sources_and_expressions
    from ..io.file_names import FileNameAllocator

    sources, expressions = split_sources_and_expressions(args.images, args.expressions)
    paths = find_image_paths(sources, args.out)
    reader = _ImageReader(paths)
    remaining_inputs = iter(reader)
    first_input = next(remaining_inputs, None)  # before loading the model, so that a wrong path is reported at once
    if first_input is None:
        raise UserError("no image could be read")

    predictor = load_predictor(args)
    _check_capabilities(predictor.capabilities, args)
    inputs = itertools.chain([first_input], remaining_inputs)
    outputs = predictor.predict_with_metadata(
        inputs, expressions, box=args.box, min_score=args.min_score, with_attention=args.attention
    )
    allocator = FileNameAllocator(args.out)
    with contextlib.ExitStack() as stack:
        writer = None
        if args.format:
            writer = stack.enter_context(open_annotation_writer(args.format, args.out, expressions))
        for results, image_path in outputs:
            for result in results:
                overlay_path = result.save_files(allocator, image_path, with_attention=args.attention)
                print(f"{_format_result(result)} -> {overlay_path}", *_format_instances(result), sep="\n", flush=True)
            if writer:
                writer.add_image(image_path, results)
    if writer:
        source = shlex.quote(str(writer.source_path))
        print(f"To import the model-labelled annotations: refseg-prep {args.format} {source} DATASET")
    if reader.skipped_count:
        raise UserError(
            f"{reader.skipped_count} of {len(paths)} images could not be read; the other results are in {args.out}"
        )


class _ImageReader:
    """Opens images lazily, and yields each with its path. Among several, an unreadable one is reported and skipped."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self.skipped_count = 0

    def __iter__(self) -> Iterator[tuple[Image.Image, Path]]:
        from ..io.images import open_image

        for path in self._paths:
            try:
                image = open_image(path)
            except UserError as error:
                if len(self._paths) == 1:
                    raise
                print(f"skipped: {error}", file=sys.stderr)
                self.skipped_count += 1
            else:
                yield image, path


def _check_capabilities(capabilities: Capabilities, args: argparse.Namespace) -> None:
    if args.attention and not capabilities.emits_attention:
        model_type = "refined" if args.refine else capabilities.model_name
        raise UserError(f"--attention needs PolyFormer, and {args.model} is a {model_type} model")
    if (args.format or args.attention) and not capabilities.emits_masks:
        raise UserError(f"--format and --attention need polygons, and {args.model} was trained on boxes alone")


def _format_result(result: Result) -> str:
    # Control characters are removed, since the terminal would interpret them.
    expression = "".join(character if character.isprintable() else " " for character in result.expression)
    parts = [_format_instance(result) if result.found else f"not found, score {result.score:.2f}"]
    if len(result.instances) > 1:
        parts.insert(0, f"{len(result.instances)} instances")
    if result.presence is not None:
        parts.append(f"presence {result.presence:.2f}")
    if result.truncated:
        parts.append("polygon truncated")
    return f"{expression}: {', '.join(parts)}"


def _format_instances(result: Result) -> list[str]:
    """Return an indented line for each instance of `result`, if it has several."""
    lines = [f"  {number}: {_format_instance(instance)}" for number, instance in enumerate(result.instances, 1)]
    return lines if len(lines) > 1 else []


def _format_instance(instance: Instance) -> str:
    return f"box {instance.box.astype(float).round(1).tolist()}, score {instance.score:.2f}"
