"""Converts the images and boxes that a caller gives to a `Predictor` to validated requests."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from ..errors import UserError
from ..io.images import ImageSource, open_image, wrap_image_errors
from ..structures.requests import Request


@runtime_checkable
class SupportsArray(Protocol):
    """An array of another library, such as JAX or PyTorch."""

    def __array__(self) -> np.ndarray: ...


@runtime_checkable
class SupportsRead(Protocol):
    """A file object."""

    def read(self) -> bytes: ...


ImageInput = ImageSource | SupportsRead | bytearray | memoryview | SupportsArray


def is_image_input(value: object) -> bool:
    """Return whether `value` has the type of one image, and not of a collection of images."""
    if isinstance(value, SupportsArray):
        return len(getattr(value, "shape", ())) in (2, 3)
    return isinstance(value, ImageSource | bytearray | memoryview | SupportsRead)


def read_image(source: ImageInput) -> Image.Image:
    """Return `source` as an upright RGB image. A seekable file object is read from its start, and is not closed."""
    if isinstance(source, ImageSource):
        return open_image(source)
    if isinstance(source, SupportsRead):
        name = str(getattr(source, "name", None) or "in memory")
        with wrap_image_errors(name):
            content = _read_file_object(source)
        return open_image(content, name=name)
    if isinstance(source, bytearray | memoryview):
        return open_image(bytes(source))
    if isinstance(source, SupportsArray):
        return open_image(np.asarray(source))
    raise UserError(
        f"an image must be a path, bytes, a binary file, a PIL image or a uint8 array, got {type(source).__name__}"
    )


def _read_file_object(file: Any) -> bytes:
    if isinstance(file, io.TextIOBase):
        raise OSError('the file is in text mode: open it with "rb"')
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)
    return file.read()


def make_request[Metadata](
    source: ImageInput, expressions: Sequence[str], boxes: np.ndarray | None, metadata: Metadata
) -> Request[Request[Metadata]]:
    """Read the image `source`, and return its request with `boxes` [expressions, 4] clipped to it.

    A response carries only predictions and metadata, but a `Result` also needs the image. So the request is wrapped:
    its `metadata` is the original request, whose own `metadata` is the caller's.
    """
    image = read_image(source)
    return Request(
        image, expressions, metadata, None if boxes is None else _clip_boxes(boxes, image)
    ).wrap_as_metadata()


class RequestReader[Metadata]:
    """Opens images lazily and yields their requests, as `make_request` returns them.

    A segmenter prefetches requests, so invalid input only ends the iteration and sets `error`. The caller raises it
    after the results of the earlier images.
    """

    def __init__(
        self, inputs: Iterable[tuple[ImageInput, Metadata]], expressions: Sequence[str], boxes: np.ndarray | None
    ) -> None:
        self._inputs = inputs
        self._expressions = expressions
        self._boxes = boxes
        self.error: UserError | None = None

    def __iter__(self) -> Iterator[Request[Request[Metadata]]]:
        try:
            for source, metadata in self._inputs:
                yield make_request(source, self._expressions, self._boxes, metadata)
        except UserError as error:
            self.error = error


def parse_boxes(box: ArrayLike, expression_count: int) -> np.ndarray:
    """Validate `box` [4] or [expression_count, 4], and return it as [expression_count, 4]."""
    try:
        boxes = np.asarray(box, np.float64)
    except TypeError, ValueError:
        boxes = np.empty(0)
    if boxes.shape not in {(4,), (expression_count, 4)} or not np.isfinite(boxes).all():
        raise UserError(f"box must be x0, y0, x1, y1, or one such row for each expression, got {box!r:.80}")
    if not (boxes[..., :2] < boxes[..., 2:]).all():
        raise UserError(f"box must be corners with x0 < x1 and y0 < y1, got {boxes.tolist()!r:.80}")
    return np.broadcast_to(boxes, (expression_count, 4))


def _clip_boxes(boxes: np.ndarray, image: Image.Image) -> np.ndarray:
    """Clip `boxes` [n, 4] to `image`, and reject a box that lies outside it."""
    clipped_boxes = boxes.clip(0, image.size * 2)
    for box, clipped_box in zip(boxes, clipped_boxes, strict=True):
        if (clipped_box[:2] == clipped_box[2:]).any():
            raise UserError(f"the box {box.tolist()} lies outside the image of {image.width} × {image.height} pixels")
    return clipped_boxes
