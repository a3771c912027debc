"""Presents a `Comparison` as text for the terminal, and as a page with the images of the changed examples."""

from pathlib import Path

import jinja2

from ..runtime.counts import format_count
from .comparison import CONFIDENCE_LEVEL, MIN_RELIABLE_GROUP_COUNT, Comparison
from .report.galleries import make_tile, select_one_per_image
from .report.page import OVERLAY_COLORS
from .results import format_label_notice

TEMPLATE_PATH = Path(__file__).with_name("comparison.html.jinja")
PRINTED_EXAMPLE_COUNT = 5  # in each direction


def format_comparison(comparison: Comparison) -> str:
    """Return the table of metrics, the notices and the examples that changed most."""
    rows = _make_table(comparison)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [_format_heading(comparison), *_format_models(comparison), ""]
    for label, *values, conclusion in rows:
        padded_values = [value.rjust(width) for value, width in zip(values, widths[1:], strict=False)]
        lines.append("  ".join([label.ljust(widths[0]), *padded_values, conclusion]).rstrip())
    lines += ["", *_list_notices(comparison)]
    for title, indices in _select_examples(comparison).items():
        lines += ["", title]
        for index in indices[:PRINTED_EXAMPLE_COUNT]:
            first, second = comparison.first.scores[index], comparison.second.scores[index]
            lines.append(
                f"  {first.iou:.2f} -> {second.iou:.2f}  {comparison.first.ids[index]}  {first.expression:.80}"
            )
    # Control characters are removed, since the terminal would interpret them.
    return "\n".join("".join(character if character.isprintable() else " " for character in line) for line in lines)


def render_comparison_page(comparison: Comparison) -> str:
    """Return a self-contained HTML page, which draws both predictions of each example that changed most."""
    galleries = {
        title: [
            [
                make_tile(comparison.dataset[index], evaluation.predictions[index], evaluation.scores[index])
                for evaluation in (comparison.first, comparison.second)
            ]
            for index in indices
        ]
        for title, indices in _select_examples(comparison).items()
    }
    return jinja2.Template(TEMPLATE_PATH.read_text("utf-8"), autoescape=True).render(
        heading=_format_heading(comparison),
        models=_format_models(comparison),
        table=_make_table(comparison),
        notices=_list_notices(comparison),
        galleries=galleries,
        overlay_colors=OVERLAY_COLORS,
    )


def _format_heading(comparison: Comparison) -> str:
    dataset, protocol = comparison.dataset, comparison.first.metrics["protocol"]
    counts = (
        f"{format_count(len(dataset), 'expression')} in {format_count(comparison.group_count, comparison.group_name)}"
    )
    return f"{dataset.name}: {counts}, {protocol} protocol"


def _format_models(comparison: Comparison) -> list[str]:
    return [f"A: {comparison.first.metrics['model']}", f"B: {comparison.second.metrics['model']}"]


def _make_table(comparison: Comparison) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("", "A", "B", "B - A", f"{CONFIDENCE_LEVEL:.0%} interval", "")]
    for metric in comparison.differences:
        interval = "[{:+.3f}, {:+.3f}]".format(*metric.interval) if metric.interval else "none"
        values = f"{metric.first:.3f}", f"{metric.second:.3f}", f"{metric.second - metric.first:+.3f}"
        rows.append((metric.label, *values, interval, metric.conclusion))
    return rows


def _list_notices(comparison: Comparison) -> list[str]:
    group_name = comparison.group_name
    notices = [
        f"The intervals are from a paired bootstrap over {group_name}s, and exclude the variation between seeds."
    ]
    if comparison.group_count < MIN_RELIABLE_GROUP_COUNT:
        notices.append(f"With fewer than {MIN_RELIABLE_GROUP_COUNT} {group_name}s, they are too narrow.")
    for name, evaluation in [("A", comparison.first), ("B", comparison.second)]:
        overlap_count = evaluation.metrics.get("trained_on_images")
        if isinstance(overlap_count, int) and overlap_count:
            notices.append(f"{name} was trained on {overlap_count} of these images.")
    if label_notice := format_label_notice(comparison.first.metrics):
        notices.append(f"{label_notice}.")
    return notices


def _select_examples(comparison: Comparison) -> dict[str, list[int]]:
    """Return the examples that changed most in each direction, at most one for each image, by title."""
    directions = {"higher": comparison.improved_indices, "lower": comparison.regressed_indices}
    total_text = format_count(len(comparison.dataset), "expression")
    return {
        f"B has a {direction} IoU on {len(indices):,} of {total_text}": select_one_per_image(
            comparison.dataset, indices
        )
        for direction, indices in directions.items()
    }
