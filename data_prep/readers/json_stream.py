"""Streaming of JSON files that are too large to load."""

import codecs
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import ijson
import numpy as np

from refseg_jax.errors import UserError
from refseg_jax.io.nesting import MAX_DEPTH, make_nesting_error

CHUNK_BYTES = 2**20
_DEPTH_CHANGE_BY_BYTE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])
_NON_STRUCTURAL_BYTES = bytes(byte for byte in range(256) if byte not in b'[]{}"')


def iterate_items(path: Path) -> Iterator[Any]:
    """Yield the items of the JSON list in the file at `path`."""
    with _open_json(path) as file:
        yield from ijson.items(file, "item", use_float=True)


def iterate_split_items(path: Path) -> Iterator[tuple[str, int, Any]]:
    """Yield (split, index, item) for each item of the file at `path`, which has the form {split: [item, ...], ...}."""
    with _open_json(path) as file:
        events = ijson.parse(file, use_float=True)  # each is (prefix, event type, value)
        if next(events)[1] != "start_map":
            raise UserError(f"{path} must contain a list for each split")
        for _, event_type, split in events:
            if event_type != "map_key":
                continue
            if next(events)[1] != "start_array":
                raise UserError(f"{path} must contain a list for each split, but {split!r} is not a list")
            list_events = iter(events.__next__, (split, "end_array", None))
            for index, item in enumerate(ijson.items(list_events, f"{split}.item")):
                yield split, index, item


@contextlib.contextmanager
def _open_json(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        _check_nesting_depth(file, path)
        file.seek(0)
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        try:
            yield file
        except (ijson.JSONError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is not valid JSON: {str(error).splitlines()[0]}") from None


def _check_nesting_depth(file: IO[bytes], path: Path) -> None:
    """Reject deep nesting before parsing, because the parser's memory grows with the square of the depth."""
    depth, quote_count = 0, 0
    pending_backslash = b""  # an escape sequence can span two chunks
    while chunk := file.read(CHUNK_BYTES):
        unescaped = re.sub(rb"(?s)\\.", b"", pending_backslash + chunk)
        # The space keeps the array non-empty.
        tokens = np.frombuffer(b" " + unescaped.translate(None, _NON_STRUCTURAL_BYTES), np.uint8)
        quote_counts = quote_count + np.cumsum(tokens == ord('"'))
        is_outside_string = (quote_counts & 1) == 0
        depths = depth + np.cumsum(_DEPTH_CHANGE_BY_BYTE[tokens] * is_outside_string)
        if depths.max() > MAX_DEPTH:
            raise make_nesting_error(path)
        depth, quote_count = int(depths[-1]), int(quote_counts[-1])
        pending_backslash = b"\\" if unescaped.endswith(b"\\") else b""
