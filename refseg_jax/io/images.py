"""Converting files and arrays to RGB images, and resizing and encoding images."""

import contextlib
import functools
import io
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile

from ..errors import UserError
from . import image_repair

MAX_PIXELS = 179_000_000  # Pillow's own default limit, and above the 108 megapixels of some phones
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".heic", ".heif", ".avif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".jp2", ".pgm", ".ppm"),
)
_EXECUTABLE_FORMATS = ("EPS", "IPTC")  # Pillow runs EPS files with Ghostscript, and an IPTC file may embed one
_REPAIRABLE_SIGNATURES = (image_repair.PNG_SIGNATURE, image_repair.JPEG_SIGNATURE)
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The keys of `Image.info` that can hold an orientation.
_ORIENTATION_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")
_SENSOR_BIT_DEPTHS = (8, 10, 12, 14)  # the bit depths that cameras and scanners store unscaled in 16-bit files
_PIXELS_PER_OUTLIER = 1000  # one pixel in this many may exceed the bit depth, as a sensor's hot pixels do

ImageSource = str | os.PathLike | bytes | Image.Image | np.ndarray


def ignore_pillow_warnings() -> None:
    """Hide the Pillow warnings that a user cannot act on. This is process-wide: call it when a process starts."""
    warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # malformed EXIF data, which is common
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `MAX_PIXELS` is enforced instead


@contextlib.contextmanager
def wrap_image_errors(name: object) -> Iterator[None]:
    """Convert Pillow's exceptions to a `UserError` that identifies the image as `name`."""
    try:
        yield
    except Image.UnidentifiedImageError:
        raise UserError(f"{name} is not an image in a format that Pillow reads") from None
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise UserError(f"the image {name} has over {MAX_PIXELS // 10**6} megapixels: scale it down") from None
    except MemoryError:  # a corrupt header can declare any length
        raise UserError(f"the image {name} is corrupt, or needs more memory than is available") from None
    except (*image_repair.PARSER_ERRORS, RuntimeError) as error:  # libheif raises `RuntimeError`
        raise UserError(f"cannot read the image {name}: {getattr(error, 'strerror', None) or error}") from None


@functools.cache
def _register_heif_plugin() -> None:
    pillow_heif.register_heif_opener()


def open_image_header(file: str | os.PathLike | bytes) -> Image.Image:
    """Open `file`, a path or a file's content, without decoding its pixels. Call this inside `wrap_image_errors`."""
    _register_heif_plugin()
    if not isinstance(file, bytes):
        with Path(file).open("rb") as stream:
            if not stream.seekable() or stream.peek().startswith(_REPAIRABLE_SIGNATURES):
                file = stream.read()
    image = _open_content(file) if isinstance(file, bytes) else Image.open(file)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if image.format in _EXECUTABLE_FORMATS:
        raise OSError(f"it is an {image.format} file: convert it to PNG")
    return image


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, from 1 to 8. It is 1, for upright, if it is missing or corrupt."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        return int(orientation) if orientation in _TRANSPOSE_BY_ORIENTATION else 1
    except image_repair.PARSER_ERRORS:
        return 1


def apply_orientation(image: Image.Image) -> Image.Image:
    """Return an upright copy of `image`, without the metadata that states an orientation."""
    image.load()  # some decoders apply the orientation while loading
    # `ImageOps.exif_transpose` would serialize the other tags again, and fail on any that has the wrong type.
    method = _TRANSPOSE_BY_ORIENTATION.get(get_orientation(image))
    upright_image = image.copy() if method is None else image.transpose(method)
    upright_image.info = {key: value for key, value in image.info.items() if key not in _ORIENTATION_KEYS}
    return upright_image


def open_image(source: ImageSource, *, upright: bool = True, name: str = "in memory") -> Image.Image:
    """Return an image in RGB, as an image viewer would show it.

    Args:
        source: A path, a file's content, a PIL image, or uint8 [height, width] or [height, width, 1, 3 or 4].
        upright: Whether to apply the EXIF rotation.
        name: Identifies the image in error messages if `source` is not a path.
    """
    if isinstance(source, np.ndarray):
        source = _convert_array(source)
    if not isinstance(source, ImageSource):
        raise UserError(f"an image must be a path, a PIL image or a uint8 array, got {type(source).__name__}")
    with wrap_image_errors(source if isinstance(source, str | os.PathLike) else name):
        image = source if isinstance(source, Image.Image) else open_image_header(source)
        if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):  # a PPM in mode "I" has 16 bits
            raise OSError("floating-point or signed pixels have no standard range: convert it to 8 or 16 bits")
        if isinstance(image, ImageFile.ImageFile) and _has_16_bit_color(image):
            image = _load_16_bit_color(image)
        image.load()
        return _convert_to_rgb(apply_orientation(image) if upright else image)


def resize_with_ffmpeg(image: Image.Image, width: int, height: int) -> np.ndarray:
    """Resize an RGB `image` to uint8 [height, width, 3]. This approximates Pillow's bicubic in 40% of its time."""
    scale_factors = image.width / width, image.height / height
    if not all(1 / 4 <= factor <= 12 for factor in scale_factors):  # beyond this range, FFmpeg differs from Pillow
        return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
    import av

    planes = np.stack([np.asarray(plane) for plane in image.split()])
    frame = av.VideoFrame.from_ndarray(planes, "yuv444p")  # FFmpeg would convert an RGB frame to YUV and back
    resized_planes = frame.reformat(width, height, interpolation="BICUBIC", threads=1).to_ndarray()
    return np.stack(list(resized_planes), axis=-1)


def resize_to_square(image: Image.Image, size: int, resampling: Image.Resampling) -> np.ndarray:
    """Stretch an RGB `image` to uint8 [size, size, 3]. A much larger one is first reduced by averaging, for speed."""
    return np.asarray(image.resize((size, size), resampling, reducing_gap=2.0))


def mask_to_image(mask: np.ndarray) -> Image.Image:
    """Convert a bool `mask` [height, width] to an 8-bit grayscale image that is 255 on the object and 0 elsewhere."""
    return Image.fromarray(mask * np.uint8(255))


def encode_png(image: Image.Image) -> bytes:
    """Return `image` as a PNG file's content, with the fastest compression."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _open_content(content: bytes) -> Image.Image:
    if content.startswith(image_repair.PNG_SIGNATURE):
        content = image_repair.drop_invalid_png_metadata(content)
    elif content.startswith(image_repair.JPEG_SIGNATURE):
        content = image_repair.restore_jpeg_end_marker(content)
        try:
            return Image.open(io.BytesIO(content))
        except image_repair.PARSER_ERRORS:
            content = image_repair.drop_jpeg_metadata(content)
    return Image.open(io.BytesIO(content))


def _has_16_bit_color(image: ImageFile.ImageFile) -> bool:
    """Return whether `image` is a PNG, TIFF or binary PPM with 16 bits per color channel, and is not loaded yet."""
    tiles = _get_raw_tiles(image)[:1] if image.format in ("PNG", "TIFF", "PPM") else []
    return any(re.search(r"RGB[AX]?;16[BLN]", str(tile.args)) for tile in tiles)


def _get_raw_tiles(image: ImageFile.ImageFile) -> list[ImageFile._Tile]:
    """Return the tiles of `image`, with the raw decoder for a 16-bit color PPM, whose own decoder rounds to 8 bits."""
    return [
        tile._replace(codec_name="raw", args="RGB;16B")
        if (tile.codec_name, tile.args) == ("ppm", ("RGB", 2**16 - 1))
        else tile
        for tile in image.tile
    ]


def _load_16_bit_color(image: ImageFile.ImageFile) -> Image.Image:
    """Return `image` scaled from the bit depth of its data. Pillow alone keeps only the high byte of each value."""
    if image.fp is None:
        raise OSError("its file is closed")
    image.fp.seek(0)
    file = io.BytesIO(image.fp.read())
    image.tile = _get_raw_tiles(image)
    high_bytes = np.asarray(image)
    if _compute_peak_value(high_bytes[..., :3], high_bytes[..., 0].size) >= 2 ** (max(_SENSOR_BIT_DEPTHS) - 8):
        return image
    swapped_image = Image.open(file)  # decoding with the opposite byte order gives the low bytes
    swapped_image.seek(image.tell())
    swapped_image.tile = [tile._replace(args=_swap_byte_order(tile.args)) for tile in _get_raw_tiles(swapped_image)]
    values = high_bytes.astype(np.uint16) << 8 | np.asarray(swapped_image)
    color_and_alpha = [_reduce_to_8_bits(channels) for channels in np.split(values, [3], axis=-1)]
    scaled_image = Image.fromarray(np.concatenate(color_and_alpha, axis=-1))
    scaled_image.info = dict(image.info)
    return scaled_image


def _swap_byte_order(decoder_args: Any) -> Any:
    """Return Pillow's `decoder_args`, a raw mode or a tuple that starts with one, for the opposite byte order."""
    if isinstance(decoder_args, tuple):
        return _swap_byte_order(decoder_args[0]), *decoder_args[1:]
    is_big_endian = decoder_args.endswith("B") or (decoder_args.endswith("N") and sys.byteorder == "big")
    return decoder_args[:-1] + ("L" if is_big_endian else "B")


def _compute_peak_value(values: np.ndarray, pixel_count: int) -> int:
    """Return the maximum of `values` [height, width, ...], without the outliers expected in `pixel_count` pixels."""
    pixel_values = functools.reduce(np.maximum, np.unstack(np.atleast_3d(values), axis=-1)).ravel()
    outlier_count = min(pixel_count - 1, max(1, pixel_count // _PIXELS_PER_OUTLIER))
    return int(np.partition(pixel_values, -1 - outlier_count)[-1 - outlier_count])


def _reduce_to_8_bits(values: np.ndarray) -> np.ndarray:
    """Convert the `values` of a 16-bit file to uint8, from the smallest bit depth that holds all but the outliers."""
    # Black pixels do not count, so that a small object on a black background is no outlier.
    pixel_count = np.count_nonzero(np.atleast_3d(values).any(-1))
    required_bits = _compute_peak_value(values, int(pixel_count)).bit_length() if pixel_count else 0
    bit_depth = next((depth for depth in _SENSOR_BIT_DEPTHS if depth >= required_bits), 16)
    if bit_depth < 16 and not (values % 257).any():  # a dark 8-bit image that was scaled to 16 bits
        bit_depth = 16
    return np.minimum(values >> (bit_depth - 8), 255).astype(np.uint8)


def _convert_array(array: np.ndarray) -> Image.Image:
    channel_shape = array.shape[2:]
    if array.dtype != np.uint8 or array.ndim < 2 or channel_shape not in {(), (1,), (3,), (4,)} or not array.size:
        raise UserError(f"an image array must be uint8 (height, width, 3), got {array.dtype} {array.shape}")
    return Image.fromarray(array[..., 0] if channel_shape == (1,) else array)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grayscale at 255
        image = Image.fromarray(_reduce_to_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
