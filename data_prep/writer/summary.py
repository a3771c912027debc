"""The summary that preparation prints, and stores with the dataset."""

from collections.abc import Mapping

import numpy as np

from refseg_jax.data.near_duplicates import match_held_out_images

from ..issues import SKIPPED, IssueLog
from .split_writer import SplitWriter

SUMMARY_FILE_NAME = "summary.txt"
LOW_POLYGON_IOU = 0.9
MAX_PRINTED_LOCATIONS = 2  # per reason
MAX_PRINTED_SKIPS = 100
COLUMN_WIDTH = 13
FIXED_CAMERA_NOTE = (
    "Most images of train resemble a held-out image, as those of a fixed camera do. Training will keep them, since it "
    "has no others, so the held-out splits measure only these scenes."
)


def format_summary(writers: Mapping[str, SplitWriter], issues: IssueLog, notes: list[str], *, verbose: bool) -> str:
    """Return the statistics of the splits' `writers`, the `notes` and the `issues`. `verbose` lists all locations."""
    sections = [
        _format_table(writers),
        _format_polygon_iou(writers),
        notes,
        format_issues(issues, verbose=verbose),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def format_issues(issues: IssueLog, *, verbose: bool = False) -> list[str]:
    """Return lines with the count of each reason in `issues`, and its first locations or, if `verbose`, all."""
    lines = []
    for reason, count in sorted(issues.counts.items()):
        locations = issues.locations[reason]
        if not verbose:
            locations = locations[: MAX_PRINTED_SKIPS if reason == SKIPPED else MAX_PRINTED_LOCATIONS]
        lines.append(f"{count:,} × {reason}")
        lines += [f"    {location}" for location in locations]
        if count > len(locations):
            lines.append(f"    and {count - len(locations):,} more")
    return lines


def _format_table(writers: Mapping[str, SplitWriter]) -> list[str]:
    rows = [["split", "images", "objects", "box-only", "expressions", "plural", "absent", "polygon IoU"]]
    for split, writer in writers.items():
        totals = writer.statistics
        counts = [totals.image_count, totals.object_count, totals.box_only_count]
        counts += [totals.expression_count, totals.plural_count, totals.absent_count]
        mean_iou = f"{totals.polygon_iou_sum / totals.mask_count:.3f}" if totals.mask_count else "-"
        rows.append([split, *(f"{count:,}" for count in counts), mean_iou])
    name_width = max(len(row[0]) for row in rows)
    return [name.ljust(name_width) + "".join(value.rjust(COLUMN_WIDTH) for value in values) for name, *values in rows]


def _format_polygon_iou(writers: Mapping[str, SplitWriter]) -> list[str]:
    mask_count = sum(writer.statistics.mask_count for writer in writers.values())
    if not mask_count:
        return []
    mean_iou = sum(writer.statistics.polygon_iou_sum for writer in writers.values()) / mask_count
    lines = [f"PolyFormer's polygons match these masks with a mean IoU of {mean_iou:.3f}."]
    if mean_iou < LOW_POLYGON_IOU:
        lines.append("That is low: the masks have holes or many parts. PCAN predicts masks, and suits them better.")
    return lines


def format_overlap(writers: Mapping[str, SplitWriter], splits_share_images: bool) -> list[str]:
    """Return lines with the number of training images that are in another split, or are near-duplicates of those."""
    held_out_writers = [writer for split, writer in writers.items() if split != "train"]
    if "train" not in writers or not held_out_writers:
        return []
    lines = []
    training_hashes = writers["train"].content_hashes
    shared_hashes = set().union(*(writer.content_hashes for writer in held_out_writers)).intersection(training_hashes)
    consequence = "by design" if splits_share_images else "so training will exclude them"
    if shared_hashes:
        lines.append(f"Images of train that are also in another split: {len(shared_hashes):,}, {consequence}.")

    thumbnails = writers["train"].get_thumbnails()
    held_out_thumbnails = [array for writer in held_out_writers if (array := writer.get_thumbnails()) is not None]
    if thumbnails is not None and held_out_thumbnails:
        is_matched, is_fixed_camera = match_held_out_images(thumbnails, np.concatenate(held_out_thumbnails))
        if is_fixed_camera:
            lines.append(FIXED_CAMERA_NOTE)
        if match_count := sum(training_hashes[index] not in shared_hashes for index in np.flatnonzero(is_matched)):
            lines.append(f"Images of train with a near-duplicate in another split: {match_count:,}, {consequence}.")
    return lines
