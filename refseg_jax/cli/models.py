"""List the models that can be loaded by name."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing to `parser`, since `refseg models` has no arguments."""


def run(args: argparse.Namespace) -> None:
    """Print a table of the registered models."""
    from ..io.downloads import format_size
    from ..models.registered_models import DEFAULT_MODEL, REGISTERED_MODELS

    rows = [("NAME", "DOWNLOAD", "LICENCE", "ACCURACY", "SOURCE")]
    for name, model in REGISTERED_MODELS.items():
        size = format_size(model.download_size) if model.download_size else "unknown"
        rows.append((name, size, model.license, model.accuracy, model.accuracy_source))
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(text.ljust(width) for text, width in zip(row, column_widths, strict=True)).rstrip())
    print(f"\nEach is downloaded on first use. The default is {DEFAULT_MODEL}.")
