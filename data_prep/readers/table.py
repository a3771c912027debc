"""The reader for a table of images, expressions and mask files."""

import collections
import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

from refseg_jax.data.records import Record
from refseg_jax.errors import UserError, add_error_context
from refseg_jax.structures import masks

from ..annotations.images import read_source_image
from ..annotations.mask_files import MaskImage
from ..annotations.mask_polarity import MaskConvention, has_white_background, infer_convention
from ..annotations.records import LabeledObject, build_labeled_record
from ..annotations.texts import normalize_label, parse_texts
from ..issues import IssueLog
from ..writer.jobs import Job, validate_split_name
from .paths import ImagePathResolver, canonicalize_path, split_path
from .split_names import SPLIT_ALIASES
from .table_rows import COLUMN_PATTERNS, REQUIRED_COLUMNS, read_rows

SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
# Excel's error values, and lists as pandas writes them.
INVALID_EXPRESSION_PATTERN = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!)|\[['\"].*['\"]\]")


class _MaskReference(NamedTuple):
    path: Path
    value: int | None  # the object's pixel value; None for all foreground pixels


class _MaskUsage(NamedTuple):
    """What the complete table shows about the mask files of one image."""

    convention: MaskConvention
    paths_with_ids: set[Path]  # the files from which any row selects a `mask_value`


class _Row(NamedTuple):
    location: str
    image_name: str  # as the table states it
    image_path: Path
    mask: _MaskReference
    texts: list[str]
    split: str  # empty if the row states none


def read_table(source: Path, image_directory: Path | None, issues: IssueLog) -> list[Job]:
    """Return a job for each image and split in the CSV, TSV or JSON Lines file `source`."""
    if source.is_dir() or source.suffix.lower() in SPREADSHEET_SUFFIXES:
        raise UserError(f'{source} is not a CSV, TSV or JSON Lines file; a spreadsheet can be saved as "CSV UTF-8"')
    root = source.parent
    image_resolver = ImagePathResolver([root, root / "images"], [image_directory] if image_directory else [])
    near_images = [image_directory / ".." / "masks", image_directory] if image_directory else []
    mask_directories = [root / "masks", root, *near_images, root / "images"]
    mask_resolver = ImagePathResolver(mask_directories, option="the table's mask column")

    rows = []
    for location, values in read_rows(source, issues):
        with issues.guard_annotation(location):
            rows.append(_parse_row(location, values, image_resolver, mask_resolver))
    return _make_jobs(rows)


def _parse_row(
    location: str, values: dict[str, Any], image_resolver: ImagePathResolver, mask_resolver: ImagePathResolver
) -> _Row:
    fields = {column: "" if values.get(column) is None else str(values[column]).strip() for column in COLUMN_PATTERNS}
    texts = parse_texts(values.get("expression"))
    for column in REQUIRED_COLUMNS:
        if not (texts if column == "expression" else fields[column]):
            raise UserError(f"it has no {column}")
    for text in texts:
        if INVALID_EXPRESSION_PATTERN.fullmatch(text):
            raise UserError(f"{text:.80} is not an expression: give each row one, as plain text")

    image_path = image_resolver.resolve_path(fields["image"])
    mask_path = canonicalize_path(mask_resolver.resolve_path(fields["mask"]))
    mask = _MaskReference(mask_path, _parse_mask_value(fields["mask_value"]))
    if mask.path.samefile(image_path):
        raise UserError(f"its mask, {fields['mask']}, is the same file as its image")
    split = fields["split"]
    if split:
        split = validate_split_name(SPLIT_ALIASES.get(split.lower(), split))
    image_name = "/".join(split_path(fields["image"]))
    return _Row(location, image_name, canonicalize_path(image_path), mask, texts, split)


def _parse_mask_value(text: str) -> int | None:
    if not text:
        return None
    value = float(re.sub(r",0{1,2}$", "", text))  # data frames write 1 as 1.0, or as 1,0 in some locales
    if not (value >= 0 and value.is_integer()):
        raise UserError(f"mask_value must be a non-negative integer, got {text!r:.80}")
    return int(value)


def _make_jobs(rows: list[_Row]) -> list[Job]:
    """Group `rows` into jobs. A row without a split has that of its image's other rows, as with merged cells."""
    image_splits = {row.image_path: row.split for row in rows if row.split}
    first_spellings = {row.split.lower(): row.split for row in reversed(rows)}
    groups: dict[tuple[str, Path], list[_Row]] = {}
    for row in rows:
        split = first_spellings[(row.split or image_splits.get(row.image_path, "")).lower()]
        groups.setdefault((split, row.image_path), []).append(row)

    name_counts = collections.Counter(group[0].image_name for group in groups.values())
    convention = infer_convention(list(dict.fromkeys(row.mask.path for row in rows if row.mask.value is None)))
    paths_with_ids = {row.mask.path for row in rows if row.mask.value is not None}
    jobs = []
    for (split, image_path), group in groups.items():
        name = group[0].image_name
        if name_counts[name] > 1:  # the expression ids must be unique across splits
            name = f"{name}:{split}"
        usage = _MaskUsage(convention, paths_with_ids & {row.mask.path for row in group})
        load_record = functools.partial(_load_record, image_path, name, group, usage)
        jobs.append(Job(split or None, load_record, image_path.name))
    return jobs


def _load_record(image_path: Path, name: str, rows: list[_Row], usage: _MaskUsage, issues: IssueLog) -> Record | None:
    annotations = _read_masks(rows, usage, issues)
    image = read_source_image(image_path)
    mask_shapes = {tuple(rle["size"]) for _, rle, _ in annotations}
    if mask_shapes == {(image.width, image.height)}:  # transposed: the masks ignore the EXIF orientation
        first_location, _, _ = annotations[0]
        with add_error_context(first_location):
            image = read_source_image(image_path, (image.height, image.width))
    builder = image.make_builder(issues)
    labeled_objects: list[LabeledObject] = []
    for location, rle, texts in annotations:
        with issues.guard_annotation(location):
            labeled_objects.append((builder.build_from_mask(rle), texts))
    return build_labeled_record(image, name, labeled_objects, issues, categories={})


def _read_masks(rows: list[_Row], usage: _MaskUsage, issues: IssueLog) -> list[tuple[str, masks.Rle, list[str]]]:
    """Return the location, the RLE and the texts of each distinct mask in `rows`."""
    rows_by_mask: dict[_MaskReference, list[_Row]] = {}
    for row in rows:
        rows_by_mask.setdefault(row.mask, []).append(row)
    open_mask = functools.lru_cache(1)(lambda path: MaskImage(path, path))
    annotations = []
    for (path, value), mask_rows in rows_by_mask.items():
        location = mask_rows[0].location
        texts = [text for row in mask_rows for text in row.texts]
        with issues.guard_annotation(location):
            image = open_mask(path)
            if value is None:
                if path in usage.paths_with_ids and image.has_several_values:
                    raise UserError(
                        f"{path} contains several objects, and another row selects one by its id: "
                        "give this row's id in the `mask_value` column too"
                    )
                mask = image.select_foreground(one_object=len({normalize_label(text) for text in texts}) > 1)
                if has_white_background(image, mask, usage.convention):
                    issues.add_issue("repaired: a mask with a black object on white was inverted")
                    mask = ~mask
            else:
                mask = image.select_value(value)
            annotations.append((f"{location}: {path.name}", masks.encode(mask), texts))
    return annotations
