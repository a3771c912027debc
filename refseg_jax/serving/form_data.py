"""The fields of a multipart/form-data body, parsed in memory.

Starlette's parser spools files to the disk, and takes a tenth of a small model's time for each request.
"""

from typing import NamedTuple

import multipart
from starlette.exceptions import HTTPException

MAX_TEXT_FIELD_BYTES = 2**20


class FormField(NamedTuple):
    """One part of the body."""

    name: str
    value: str | bytes  # bytes for a file
    file_name: str | None  # None for a text field


def parse_form_data(body: bytes, content_type: str, max_field_count: int) -> list[FormField]:
    """Return the fields of `body` in order. `content_type` is the request's header, which has the boundary.

    Raises:
        HTTPException: With status 400, if `body` is malformed or has more than `max_field_count` fields.
    """
    boundary = multipart.parse_options_header(content_type)[1].get("boundary", "")
    parts: list[tuple[multipart.MultipartSegment, list[bytes | bytearray]]] = []
    try:
        # Latin-1 accepts any bytes in a header, such as a file name in the code page of a Windows client.
        parser = multipart.PushMultipartParser(boundary, max_segment_count=max_field_count, header_charset="latin-1")
        for event in parser.parse(body):
            if isinstance(event, multipart.MultipartSegment):
                parts.append((event, []))
            elif event:
                parts[-1][1].append(event)
        parser.close()
        return [_make_field(segment, b"".join(chunks)) for segment, chunks in parts]
    except ValueError as error:  # the base class of the parser's errors, and of those of decoding UTF-8
        error.__traceback__ = None  # the parser stores its error, so this would be a reference cycle that holds `body`
        raise HTTPException(400, f"the multipart body is invalid: {error}") from None


def _make_field(segment: multipart.MultipartSegment, content: bytes) -> FormField:
    if segment.filename is not None:
        return FormField(segment.name, content, segment.filename.encode("latin-1").decode(errors="replace"))
    if len(content) > MAX_TEXT_FIELD_BYTES:
        raise ValueError(f"a text field has more than {MAX_TEXT_FIELD_BYTES} bytes")
    return FormField(segment.name, content.decode(), None)
