"""Reads the multipart body of a request into memory, within the limits on its size."""

import asyncio
import dataclasses
from collections.abc import Callable

from PIL import Image
from starlette.exceptions import HTTPException
from starlette.requests import Request

from ..io.images import MAX_PIXELS, open_image_header, wrap_image_errors
from .form_data import FormField, parse_form_data
from .limits import MAX_MASK_MEGAPIXELS, MEBIBYTE, Limits

MAX_FILE_NAME_LENGTH = 255
MAX_FIELD_COUNT = 1000  # in addition to `max_expressions`, so that a few too many get their own error


@dataclasses.dataclass(frozen=True)
class Upload:
    """The fields of one request."""

    content: bytes  # of the image file
    file_name: str  # the client's name for it, which is used only as text
    expressions: list[str]


async def read_upload(request: Request, limits: Limits, reserve_bytes: Callable[[int], None]) -> Upload:
    """Return the fields of `request`, and call `reserve_bytes` with the size of each chunk before it is stored.

    Raises:
        HTTPException: If the body is malformed, exceeds `limits`, or has other fields than an image and expressions.
    """
    content_type = request.headers.get("content-type", "")
    if not content_type.lower().startswith("multipart/form-data"):
        raise HTTPException(415, "the body must be multipart/form-data, with a file `image` and `expression` fields")
    _check_body_size(int(request.headers.get("content-length", 0)), limits)
    try:
        async with asyncio.timeout(limits.upload_timeout):
            body = await _read_body(request, limits, reserve_bytes)
    except TimeoutError:
        message = f"the body did not arrive within {limits.upload_timeout:g} seconds"
        raise HTTPException(408, message, {"Connection": "close"}) from None
    return _make_upload(parse_form_data(body, content_type, MAX_FIELD_COUNT + limits.max_expressions), limits)


def open_upload(upload: Upload, limits: Limits) -> Image.Image:
    """Return the image of `upload` with only its header parsed, if the size that it declares is within `limits`.

    Raises:
        HTTPException: If the image exceeds `limits`.
        UserError: If the header is unreadable.
    """
    max_megapixels = min(limits.max_megapixels, MAX_PIXELS / 1e6)
    with wrap_image_errors(upload.file_name):
        try:
            image = open_image_header(upload.content)
        except Image.DecompressionBombError:
            image = None
    if image is None or (pixel_count := image.width * image.height) / 1e6 > max_megapixels:
        raise HTTPException(413, f"the image {upload.file_name} has over {max_megapixels:g} megapixels: scale it down")
    if pixel_count / 1e6 * len(upload.expressions) > MAX_MASK_MEGAPIXELS:
        raise HTTPException(
            413,
            f"{len(upload.expressions)} masks of {pixel_count / 1e6:.1f} megapixels exceed the total of "
            f"{MAX_MASK_MEGAPIXELS}: send fewer expressions, or scale the image down",
        )
    return image


async def _read_body(request: Request, limits: Limits, reserve_bytes: Callable[[int], None]) -> bytes:
    chunks, byte_count = [], 0
    async for chunk in request.stream():
        byte_count += len(chunk)
        _check_body_size(byte_count, limits)  # a chunked body declares no length
        reserve_bytes(len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


def _check_body_size(byte_count: int, limits: Limits) -> None:
    if byte_count > limits.max_upload_mb * MEBIBYTE:
        raise HTTPException(413, f"the body exceeds the limit of {limits.max_upload_mb:g} MiB")


def _make_upload(fields: list[FormField], limits: Limits) -> Upload:
    for field in fields:
        if field.name not in ("image", "expression"):
            raise HTTPException(422, f"unknown field {field.name!r:.80}: the fields are `image` and `expression`")
    images = [field for field in fields if field.name == "image"]
    if len(images) != 1:
        raise HTTPException(422, f"the request must have one `image` field, got {len(images)}")
    [image] = images
    if not isinstance(image.value, bytes):
        raise HTTPException(422, "`image` must be an uploaded file, as in curl -F image=@FILE, not a path or a URL")
    expressions = [field.value for field in fields if isinstance(field.value, str)]
    if len(expressions) != len(fields) - 1:
        raise HTTPException(422, "`expression` must be a text field, not a file")
    if len(expressions) > limits.max_expressions:
        raise HTTPException(422, f"a request has at most {limits.max_expressions} expressions, got {len(expressions)}")
    file_name = (image.file_name or "").replace("\\", "/").rpartition("/")[2][-MAX_FILE_NAME_LENGTH:]
    return Upload(image.value, file_name or "image", expressions)
