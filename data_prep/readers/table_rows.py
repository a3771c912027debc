"""Parsing of CSV, TSV and JSON Lines tables into rows with canonical column names."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from refseg_jax.errors import UserError, add_error_context

from ..issues import IssueLog
from .paths import read_text_file

REQUIRED_COLUMNS = ("image", "expression", "mask")
# The accepted names of each column, in lower case and without spaces, underscores or punctuation.
COLUMN_PATTERNS = {
    "image": r"images?|(image|img|photo)(path|file|filename|name)?|file(name|path)?",
    "expression": r"expressions?|referringexpression|text|phrase|sentence|caption|prompt|description|label",
    "mask": r"masks?|mask(path|file|filename|name)|segmentation",
    "split": r"split|subset|set",
    "mask_value": r"maskvalue",
}
DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 50
# A line with an image file name inside a field: an unclosed quote has absorbed the next row.
EMBEDDED_ROW_PATTERN = re.compile(r"[\r\n][^\r\n]*\.(png|jpe?g|webp|tiff?|hei[cf]|bmp) *[,;\t|]", re.IGNORECASE)

RawRow = tuple[str, dict[str, Any]]  # its location, and its values by column


class _Header(NamedTuple):
    line_index: int
    delimiter: str
    names: list[str]
    column_indices: dict[str, int]


def read_rows(path: Path, issues: IssueLog) -> Iterator[RawRow]:
    """Return an iterator over the non-empty rows of the table at `path`, whose content determines its format."""
    text = read_text_file(path)
    parse_rows = _parse_json_rows if re.match(r"[\s\[]*\{", text) else _parse_delimited_rows
    return parse_rows(path, text, issues)


def _match_columns(header: list[str]) -> dict[str, int]:
    """Return the index of each column that `header` has. A column's canonical name has priority over its aliases."""
    names = [re.sub(r"[\W_]", "", name.lower()) for name in header]
    column_indices = {}
    for column, pattern in COLUMN_PATTERNS.items():
        matches = [index for index, name in enumerate(names) if re.fullmatch(pattern, name)]
        matches = [index for index in matches if names[index].removesuffix("s") == column] or matches
        if len(matches) > 1:
            first, second = header[matches[0]], header[matches[1]]
            raise UserError(f"the {column} column could be {first!r} or {second!r}: rename one of them")
        if matches:
            column_indices[column] = matches[0]
    return column_indices


def _parse_json_rows(path: Path, text: str, issues: IssueLog) -> Iterator[RawRow]:
    is_list = text.lstrip().startswith("[")
    with add_error_context(path):
        items: list[Any] = json.loads(text) if is_list else [line.strip() for line in re.split(r"\r\n?|\n", text)]
    for number, item in enumerate(items, 1):
        location = f"{path}: {'item' if is_list else 'line'} {number}"
        row = None
        with issues.guard_annotation(location):
            fields = json.loads(item) if item and not is_list else item
            if fields:
                names = list(fields.keys())
                row = {column: fields[names[index]] for column, index in _match_columns(names).items()}
        if row is not None:
            yield location, row


def _parse_delimited_rows(path: Path, text: str, issues: IssueLog) -> Iterator[RawRow]:
    lines = io.StringIO(text, newline="").readlines()
    header = _find_header(path, lines)
    # An unnamed field after the expression may be the rest of an expression that contains the delimiter.
    expression_end = header.column_indices["expression"] + 1
    max_field_count = len(header.names) if _has_content(header.names[expression_end:]) else expression_end

    reader = csv.reader(lines[header.line_index + 1 :], delimiter=header.delimiter, skipinitialspace=True)

    def get_location() -> str:
        return f"{path}: line {header.line_index + 1 + reader.line_num}"

    try:
        for fields in reader:
            location = get_location()
            if any(EMBEDDED_ROW_PATTERN.search(field) for field in fields):
                raise UserError(f"{location}: a field spans several rows, because a quote above is not closed")
            if _has_content(fields[max_field_count:]):
                with issues.guard_annotation(location):
                    raise UserError("it has more fields than the header: quote text that contains the delimiter")
            elif _has_content(fields) and fields != header.names:
                row = {column: fields[index] for column, index in header.column_indices.items() if index < len(fields)}
                yield location, row
    except csv.Error as error:
        raise UserError(f"{get_location()}: {error}") from None


def _has_content(fields: list[str]) -> bool:
    return any(field.strip() for field in fields)


def _find_header(path: Path, lines: list[str]) -> _Header:
    """Return the first line that names the required columns with some delimiter. Lines above it are a title."""
    for line_index, line in enumerate(lines[:MAX_TITLE_ROWS]):
        for delimiter in DELIMITERS:
            with add_error_context(path):
                names = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
                column_indices = _match_columns(names)
            if column_indices.keys() >= set(REQUIRED_COLUMNS):
                return _Header(line_index, delimiter, names, column_indices)
    start = "".join(lines)[:80]
    raise UserError(f"{path} has no header row with the columns {', '.join(REQUIRED_COLUMNS)}; it begins {start!r}")
