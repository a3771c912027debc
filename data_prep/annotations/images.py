"""Source images: their validation, the orientation of their annotations, and their ids in public datasets."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from refseg_jax.errors import UserError
from refseg_jax.io.image_repair import JPEG_END_MARKER
from refseg_jax.io.images import get_orientation, open_image, open_image_header, wrap_image_errors

from ..issues import IssueLog
from .builder import AnnotationBuilder

ImageSize = tuple[int, int]  # width, height

# Twelve digits alone do not identify a COCO image: other collections use such names too.
COCO_NAME_PATTERN = re.compile(
    r"(?:COCO_(?:train|val|test)201\d_|/(?:train|val|test|unlabeled)201\d/)(\d{12})(?:_jpg[._]rf[._]\w+)?\.\w+$"
    r"|mscoco\.org/images/(\d+)$"
)
COCO_MAX_SIDE = 640
FLICKR_URL_PATTERN = re.compile(r"flickr\.com/(?:\d+/)?(\d+)_\w+\.\w+$")
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


class ImageSizeError(UserError):
    """An image does not have the size that its annotations state."""


class SourceImage(NamedTuple):
    """An encoded image, with its size in the orientation of its annotations."""

    ids: tuple[str, ...]  # the source id, then its aliases
    encoded: bytes
    height: int
    width: int
    upright: bool  # False if the annotations ignore the EXIF orientation

    def make_builder(self, issues: IssueLog) -> AnnotationBuilder:
        """Return a builder for this image's objects that logs to `issues`."""
        return AnnotationBuilder(self.height, self.width, issues)


def read_source_image(
    path: Path,
    stated_size: ImageSize | None = None,
    *,
    ids: Sequence[str] = (),
    coco_entry: Mapping[str, Any] | None = None,
    encoded: bytes | None = None,
) -> SourceImage:
    """Read and validate an image, and choose the orientation that gives it `stated_size`.

    If both orientations fit, an image with public ids is used as stored, because public datasets were annotated that
    way. Any other image is used as displayed.

    Args:
        path: The image file, or the annotation file that embeds the image.
        stated_size: The width and height that the annotations state, if any.
        ids: The image's ids in public datasets, such as "coco:42".
        coco_entry: The image's item in the `images` list of a COCO file, whose URLs give further ids.
        encoded: The content of an embedded image.
    """
    with wrap_image_errors(path):
        if path.exists() and not path.is_file():  # reading a device or a pipe might never end
            raise OSError("it is not an ordinary file")
        if encoded is None:
            encoded = path.read_bytes()
        image = open_image_header(encoded)
        is_jpeg = image.format in ("JPEG", "MPO")
        stored_size = image.size
        # A public dataset's JPEG is decoded only if it lacks its end marker, and so may be truncated.
        if not (ids and is_jpeg and encoded.endswith(JPEG_END_MARKER)):
            image.draft(None, (1, 1))
            image.load()
        orientation = get_orientation(image)
    if not is_jpeg:
        stored_size = image.size  # some decoders apply the orientation while loading
        first_pixel = image.crop((0, 0, 1, 1))
        first_pixel.format = image.format
        open_image(first_pixel, name=str(path))  # rejects modes that cannot be converted to RGB
    displayed_size = stored_size[::-1] if orientation in TRANSPOSING_ORIENTATIONS else stored_size
    if stated_size is not None and stated_size not in (stored_size, displayed_size):
        raise ImageSizeError(
            f"{path} is {_format_size(displayed_size)} pixels, but its annotations are for {_format_size(stated_size)}"
        )

    public_ids = [*ids, *_infer_public_ids(path, coco_entry or {}, stored_size)]
    size = stated_size or (stored_size if public_ids else displayed_size)
    upright = orientation == 1 or size != stored_size or (not public_ids and size == displayed_size)
    all_ids = public_ids or [f"sha256:{hashlib.sha256(encoded).hexdigest()}"]
    width, height = size
    return SourceImage(tuple(dict.fromkeys(all_ids)), encoded, height, width, upright)


def parse_image_size(width: Any, height: Any) -> ImageSize | None:
    """Return `width` and `height` as integers, or None if unknown. Tools write that as nothing, null, 0 or -1."""
    size = round(float(width or 0)), round(float(height or 0))
    return size if min(size) > 0 else None


def _infer_public_ids(path: Path, coco_entry: Mapping[str, Any], size: ImageSize) -> list[str]:
    ids = []
    coco_match = COCO_NAME_PATTERN.search(str(coco_entry.get("coco_url")))
    if not coco_match and max(size) <= COCO_MAX_SIDE:
        coco_match = COCO_NAME_PATTERN.search(path.absolute().as_posix())
    if coco_match:
        ids.append(f"coco:{int(coco_match[1] or coco_match[2])}")
    if flickr_match := FLICKR_URL_PATTERN.search(str(coco_entry.get("flickr_url"))):
        ids.append(f"flickr:{flickr_match[1]}")
    return ids


def _format_size(size: ImageSize) -> str:
    return f"{size[0]}×{size[1]}"
