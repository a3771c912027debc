"""Export a model to StableHLO or ONNX, as a self-contained directory that is a model too."""

import argparse

from ._arguments import MODEL_HELP


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `refseg export` to `parser`."""
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("out", help="the directory to create; it must not exist, or must be empty")
    parser.add_argument(
        "--format",
        required=True,
        choices=["stablehlo", "onnx"],
        help="stablehlo runs on JAX; onnx runs on onnxruntime without JAX, and needs the `onnx` extra",
    )


def run(args: argparse.Namespace) -> None:
    """Export `args.model` to `args.out`, and print the result of the comparison with the source."""
    from ..export.writer import export_model
    from ..io.downloads import format_size
    from ..models.best_model import report_better_model
    from ..runtime.process import enable_compilation_cache

    enable_compilation_cache()
    summary = export_model(args.model, args.out, args.format)
    report_better_model(args.model)
    print(f"Wrote {args.out}: {summary.graph_count} graphs, {format_size(summary.byte_count)}")
    print(
        f"Its {summary.prediction_count} probe masks match the source's, "
        f"and the largest relative error of a graph's output is {summary.max_relative_error:.1e}"
    )
