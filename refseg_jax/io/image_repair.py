"""In-memory repair of PNG and JPEG files whose pixels are intact, but which Pillow rejects."""

import io
import re
import struct
from collections.abc import Iterator

from PIL import Image, PngImagePlugin

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
JPEG_SIGNATURE = b"\xff\xd8\xff"
JPEG_END_MARKER = b"\xff\xd9"
# What Pillow's parsers raise on malformed input.
PARSER_ERRORS = (OSError, SyntaxError, EOFError, ValueError, TypeError, LookupError, AttributeError, struct.error)

_PNG_PIXEL_CHUNKS = (b"tRNS", b"acTL", b"fcTL", b"fdAT")  # the ancillary chunks that are not metadata
_JPEG_MARKER_PATTERN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # excludes stuffed bytes and restart markers
_JPEG_SCAN_MARKER = 0xDA
_JPEG_MARKERS_BETWEEN_SCANS = (0xC4, 0xDA, 0xDB, 0xDD)  # Huffman table, scan, quantization table, restart interval
_JPEG_METADATA_MARKERS = range(0xE0, 0xF0)
_JPEG_REQUIRED_METADATA_PATTERN = re.compile(rb"Exif\0\0|JFIF.{10}|Adobe.{7}", re.DOTALL)  # orientation, color space
_MAX_TRAILING_ZEROS = 16  # more zeros are the unwritten part of a file, which would decode as pixels


def drop_invalid_png_metadata(content: bytes) -> bytes:
    """Return the PNG file `content` without the metadata chunks that are corrupt or exceed Pillow's size limits."""
    file = io.BytesIO(content)
    stream = PngImagePlugin.PngStream(file)
    output_slices, slice_start, start = [], 0, len(PNG_SIGNATURE)
    while start + 12 <= len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, start)
        end = start + length + 12
        if chunk_type == b"IEND" or not chunk_type.isalpha() or end > len(content):
            break
        if chunk_type[:1].islower() and chunk_type not in _PNG_PIXEL_CHUNKS:
            try:
                stream.crc(chunk_type, stream.call(chunk_type, file.seek(start + 8), length))
            except PARSER_ERRORS:
                output_slices.append(content[slice_start:start])
                slice_start = end
        start = end
    return b"".join([*output_slices, content[slice_start:]])


def drop_jpeg_metadata(content: bytes) -> bytes:
    """Return the JPEG file `content` without the metadata that affects neither its colors nor its orientation."""
    output_slices, slice_start = [], 0
    for marker, start, end in _iterate_jpeg_segments(content):
        if marker in _JPEG_METADATA_MARKERS and not _JPEG_REQUIRED_METADATA_PATTERN.match(content, start + 4, end):
            output_slices.append(content[slice_start:start])
            slice_start = end
    return b"".join([*output_slices, content[slice_start:]])


def restore_jpeg_end_marker(content: bytes) -> bytes:
    """Return the JPEG file `content` with an end marker after its last scan. A truncated file is returned unchanged."""
    if content.endswith(JPEG_END_MARKER):
        return content
    scan_ends = [end for marker, _, end in _iterate_jpeg_segments(content) if marker == _JPEG_SCAN_MARKER]
    if not scan_ends or content.startswith(JPEG_END_MARKER, scan_ends[-1]):
        return content
    body = content[: scan_ends[-1]].rstrip(b"\xff")  # fill bytes may precede a marker
    body = body[: len(body.rstrip(b"\0")) + _MAX_TRAILING_ZEROS]
    # A decoder fills in missing pixels without an error. The scan is complete if no pixel depends on what follows it.
    try:
        first, second = (
            Image.open(io.BytesIO(body + padding * 256 + JPEG_END_MARKER)).tobytes() for padding in (b"\0", b"\x6d")
        )
    except PARSER_ERRORS:
        return content
    return body + JPEG_END_MARKER if first == second else content


def _iterate_jpeg_segments(content: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the marker, start and end of each segment up to the last scan. A scan includes its compressed data."""
    end, has_scan = 2, False
    while match := _JPEG_MARKER_PATTERN.search(content, end):
        start, marker = match.start(), match[0][1]
        end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        if end > len(content) or (has_scan and marker not in _JPEG_MARKERS_BETWEEN_SCANS):
            return
        if marker == _JPEG_SCAN_MARKER:
            has_scan = True
            next_match = _JPEG_MARKER_PATTERN.search(content, end)
            end = next_match.start() if next_match else len(content)
        yield marker, start, end
